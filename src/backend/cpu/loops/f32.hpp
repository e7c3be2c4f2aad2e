#pragma once

// The loops that multiply in f32.

#include "backend/cpu/loops/decoded_floats.hpp"
#include "backend/cpu/loops/epilogue.hpp"
#include "backend/cpu/loops/rows.hpp"

namespace nybble::cpu::NYBBLE_PATH {

struct alignas(kCacheLine) SummedRow {
  static constexpr int kCols = 512;
  float values[kCols];
  struct {
    float sum;  ///< Set only if the weights have biases.
  } steps[kCols / kChunkCols];
};

inline void prepare_summed(const Weights& weights, MatrixView row, std::byte* prepared,
                           std::int64_t slab_pitch) {
  const auto convert = [&](const float* x, int cols, SummedRow& to) {
    std::copy_n(x, cols, to.values);
    if (!weights.has_biases) return;
    for (int step = 0; step * weights.step_cols < cols; ++step) {
      F32 sum = {};
      for (int k = 0; k < weights.step_cols; k += kLanes, x += kLanes) sum += read<F32>(x);
      to.steps[step].sum = sum_of_lanes(sum);
    }
  };
  prepare_slabs<SummedRow>(weights, row, prepared, slab_pitch, convert);
}

/// Multiplies codes' values as they are decoded, and scales each step's sum.
template <class Decoder>
struct FusedFloatKernel {
  const Weights& weights;
  const Slab& slab;
  const StepTerms* terms;
  Decoder decoder;

  template <int kRows, int kPanels>
  [[gnu::flatten, gnu::noinline]] void run(const Tile<SummedRow>& tile, int first) const {
    for_each_step<kPanels>(
        weights, slab, tile, first, [&](std::size_t step, const auto& for_each_chunk) {
          F32 zeros[kPanels];
          unroll<kPanels>([&](int p) { zeros[p] = zero_of(weights, terms[step], first + p); });
          F32 sums[kRows][kPanels];
          unroll<kRows, kPanels>([&](int r, int p) { sums[r][p] = F32{}; });
          for_each_chunk([&](const std::byte* const* codes, std::size_t chunk) {
            unroll<kChunkCols>([&](int k) {
              F32 w[kPanels];
              unroll<kPanels>([&](int p) { w[p] = decoder.value({codes[p], chunk}, k, zeros[p]); });
              unroll<kRows, kPanels>([&](int r, int p) {
                const float* x = tile.rows[r].values + (chunk * kChunkCols);
                sums[r][p] = mul_add(w[p], splat(x[k]), sums[r][p]);
              });
            });
          });
          if constexpr (Decoder::kUnit != 1) {
            unroll<kRows, kPanels>([&](int r, int p) { sums[r][p] *= Decoder::kUnit; });
          }
          add_step(tile, first, terms[step], step, weights.has_biases, sums);
        });
  }
};

inline void multiply_fused(const Weights& weights, const Slab& slab, Rows rows) {
  // Decoding needs the other registers.
  constexpr int kFusedAccumulators = kAccumulators / 3;
  StepTerms terms[SummedRow::kCols / kChunkCols];
  read_terms(weights, slab, float_unit(weights), terms);
  const Prefetcher prefetcher(weights, slab, ceil_div(rows.count, kFewRows));
  with_float_decoder(weights, [&]<class Decoder>(const Decoder& decoder) {
    for_each_tile<SummedRow, kFewRows, kFusedAccumulators>(
        slab, rows, prefetcher, FusedFloatKernel<Decoder>{weights, slab, terms, decoder});
  });
}

struct F32Math {
  static constexpr int kLaneCols = 1;
  static F32 join(const F32* columns) { return columns[0]; }
  static F32 mul_add(F32 w, F32 x, F32 sum) { return NYBBLE_PATH::mul_add(w, x, sum); }
};

using F32Row = PlainRow<F32Math, kMaxStepCols>;

inline constexpr FloatKernels kFloatKernels = {
    .lanes = kLanes,
    .loops = {.few_rows = {SummedRow::kCols, sizeof(SummedRow), 1, 64, prepare_summed,
                           multiply_fused},
              .many_rows = {F32Row::kCols, sizeof(F32Row), 1, 48 * kManyRows,
                            prepare_plain<F32Row, DType::f32>, multiply_decoded<F32Math, F32Row>},
              .most_few_rows = kFewRows},
    .finish = finish,
    .rows = kRowKernels};

}  // namespace nybble::cpu::NYBBLE_PATH
