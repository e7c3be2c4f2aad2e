#pragma once

// The loops that multiply in int8. One kernel serves both, so a row's bits are the same in either.

#include "backend/cpu/loops/tiles.hpp"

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
  const float largest = as<float>(across_lanes(bits, larger)[0]);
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
  return decoded.quads[(chunk.index * kChunkQuads) + quad][panel];
}

template <class Source, class AnyDot>
struct Int8Kernel {
  const Weights& weights;
  const Slab& slab;
  const StepTerms* terms;
  Source source;

  template <int kRows, int kPanels, class Row>
  [[gnu::flatten, gnu::noinline]] void run(const Tile<Row>& tile, int first) const {
    if constexpr (kPanels == kStripPanels) first = 0;
    const Row* rows = tile.rows;
    const Source quads = source;
    for_each_step<kPanels>(
        weights, slab, tile, first, [&](std::size_t step, const auto& for_each_chunk) {
          AnyDot dots[kRows][kPanels];
          unroll<kRows, kPanels>(
              [&](int r, int p) { dots[r][p] = AnyDot(splat(rows[r].steps[step].start)); });
          for_each_chunk([&](const std::byte* const* codes, std::size_t chunk) {
            unroll<kChunkQuads>([&](int quad) {
              U32 w[kPanels];
              unroll<kPanels>(
                  [&](int p) { w[p] = quad_from(quads, {codes[p], chunk}, quad, first + p); });
              unroll<kRows, kPanels>([&](int r, int p) {
                const std::int32_t* x = rows[r].quads + (chunk * kChunkQuads);
                dots[r][p].add(w[p], splat(x[quad]), quad);
              });
            });
          });

          F32 products[kRows][kPanels];
          unroll<kRows, kPanels>(
              [&](int r, int p) { products[r][p] = to_float(dots[r][p].total()); });
          if (weights.has_zeros) {
            // All of this is below 2^24, so the zero comes off exactly.
            unroll<kRows, kPanels>([&](int r, int p) {
              const F32 sum = splat(rows[r].steps[step].negated_code_sum);
              products[r][p] = mul_add(terms[step].zero[first + p], sum, products[r][p]);
            });
          }
          unroll<kRows, kPanels>(
              [&](int r, int p) { products[r][p] *= rows[r].steps[step].scale; });
          add_step(tile, first, terms[step], step, weights.has_biases, products);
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

template <class Row>
void multiply_fused_int8(const Weights& weights, const Slab& slab, Rows rows) {
  // Decoding needs the other registers.
  constexpr int kFusedAccumulators = kDotAccumulators * 2 / 3;
  StepTerms terms[Row::kCols / kChunkCols];
  read_terms(weights, slab, weights.unit, terms);
  with_byte_decoder(weights, [&]<class Decoder>(const Decoder& decoder) {
    const Int8Kernel<Decoder, Dot<Decoder::kBits>> kernel = {weights, slab, terms, decoder};
    for_each_tile<Row, kFewRows, kFusedAccumulators>(weights, slab, rows, kernel);
  });
}

template <class Row>
void multiply_decoded_int8(const Weights& weights, const Slab& slab, Rows rows) {
  StepTerms terms[Row::kCols / kChunkCols];
  read_terms(weights, slab, weights.unit, terms);
  alignas(kCacheLine) DecodedQuad decoded[Row::kCols / kQuadCols];
  with_byte_decoder(weights, [&]<class Decoder>(const Decoder& decoder) {
    decode_quads(slab, decoder, decoded);
    const Int8Kernel<DecodedQuads, Dot<Decoder::kBits>> kernel = {weights, slab, terms, {decoded}};
    for_each_tile<Row, kDotRows, kDotAccumulators>(weights, slab, rows, kernel);
  });
}

using FewInt8Row = QuantizedRow<512>;
using ManyInt8Row = QuantizedRow<std::min(512, 4096 / kLanes)>;

inline constexpr Loops kInt8Loops = {
    .few_rows = {FewInt8Row::kCols, sizeof(FewInt8Row), 1, 64, prepare_quantized<FewInt8Row>,
                 multiply_fused_int8<FewInt8Row>},
    .many_rows = {ManyInt8Row::kCols, sizeof(ManyInt8Row), 1, 288, prepare_quantized<ManyInt8Row>,
                  multiply_decoded_int8<ManyInt8Row>},
    .most_few_rows = 2 * kFewRows};

}  // namespace nybble::cpu::NYBBLE_PATH
