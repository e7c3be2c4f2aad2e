#pragma once

// The two operands of an int8 product: rows of A, quantized, and a slab's codes as bytes.

#include "backend/cpu/loops/tiles.hpp"

namespace nybble::cpu::NYBBLE_PATH {

/// Adding this to a float rounds it to an integer, which the low bits of the result then hold. The
/// other way round, adding its bits to an integer below 2^22 makes that a float.
inline constexpr float kPivot = 0x1.8p23F;

struct QuantizedStep {
  /// Where a dot product starts, so that the pivot and a zero common to all groups cost nothing.
  std::int32_t start;
  float negated_code_sum;
  float scale;
  float negated_pivot;  ///< Times the scale, exactly.
  float sum;
};

template <int kSlabCols, int kLeastStepCols = kChunkCols>
struct alignas(kCacheLine) QuantizedRow {
  static constexpr int kCols = kSlabCols;
  std::int32_t quads[kCols / kQuadCols];
  QuantizedStep steps[kCols / kLeastStepCols];
};

/// What rounding `x * inverse` to integers loses on average.
inline F32 mean_rounding_loss(const float* x, int cols, F32 inverse) {
  F32 lost = {};
  for (int k = 0; k < cols; k += kLanes) {
    const F32 scaled = read<F32>(x + k) * inverse;
    lost += scaled - ((scaled + kPivot) - kPivot);
  }
  return splat(sum_of_lanes(lost) / static_cast<float>(cols));
}

/// The largest of some FP4 codes is 1, 2, 3, 4, 6, 8 or 12 halves. Given the largest value, this is
/// a multiple of that count which divides it exactly.
inline float fp4_levels(float largest) {
  return ((as<std::uint32_t>(largest) & 0x7FFFFFU) | 0x800000U) % 3 == 0 ? 96 : 64;
}

/// Quantizes one step symmetrically, for codes that count from `zero`. The scale is NaN if an
/// activation is, or is so large that the pivot would overflow.
inline QuantizedStep quantize_step(const Weights& weights, const float* x, int zero,
                                   std::byte* to) {
  const int cols = weights.step_cols;
  // Compared as integers, under which a NaN is the largest, and at least 2^-120, to invert.
  const auto larger = [&](I32 a, I32 b) { return a > b ? a : b; };
  I32 bits = as<I32>(splat(0x1p-120F));
  for (int k = 0; k < cols; k += kLanes) bits = larger(bits, read<I32>(x + k) & 0x7FFFFFFF);
  const auto largest = as<float>(across_lanes(bits, larger)[0]);
  if (!(largest < 0x1p111F)) [[unlikely]] {
    std::memset(to, 0, cols);
    return {0, 0, std::numeric_limits<float>::quiet_NaN(), 0, 0};
  }

  const float levels = weights.a_fits_bytes ? fp4_levels(largest) : 127;
  const F32 inverse = splat(levels / largest);
  // With a zero far from the middle a group's weights have a large mean, which multiplies the
  // error of the activations' sum. Moving the point at which they round up keeps that small.
  const F32 nudge = weights.has_zeros ? mean_rounding_loss(x, cols, inverse) : F32{};
  I32 sums = {};
  for (int k = 0; k < cols; k += kLanes) {
    const F32 rounded = mul_add(read<F32>(x + k), inverse, nudge) + kPivot;
    const I32 codes = as<I32>(rounded) - as<std::int32_t>(kPivot);
    write_u8(to + k, as<U32>(codes));
    sums += codes;
  }
  const std::int32_t sum = sum_of_lanes(sums);
  const float scale = largest / levels;
  // Two bits shorter, for its product with the pivot.
  const auto product_scale = as<float>(as<std::uint32_t>(scale * weights.unit) & ~3U);
  return {as<std::int32_t>(kPivot) - (zero * sum), static_cast<float>(-sum), product_scale,
          -kPivot * product_scale, static_cast<float>(sum) * scale};
}

/// `kShift` is what the loop takes off codes that fill a byte.
template <class Row, int kShift>
[[gnu::flatten]] void prepare_quantized(const Weights& weights, MatrixView row, std::byte* prepared,
                                        std::int64_t slab_pitch) {
  int zero = weights.zero;
  with_byte_decoder(weights, [&]<class Decoder>(const Decoder&) {
    if (Decoder::kBits == 8) zero -= kShift;
  });
  const auto convert = [&](const float* x, int cols, Row& to) {
    auto* bytes = reinterpret_cast<std::byte*>(to.quads);
    for (int k = 0, step = 0; k < cols; k += weights.step_cols, ++step) {
      to.steps[step] = quantize_step(weights, x + k, zero, bytes + k);
    }
  };
  prepare_slabs<Row>(weights, row, prepared, slab_pitch, convert);
}

/// Scales a step's dot products, which began at their rows' `start`, and adds them to the sums.
template <class Row, int kRows, int kPanels, class Sums>
void add_dots(const Weights& weights, const Tile<Row>& tile, int first, const StepTerms& terms,
              std::size_t step, const I32 (&dots)[kRows][kPanels], Sums& sums) {
  F32 products[kRows][kPanels];
  unroll<kRows, kPanels>([&](int r, int p) { products[r][p] = as<F32>(dots[r][p]); });
  if (weights.has_zeros) {
    // The result is again an integer beside the pivot, so the zero comes off exactly.
    unroll<kRows, kPanels>([&](int r, int p) {
      const F32 sum = splat(tile.rows[r].steps[step].negated_code_sum);
      products[r][p] = accumulate(terms.zero[first + p], sum, products[r][p]);
    });
  }
  unroll<kRows, kPanels>([&](int r, int p) {
    const QuantizedStep& x = tile.rows[r].steps[step];
    products[r][p] = mul_add(products[r][p], splat(x.scale), splat(x.negated_pivot));
  });
  sums.add(tile.rows, terms, step, weights.has_biases, products);
}

/// One quad of each panel.
using DecodedQuad = U32[kStripPanels];

/// Decodes `kPanels` of the strip from `first` on, into [quad][panel].
template <class Decoder, int kPanels>
[[gnu::flatten]] void decode_quads(const Slab& slab, Decoder decoder, int first,
                                   CodePrefetcher& shared, U32 (*decoded)[kPanels]) {
  const std::byte* codes = slab.codes;
  CodePrefetcher prefetcher = shared;
  for (unsigned chunk = 0, chunks = slab.chunks; chunk < chunks; ++chunk, decoded += kChunkQuads) {
    prefetcher.advance(kPanels);
    unroll<kPanels>([&](int p) {
      U32 quads[kChunkQuads];
      unroll<kChunkQuads>(
          [&](int quad) { quads[quad] = decoder.quad({codes, first + p, chunk}, quad); });
      unroll<kChunkQuads>([&](int quad) { decoded[quad][p] = quads[quad]; });
    });
  }
  shared = prefetcher;
}

}  // namespace nybble::cpu::NYBBLE_PATH
