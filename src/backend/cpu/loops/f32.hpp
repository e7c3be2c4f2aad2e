#pragma once

// The loops that multiply in f32.

#include "backend/cpu/loops/decoded_floats.hpp"
#include "backend/cpu/loops/epilogue.hpp"
#include "backend/cpu/loops/rows.hpp"

namespace nybble::cpu::NYBBLE_PATH {

struct alignas(kCacheLine) SummedRow {
  static constexpr int kCols = kFusedSlabCols;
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
  using Zero = Decoder::Zero;
  const Weights& weights;
  const Slab& slab;
  const StepTerms* terms;
  Decoder decoder;

  template <int kRows, int kPanels>
  [[gnu::flatten, gnu::noinline]] void run(const Tile<SummedRow> tile, int first) const {
    if constexpr (kPanels == kStripPanels) first = 0;
    const FusedFloatKernel kernel = *this;
    TileSums<kRows, kPanels, kHoldsSums> totals(tile.sums, first);
    const auto step_body = [&](std::size_t step, const auto& for_each_run) {
      const StepTerms& step_terms = kernel.terms[step];
      Zero zeros[kPanels];
      unroll<kPanels>([&](int p) { zeros[p] = Zero(zero_of(weights, step_terms, first + p)); });
      F32 sums[kRows][kPanels];
      unroll<kRows, kPanels>([&](int r, int p) { sums[r][p] = F32{}; });
      for_each_run([&](Run run) {
        // With 16 registers the zeros are best read from memory, or GCC spills the sums instead.
        kernel.multiply(tile.rows, first, run, kLanes == 8 && kRows > 1 ? opaque(zeros) : zeros,
                        sums);
      });
      if constexpr (Decoder::kUnit != 1) {
        unroll<kRows, kPanels>([&](int r, int p) { sums[r][p] *= Decoder::kUnit; });
      }
      totals.add(tile.rows, step_terms, step, weights.has_biases, sums);
    };
    for_each_step<kPanels>(weights, slab, tile, step_body);
    totals.store();
  }

  template <int kRows, int kPanels>
  void multiply(const SummedRow* rows, int first, Run run, const Zero* zeros,
                F32 (&sums)[kRows][kPanels]) const {
    const auto codes = [&](int p) { return Chunk{run.codes, first + p, run.chunk}; };
    const auto x = [&](int r, int k) {
      return splat((rows[r].values + (run.chunk * kChunkCols))[k]);
    };
    if constexpr (kRows == 1) {
      // A few activations take fewer registers than every panel's half-decoded codes.
      unroll<kChunkQuads, kPanels>([&](int quad, int p) {
        unroll<kQuadCols>([&](int col) {
          const int k = Decoder::column((quad * kQuadCols) + col);
          sums[0][p] = accumulate(decoder.value(codes(p), k, zeros[p]), x(0, k), sums[0][p]);
        });
      });
    } else {
      unroll<kChunkCols>([&](int i) {
        const int k = Decoder::column(i);
        F32 w[kPanels];
        unroll<kPanels>([&](int p) { w[p] = decoder.value(codes(p), k, zeros[p]); });
        unroll<kRows, kPanels>(
            [&](int r, int p) { sums[r][p] = accumulate(w[p], x(r, k), sums[r][p]); });
      });
    }
  }
};

/// Decoding needs the other registers.
inline constexpr TileLimits kFusedFloats = {kFewRows, kAccumulators / 3};

inline void multiply_fused(const Weights& weights, const Slab& slab, Rows rows) {
  StepTerms terms[SummedRow::kCols / kChunkCols];
  read_float_terms(weights, slab, terms);
  const CodePrefetcher prefetcher = prefetch_in_turns(slab, ceil_div(rows.count, kFewRows));
  with_float_decoder(weights, [&]<class Decoder>(const Decoder& decoder) {
    for_each_tile<SummedRow, kFusedFloats>(
        rows, prefetcher, FusedFloatKernel<Decoder>{weights, slab, terms, decoder});
  });
}

struct F32Math {
  static constexpr int kLaneCols = 1;
  static constexpr float kGain = 1;
  static F32 join(const F32* columns) { return columns[0]; }
  static F32 mul_add(F32 w, F32 x, F32 sum) { return accumulate(w, x, sum); }
};

using F32Row = PlainRow<F32Math, kMaxStepCols>;

inline constexpr FloatKernels kFloatKernels = {
    .lanes = kLanes,
    .loops = {.few_rows = {SummedRow::kCols, sizeof(SummedRow), 1, 64, prepare_summed,
                           multiply_fused},
              .many_rows = {F32Row::kCols, sizeof(F32Row), 1, 48 * kManyRows,
                            prepare_plain<F32Row, DType::f32>, multiply_decoded<F32Math, F32Row>},
              .most_few_rows = (kLanes > 4 ? 2 : 1) * kFewRows},
    .finish = finish,
    .rows = kRowKernels};

}  // namespace nybble::cpu::NYBBLE_PATH
