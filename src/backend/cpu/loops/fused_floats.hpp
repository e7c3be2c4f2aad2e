#pragma once

// The loop for few rows in f32 or bf16: codes' values are multiplied as they are decoded, and each
// step's sum is scaled. decoded_floats.hpp says what a `Math` is.

#include "backend/cpu/loops/decoded_floats.hpp"

namespace nybble::cpu::NYBBLE_PATH {

template <class Math>
struct alignas(kCacheLine) SummedRow {
  static constexpr int kCols = kFusedSlabCols;
  float lanes[kCols / Math::kLaneCols];
  struct {
    float sum;  ///< Set only if the weights have biases.
  } steps[kCols / kChunkCols];
};

template <class Math>
void prepare_summed(const Weights& weights, MatrixView row, std::byte* prepared,
                    std::int64_t slab_pitch) {
  const auto convert = [&](const float* x, int cols, SummedRow<Math>& to) {
    write_lanes<Math>(x, cols, to.lanes);
    if (!weights.has_biases) return;
    // Of the rounded values, or the biases would not cancel the codes' mean.
    for (int step = 0, k = 0; k < cols; ++step) {
      F32 sum = {};
      for (const int end = k + weights.step_cols; k < end; k += kLanes)
        sum += read_floats(&to.lanes[k / Math::kLaneCols], kOperandType<Math>);
      to.steps[step].sum = sum_of_lanes(sum);
    }
  };
  prepare_slabs<SummedRow<Math>>(weights, row, prepared, slab_pitch, convert);
}

/// Whether the decoder leaves most registers to the sums.
template <class Decoder>
constexpr bool kIsLight = kLanes == 16 && requires { requires Decoder::kIsLight; };

template <class Math, class Decoder>
struct FusedFloatKernel {
  using Row = SummedRow<Math>;
  using Zero = Decoder::Zero;
  static constexpr int kQuadLanes = kQuadCols / Math::kLaneCols;
  const Weights& weights;
  const Slab& slab;
  const StepTerms* terms;
  Decoder decoder;

  template <int kRows, int kPanels>
  [[gnu::flatten, gnu::noinline]] void run(const Tile<Row> tile, int first) const {
    if constexpr (kPanels == kStripPanels) first = 0;
    const FusedFloatKernel kernel = *this;
    TileSums<kRows, kPanels, kIsLight<Decoder> && holds_sums(kRows * kPanels)> totals(tile.sums,
                                                                                      first);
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
  void multiply(const Row* rows, int first, Run run, const Zero* zeros,
                F32 (&sums)[kRows][kPanels]) const {
    const auto w = [&](int p, int k) {
      return decoder.value({run.codes, first + p, run.chunk}, k, zeros[p]);
    };
    const auto x = [&](int r, int k) {
      return splat((rows[r].lanes + (run.chunk * kChunkQuads * kQuadLanes))[k]);
    };
    if constexpr (kRows == 1) {
      // A few activations take fewer registers than every panel's half-decoded codes.
      unroll<kChunkQuads, kPanels>([&](int quad, int p) {
        unroll<kQuadLanes>([&](int lane) {
          const int k = Decoder::column((quad * kQuadLanes) + lane);
          sums[0][p] = Math::mul_add(w(p, k), x(0, k), sums[0][p]);
        });
      });
    } else {
      unroll<kChunkQuads * kQuadLanes>([&](int i) {
        const int k = Decoder::column(i);
        F32 values[kPanels];
        unroll<kPanels>([&](int p) { values[p] = w(p, k); });
        unroll<kRows, kPanels>(
            [&](int r, int p) { sums[r][p] = Math::mul_add(values[p], x(r, k), sums[r][p]); });
      });
    }
  }
};

template <class Math, class Decoder>
void multiply_fused(const Weights& weights, const Slab& slab, Rows rows, const StepTerms* terms,
                    const Decoder& decoder) {
  constexpr TileLimits kLimits = {kFusedTile.rows,
                                  (kIsLight<Decoder> ? 2 : 1) * kFusedTile.accumulators};
  for_each_tile<SummedRow<Math>, kLimits>(
      rows, prefetch_in_turns(slab, ceil_div(rows.count, kLimits.rows)),
      FusedFloatKernel<Math, Decoder>{weights, slab, terms, decoder});
}

template <class Math>
constexpr Loop fused_loop(decltype(Loop::multiply) multiply) {
  return {kFusedSlabCols, sizeof(SummedRow<Math>), 1, 64, prepare_summed<Math>, multiply};
}

}  // namespace nybble::cpu::NYBBLE_PATH
