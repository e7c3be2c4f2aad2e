#pragma once

// The loops that multiply in f32.

#include "backend/cpu/loops/decoded_floats.hpp"
#include "backend/cpu/loops/epilogue.hpp"
#include "backend/cpu/loops/fused_floats.hpp"
#include "backend/cpu/loops/rows.hpp"

namespace nybble::cpu::NYBBLE_PATH {

struct F32Math {
  static constexpr int kLaneCols = 1;
  static constexpr float kGain = 1;
  static F32 join(const F32* columns) { return columns[0]; }
  static F32 mul_add(F32 w, F32 x, F32 sum) { return accumulate(w, x, sum); }
};

inline void multiply_fused_f32(const Weights& weights, const Slab& slab, Rows rows) {
  StepTerms terms[kFusedSlabCols / kChunkCols];
  read_float_terms(weights, slab, terms);
  with_float_decoder(weights, [&](const auto& decoder) {
    multiply_fused<F32Math>(weights, slab, rows, terms, decoder);
  });
}

using F32Row = PlainRow<F32Math, kMaxStepCols>;

inline constexpr FloatKernels kFloatKernels = {
    .lanes = kLanes,
    .loops = {.few_rows = fused_loop<F32Math>(multiply_fused_f32),
              .many_rows = {F32Row::kCols, sizeof(F32Row), 1, 48 * kDecodedTile.rows,
                            prepare_plain<F32Math, F32Row>, multiply_decoded<F32Math, F32Row>},
              .most_few_rows = (kLanes > 4 ? 2 : 1) * kFusedTile.rows},
    .finish = finish,
    .rows = kRowKernels};

}  // namespace nybble::cpu::NYBBLE_PATH
