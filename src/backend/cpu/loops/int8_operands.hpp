#pragma once

// The two operands of an int8 product: rows of A, quantized, and a slab's codes as bytes.

#include "backend/cpu/loops/prefetch.hpp"
#include "backend/cpu/loops/terms.hpp"

namespace nybble::cpu::NYBBLE_PATH {

struct QuantizedStep {
  /// Where a dot product starts, so that a zero common to all groups costs nothing.
  std::int32_t start;
  float negated_code_sum;
  float scale;
  float sum;
};

template <int kSlabCols>
struct alignas(kCacheLine) QuantizedRow {
  static constexpr int kCols = kSlabCols;
  std::int32_t quads[kCols / kQuadCols];
  QuantizedStep steps[kCols / kChunkCols];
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
inline QuantizedStep quantize_step(const float* x, int cols, int zero, bool keep_sum,
                                   std::byte* to) {
  // Compared as integers, under which a NaN is the largest, and at least 2^-120, to invert.
  const auto larger = [&](I32 a, I32 b) { return a > b ? a : b; };
  I32 bits = as<I32>(splat(0x1p-120F));
  for (int k = 0; k < cols; k += kLanes) bits = larger(bits, read<I32>(x + k) & 0x7FFFFFFF);
  const auto largest = as<float>(across_lanes(bits, larger)[0]);
  if (!(largest <= std::numeric_limits<float>::max())) [[unlikely]] {
    std::memset(to, 0, cols);
    return {0, 0, std::numeric_limits<float>::quiet_NaN(), 0};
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
  const float scale = largest / 127;
  return {-zero * sum, static_cast<float>(-sum), scale, static_cast<float>(sum) * scale};
}

template <class Row>
[[gnu::flatten]] void prepare_quantized(const Weights& weights, MatrixView row, std::byte* prepared,
                                        std::int64_t slab_pitch) {
  int zero = weights.zero;
  with_byte_decoder(weights,
                    [&]<class Decoder>(const Decoder&) { zero -= Dot<Decoder::kBits>::kShift; });
  const int step_cols = weights.step_cols;
  // With a zero far from the middle a group's weights have a large mean, which multiplies the
  // error of the activations' sum. Moving the point at which they round up keeps that small.
  const bool keep_sum = weights.has_zeros;
  const auto convert = [=](const float* x, int cols, Row& to) {
    auto* bytes = reinterpret_cast<std::byte*>(to.quads);
    for (int k = 0, step = 0; k < cols; k += step_cols, ++step) {
      to.steps[step] = quantize_step(x + k, step_cols, zero, keep_sum, bytes + k);
    }
  };
  prepare_slabs<Row>(weights, row, prepared, slab_pitch, convert);
}

/// One quad of each panel.
using DecodedQuad = U32[kStripPanels];

template <class Decoder>
[[gnu::flatten]] void decode_quads(const Slab& slab, Decoder decoder, Prefetcher prefetcher,
                                   DecodedQuad* decoded) {
  const auto codes = slab.codes;
  for (unsigned chunk = 0, chunks = slab.chunks; chunk < chunks; ++chunk, decoded += kChunkQuads) {
    prefetcher.advance<kStripPanels>(codes.data());
    unroll<kStripPanels>([&](int p) {
      U32 quads[kChunkQuads];
      unroll<kChunkQuads>([&](int quad) { quads[quad] = decoder.quad({codes[p], chunk}, quad); });
      unroll<kChunkQuads>([&](int quad) { decoded[quad][p] = quads[quad]; });
    });
  }
}

}  // namespace nybble::cpu::NYBBLE_PATH
