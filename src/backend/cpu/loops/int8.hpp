#pragma once

// The loops that multiply in int8. One kernel serves both, so a row's bits are the same in either.

#include "backend/cpu/loops/int8_operands.hpp"
#include "backend/cpu/loops/tiles.hpp"

namespace nybble::cpu::NYBBLE_PATH {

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

template <class Row>
void multiply_fused_int8(const Weights& weights, const Slab& slab, Rows rows) {
  // Decoding needs the other registers.
  constexpr int kFusedAccumulators = kDotAccumulators * 2 / 3;
  StepTerms terms[Row::kCols / kChunkCols];
  read_terms(weights, slab, weights.unit, terms);
  const Prefetcher prefetcher(weights, slab, ceil_div(rows.count, kFewRows));
  with_byte_decoder(weights, [&]<class Decoder>(const Decoder& decoder) {
    const Int8Kernel<Decoder, Dot<Decoder::kBits>> kernel = {weights, slab, terms, decoder};
    for_each_tile<Row, kFewRows, kFusedAccumulators>(slab, rows, prefetcher, kernel);
  });
}

template <class Row>
void multiply_decoded_int8(const Weights& weights, const Slab& slab, Rows rows) {
  StepTerms terms[Row::kCols / kChunkCols];
  read_terms(weights, slab, weights.unit, terms);
  alignas(kCacheLine) DecodedQuad decoded[Row::kCols / kQuadCols];
  with_byte_decoder(weights, [&]<class Decoder>(const Decoder& decoder) {
    Prefetcher prefetcher(weights, slab, 1 + ceil_div(rows.count, kDotRows));
    decode_quads(slab, decoder, prefetcher, decoded);
    prefetcher.skip(slab.chunks);
    const Int8Kernel<DecodedQuads, Dot<Decoder::kBits>> kernel = {weights, slab, terms, {decoded}};
    for_each_tile<Row, kDotRows, kDotAccumulators>(slab, rows, prefetcher, kernel);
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
