#include "backend/cpu/vector/target.hpp"

namespace nybble::cpu::i8mm {
constexpr int kCodeStreams = 1;
}

#define NYBBLE_PATH i8mm
NYBBLE_TARGET_BEGIN("arch=armv8.2-a+dotprod+i8mm")

#include "backend/cpu/vector/neon.hpp"

#include "backend/cpu/vector/dot_neon.hpp"

#include "backend/cpu/loops/int8.hpp"

namespace nybble::cpu::i8mm {

namespace {

using Row = ManyInt8Row;

/// Three pairs of rows by four panels take 24 registers, and their operands five more.
constexpr int kTileRows = 6;

/// `usmmla` takes eight columns of two rows of B. So each even quad becomes two quads of its
/// panel's first two rows, and the next one the same of the other two.
void pair_quads(const Slab& slab, DecodedQuad* decoded) {
  for (unsigned quad = 0; quad < slab.chunks * kChunkQuads; quad += 2) {
    unroll<kStripPanels>([&](int p) {
      const U32 even = decoded[quad][p];
      const U32 odd = decoded[quad + 1][p];
      decoded[quad][p] = vzip1q_u32(even, odd);
      decoded[quad + 1][p] = vzip2q_u32(even, odd);
    });
  }
}

struct MatrixKernel {
  const Weights& weights;
  const Slab& slab;
  const StepTerms* terms;
  const DecodedQuad* paired;

  /// An odd last row is paired with itself.
  template <int kRows, int kPanels>
  [[gnu::flatten, gnu::noinline]] void run(const Tile<Row> tile, int first) const {
    constexpr int kPairs = ceil_div(kRows, 2);
    const auto row = [&](int r) -> const Row& { return tile.rows[std::min(r, kRows - 1)]; };
    TileSums<kRows, kPanels, false> sums(tile.sums, first);
    const auto step_body = [&](std::size_t step, const auto& for_each_run) {
      // Each holds two rows of B, and within those the pair's rows of A.
      I32 blocks[kPairs][2 * kPanels];
      unroll<kPairs, 2 * kPanels>([&](int pair, int i) {
        const std::int32_t upper = row(2 * pair).steps[step].start;
        const std::int32_t lower = row((2 * pair) + 1).steps[step].start;
        blocks[pair][i] = I32{upper, lower, upper, lower};
      });
      for_each_run([&](Run run) {
        unroll<kChunkQuads / 2>([&](int half) {
          const std::size_t quad = (run.chunk * kChunkQuads) + (2 * half);
          int8x16_t x[kPairs];
          unroll<kPairs>([&](int pair) {
            x[pair] = vcombine_s8(read<int8x8_t>(row(2 * pair).quads + quad),
                                  read<int8x8_t>(row((2 * pair) + 1).quads + quad));
          });
          unroll<2 * kPanels, kPairs>([&](int i, int pair) {
            const auto w = as<uint8x16_t>(paired[quad + (i % 2)][first + (i / 2)]);
            blocks[pair][i] = vusmmlaq_s32(blocks[pair][i], w, x[pair]);
          });
        });
      });
      I32 dots[kRows][kPanels];
      unroll<kRows, kPanels>([&](int r, int p) {
        const I32* halves = &blocks[r / 2][2 * p];
        dots[r][p] =
            r % 2 == 0 ? vuzp1q_s32(halves[0], halves[1]) : vuzp2q_s32(halves[0], halves[1]);
      });
      add_dots(weights, tile, first, terms[step], step, dots, sums);
    };
    for_each_step<kPanels>(weights, slab, tile, step_body);
  }
};

void multiply(const Weights& weights, const Slab& slab, Rows rows) {
  StepTerms terms[Row::kCols / kChunkCols];
  read_terms(weights, slab, terms);
  alignas(kCacheLine) DecodedQuad decoded[Row::kCols / kQuadCols];
  CodePrefetcher prefetcher = prefetch_in_turns(slab, 1 + ceil_div(rows.count, kTileRows));
  with_byte_decoder(
      weights, [&](const auto& decoder) { decode_quads(slab, decoder, 0, prefetcher, decoded); });
  pair_quads(slab, decoded);
  for_each_tile<Row, TileLimits{kTileRows, kTileRows * kStripPanels}>(
      rows, prefetcher, MatrixKernel{weights, slab, terms, decoded});
}

}  // namespace

constinit const Loops kInt8 = {
    .few_rows = kInt8Loops.few_rows,
    .many_rows = {Row::kCols, sizeof(Row), 1, kInt8Loops.many_rows.block_rows,
                  prepare_quantized<Row, 0>, multiply},
    .most_few_rows = kInt8Loops.most_few_rows};

}  // namespace nybble::cpu::i8mm

NYBBLE_TARGET_END
