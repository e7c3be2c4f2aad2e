#pragma once

// The loops that multiply in int8. One kernel serves both, so a row's bits are the same in either.

#include "backend/cpu/loops/tiles.hpp"

namespace nybble::cpu::NYBBLE_PATH {

struct alignas(kCacheLine) QuantizedRow {
  static constexpr int kCols = 512;
  struct Step {
    float scale;
    float negated_sum;  ///< Of the quantized values.
    /// Where a dot product starts, so that a zero common to all groups costs nothing.
    std::int32_t start;
  };
  std::int32_t quads[kCols / kQuadCols];
  Step steps[kCols / kChunkCols];

  [[nodiscard]] float sum_of(int step) const {
    return -steps[step].negated_sum * steps[step].scale;
  }
};

/// Adding this rounds to an integer, which the low bits of the result then hold.
inline constexpr float kRoundingPivot = 0x1.8p23F;

/// What rounding `x * inverse` to integers loses on average.
inline F32 mean_rounding_loss(const float* x, int cols, F32 inverse) {
  F32 lost = {};
  for (int k = 0; k < cols; k += kLanes) {
    const F32 scaled = read<F32>(x + k) * inverse;
    lost += scaled - ((scaled + kRoundingPivot) - kRoundingPivot);
  }
  return splat(sum_of_lanes(lost) / static_cast<float>(cols));
}

/// Quantizes one step symmetrically. A NaN or an infinity makes the scale NaN.
inline QuantizedRow::Step quantize_step(const float* x, int cols, int zero, bool keep_sum,
                                        std::byte* to) {
  // Compared as integers, under which a NaN is the largest, and at least 2^-120, to invert.
  const auto larger = [&](I32 a, I32 b) { return a > b ? a : b; };
  I32 bits = as<I32>(splat(0x1p-120F));
  for (int k = 0; k < cols; k += kLanes) bits = larger(bits, read<I32>(x + k) & 0x7FFFFFFF);
  const float largest = as<float>(across_lanes(bits, larger)[0]);
  if (!(largest <= std::numeric_limits<float>::max())) [[unlikely]] {
    std::memset(to, 0, cols);
    return {std::numeric_limits<float>::quiet_NaN(), 0, 0};
  }

  const F32 inverse = splat(127 / largest);
  const F32 nudge = keep_sum ? mean_rounding_loss(x, cols, inverse) : F32{};
  I32 sums = {};
  for (int k = 0; k < cols; k += kLanes) {
    const F32 rounded = mul_add(read<F32>(x + k), inverse, nudge) + kRoundingPivot;
    const I32 codes = as<I32>(rounded) - as<std::int32_t>(kRoundingPivot);
    write_u8(to + k, as<U32>(codes));
    sums += codes;
  }
  const std::int32_t sum = sum_of_lanes(sums);
  return {largest / 127, static_cast<float>(-sum), -zero * sum};
}

[[gnu::flatten]] inline void prepare_quantized(const Weights& weights, MatrixView row,
                                               std::byte* prepared, std::int64_t slab_pitch) {
  int zero = weights.zero;
  with_byte_decoder(weights,
                    [&]<class Decoder>(const Decoder&) { zero -= Dot<Decoder::kBits>::kShift; });
  const int step_cols = weights.step_cols;
  // With a zero far from the middle a group's weights have a large mean, which multiplies the
  // error of the activations' sum. Moving the point at which they round up keeps that small.
  const bool keep_sum = weights.has_zeros();
  const auto convert = [=](const float* x, int cols, QuantizedRow& to) {
    auto* bytes = reinterpret_cast<std::byte*>(to.quads);
    for (int k = 0, step = 0; k < cols; k += step_cols, ++step) {
      to.steps[step] = quantize_step(x + k, step_cols, zero, keep_sum, bytes + k);
    }
  };
  prepare_slabs<QuantizedRow>(weights, row, prepared, slab_pitch, convert);
}

/// [quad][panel]
using DecodedQuad = U32[kStripPanels];

/// Stands in for the decoder once a slab has been decoded.
struct DecodedQuads {
  const DecodedQuad* quads;
};

template <class Decoder>
U32 quad_from(const Decoder& decoder, Chunk chunk, int quad, int /*panel*/) {
  return decoder.quad(chunk, quad);
}
inline U32 quad_from(DecodedQuads decoded, Chunk chunk, int quad, int panel) {
  return decoded.quads[(std::size_t{chunk.index} * kChunkQuads) + quad][panel];
}

template <class Source, class AnyDot>
struct Int8Kernel {
  const Weights& weights;
  const Slab& slab;
  const StepTerms* terms;
  Source source;

  template <int kRows, int kPanels>
  [[gnu::flatten, gnu::noinline, nodiscard]] Prefetcher run(Tile<QuantizedRow> tile) const {
    const int first = kPanels == kStripPanels ? 0 : tile.first_panel;
    const std::byte* codes[kPanels];
    unroll<kPanels>([&](int p) { codes[p] = slab.codes[first + p]; });
    const unsigned chunks = slab.chunks;
    const unsigned step_chunks = weights.step_cols / kChunkCols;
    const bool has_zeros = weights.has_zeros();
    std::size_t step = 0;
    for (unsigned chunk = 0; chunk < chunks; ++step) {
      AnyDot dots[kRows][kPanels];
      unroll<kRows, kPanels>(
          [&](int r, int p) { dots[r][p] = AnyDot(splat(tile.rows[r].steps[step].start)); });
      const unsigned end = std::min(chunk + step_chunks, chunks);
      do {
        tile.prefetcher.template advance<kPanels>(codes);
        unroll<kChunkQuads>([&](int quad) {
          U32 w[kPanels];
          unroll<kPanels>(
              [&](int p) { w[p] = quad_from(source, {codes[p], chunk}, quad, first + p); });
          unroll<kRows, kPanels>([&](int r, int p) {
            const std::int32_t* x = tile.rows[r].quads + (std::size_t{chunk} * kChunkQuads);
            dots[r][p].add(w[p], splat(x[quad]), quad);
          });
        });
      } while (++chunk < end);
      if (has_zeros) {
        add_scaled<true>(dots, tile, step, first);
      } else {
        add_scaled<false>(dots, tile, step, first);
      }
    }
    return tile.prefetcher;
  }

 private:
  template <bool kHasZeros, int kRows, int kPanels>
  void add_scaled(const AnyDot (&dots)[kRows][kPanels], const Tile<QuantizedRow>& tile,
                  std::size_t step, int first) const {
    const StepTerms& of_b = terms[step];
    F32 scales[kPanels];
    unroll<kPanels>([&](int p) { scales[p] = of_b.scale[first + p]; });
    unroll<kRows>([&](int r) {
      const QuantizedRow::Step of_a = tile.rows[r].steps[step];
      unroll<kPanels>([&](int p) {
        // All of this is below 2^24, so the zero comes off exactly.
        F32 dot = to_float(dots[r][p].total());
        if constexpr (kHasZeros) dot = mul_add(of_b.zero[first + p], splat(of_a.negated_sum), dot);
        F32& total = tile.sums[r][first + p];
        total = mul_add(dot * of_a.scale, scales[p], total);
      });
    });
  }
};

template <class Decoder>
[[gnu::flatten]] void decode_quads(const Slab& slab, Decoder decoder, DecodedQuad* decoded) {
  const auto codes = slab.codes;
  for (unsigned chunk = 0, chunks = slab.chunks; chunk < chunks; ++chunk, decoded += kChunkQuads) {
    unroll<kStripPanels>([&](int p) {
      U32 quads[kChunkQuads];
      unroll<kChunkQuads>([&](int quad) { quads[quad] = decoder.quad({codes[p], chunk}, quad); });
      unroll<kChunkQuads>([&](int quad) { decoded[quad][p] = quads[quad]; });
    });
  }
}

template <bool kManyRowsLoop>
void multiply_int8(const Weights& weights, const Slab& slab, Rows rows) {
  StepTerms terms[QuantizedRow::kCols / kChunkCols];
  read_terms(weights, slab, weights.unit, terms);
  with_byte_decoder(weights, [&]<class Decoder>(const Decoder& decoder) {
    using AnyDot = Dot<Decoder::kBits>;
    if constexpr (kManyRowsLoop) {
      alignas(kCacheLine) DecodedQuad decoded[QuantizedRow::kCols / kQuadCols];
      decode_quads(slab, decoder, decoded);
      for_each_tile<QuantizedRow, kDotRows, kDotAccumulators>(
          weights, slab, rows, Int8Kernel<DecodedQuads, AnyDot>{weights, slab, terms, {decoded}});
    } else {
      for_each_tile<QuantizedRow, kFewRows, kDotAccumulators * 2 / 3>(
          weights, slab, rows, Int8Kernel<Decoder, AnyDot>{weights, slab, terms, decoder});
    }
  });
  add_biases<QuantizedRow>(weights, slab, terms, rows);
}

inline constexpr Loops kInt8Loops = {.few_rows = {QuantizedRow::kCols, sizeof(QuantizedRow), 1, 64,
                                                  prepare_quantized, multiply_int8<false>},
                                     .many_rows = {QuantizedRow::kCols, sizeof(QuantizedRow), 1,
                                                   288, prepare_quantized, multiply_int8<true>},
                                     .most_few_rows = 2 * kFewRows};

}  // namespace nybble::cpu::NYBBLE_PATH
