#pragma once

// The loops that multiply in int8. One kernel serves both, so a row's bits are the same in either.

#include "backend/cpu/loops/int8_operands.hpp"
#include "backend/cpu/loops/tiles.hpp"

namespace nybble::cpu::NYBBLE_PATH {

/// Stands in for the decoder once a slab has been decoded.
struct DecodedQuads {
  const DecodedQuad* quads;

  [[nodiscard]] U32 quad(Chunk chunk, int quad) const {
    return quads[(chunk.index * kChunkQuads) + quad][chunk.panel];
  }
};

template <class Source, class AnyDot, int kStepChunks = 0>
struct Int8Kernel {
  const Weights& weights;
  const Slab& slab;
  const StepTerms* terms;
  Source source;

  template <int kRows, int kPanels, class Row>
  [[gnu::flatten, gnu::noinline]] void run(const Tile<Row> tile, int first) const {
    if constexpr (kPanels == kStripPanels) first = 0;
    // Where totals and runs' sums do not both fit in registers, the totals wait in memory.
    constexpr bool kParks = AnyDot::kWidens && 2 * kRows * kPanels >= kDecodedTile.accumulators;
    const Int8Kernel kernel = *this;
    TileSums<kRows, kPanels> sums(tile.sums, first);
    const auto step_body = [&](std::size_t step, const auto& for_each_run) {
      const auto start = [&](int r) { return splat(tile.rows[r].steps[step].start); };
      AnyDot dots[kRows][kPanels];
      I32 totals[kRows][kPanels];
      if constexpr (kParks) {
        I32 parked[kRows][kPanels];
        for_each_run([&](Run run) {
          unroll<kRows, kPanels>([&](int r, int p) { dots[r][p] = AnyDot(I32{}); });
          kernel.multiply(tile.rows, first, run, dots);
          unroll<kRows, kPanels>([&](int r, int p) { totals[r][p] = dots[r][p].total(); });
          auto* const memory = opaque(&parked[0]);
          if (run.opens_step) {
            unroll<kRows, kPanels>([&](int r, int p) { totals[r][p] += start(r); });
          } else {
            unroll<kRows, kPanels>([&](int r, int p) { totals[r][p] += memory[r][p]; });
          }
          if (!run.closes_step)
            unroll<kRows, kPanels>([&](int r, int p) { memory[r][p] = totals[r][p]; });
        });
      } else {
        unroll<kRows, kPanels>([&](int r, int p) { dots[r][p] = AnyDot(start(r)); });
        for_each_run([&](Run run) { kernel.multiply(tile.rows, first, run, dots); });
        unroll<kRows, kPanels>([&](int r, int p) { totals[r][p] = dots[r][p].total(); });
      }
      add_dots(kernel.weights, tile, first, kernel.terms[step], step, totals, sums);
    };
    for_each_step<kPanels, AnyDot::kChunks, kStepChunks>(weights, slab, tile, step_body);
    sums.store();
  }

  template <int kRows, int kPanels, class Row>
  void multiply(const Row* rows, int first, Run run, AnyDot (&dots)[kRows][kPanels]) const {
    unroll<AnyDot::kChunks * kChunkQuads>([&](int quad) {
      U32 w[kPanels];
      unroll<kPanels>([&](int p) {
        const Chunk chunk = {run.codes, first + p, run.chunk + (quad / kChunkQuads)};
        w[p] = source.quad(chunk, quad % kChunkQuads);
      });
      unroll<kRows, kPanels>([&](int r, int p) {
        const std::int32_t* x = rows[r].quads + (run.chunk * kChunkQuads);
        dots[r][p].add(w[p], splat(x[quad]), quad);
      });
    });
  }
};

template <class Row>
void multiply_fused_int8(const Weights& weights, const Slab& slab, Rows rows) {
  StepTerms terms[Row::kCols / kChunkCols];
  read_terms(weights, slab, terms);
  const CodePrefetcher prefetcher = prefetch_in_turns(slab, ceil_div(rows.count, kFusedDots.rows));
  with_byte_decoder(weights, [&]<class Decoder>(const Decoder& decoder) {
    // Longer runs would prefetch in bursts, which costs more than they save.
    const Int8Kernel<Decoder, Dot<Decoder::kBits, 1>> kernel = {weights, slab, terms, decoder};
    for_each_tile<Row, kFusedDots>(rows, prefetcher, kernel);
  });
}

template <class Row>
void multiply_decoded_int8(const Weights& weights, const Slab& slab, Rows rows) {
  StepTerms terms[Row::kCols / kChunkCols];
  read_terms(weights, slab, terms);
  alignas(kCacheLine) DecodedQuad decoded[Row::kCols / kQuadCols];
  with_byte_decoder(weights, [&]<class Decoder>(const Decoder& decoder) {
    CodePrefetcher prefetcher =
        prefetch_in_turns(slab, 1 + ceil_div(rows.count, kDecodedDots.rows));
    decode_quads(slab, decoder, 0, prefetcher, decoded);
    using Short = Dot<Decoder::kBits, 1>;
    using Long = Dot<Decoder::kBits, 2>;
    const auto run = [&]<class AnyDot, int kStepChunks>() {
      const Int8Kernel<DecodedQuads, AnyDot, kStepChunks> kernel = {
          weights, slab, terms, {decoded}};
      for_each_tile<Row, kDecodedDots>(rows, prefetcher, kernel);
    };
    // In a step of known length, sums that are widened need not wait in memory.
    if constexpr (Short::kWidens && Decoder::kBits < 8) {
      if (weights.step_cols == kChunkCols) return run.template operator()<Short, 1>();
      if (weights.step_cols == 2 * kChunkCols) return run.template operator()<Long, 2>();
    }
    run.template operator()<Long, 0>();
  });
}

using FewInt8Row = QuantizedRow<kFusedSlabCols>;
using ManyInt8Row = QuantizedRow<std::min(512, 4096 / kLanes)>;
inline constexpr int kByteShift = Dot<8, 1>::kShift;

inline constexpr Loops kInt8Loops = {
    .few_rows = {FewInt8Row::kCols, sizeof(FewInt8Row), 1, 64,
                 prepare_quantized<FewInt8Row, kByteShift>, multiply_fused_int8<FewInt8Row>},
    .many_rows = {ManyInt8Row::kCols, sizeof(ManyInt8Row), 1, 288,
                  prepare_quantized<ManyInt8Row, kByteShift>, multiply_decoded_int8<ManyInt8Row>},
    .most_few_rows = 8};

}  // namespace nybble::cpu::NYBBLE_PATH
