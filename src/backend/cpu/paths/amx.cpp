#include "backend/cpu/vector/target.hpp"

#define NYBBLE_PATH amx
NYBBLE_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,amx-tile,amx-bf16")

#include "backend/cpu/vector/avx512.hpp"

#include "backend/cpu/vector/bf16_avx512.hpp"

#include "backend/cpu/loops/decoded_floats.hpp"

namespace nybble::cpu::amx {

namespace {

constexpr int kTileRows = 16;
constexpr int kTileCols = 32;

/// A line longer than its values, so that the rows of a tile fall into different sets of L1.
struct Row : PlainRow<Bf16Math, 512> {
  std::byte gap[kCacheLine];
};

/// Eight tiles of 16 rows of 64 bytes.
struct alignas(kCacheLine) TileConfig {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileConfig kTileConfig;

/// Two panels are decoded at a time, and stay in L1 while the rows stream past from L2.
using DecodedPair = F32[2];

/// One or two tiles of rows against two panels. Tiles 0 to 3 are sums, 4 and 5 A, 6 and 7 B.
template <bool kTall>
void multiply_tiles(const Slab& slab, const DecodedPair* decoded, Tile<Row> tile, int p,
                    RangePrefetcher& next_rows) {
  StripSums* lower = tile.sums + kTileRows;
  _tile_loadd(0, &tile.sums[0][p], sizeof(StripSums));
  _tile_loadd(1, &tile.sums[0][p + 1], sizeof(StripSums));
  if constexpr (kTall) {
    _tile_loadd(2, &lower[0][p], sizeof(StripSums));
    _tile_loadd(3, &lower[0][p + 1], sizeof(StripSums));
  }
  for (unsigned at = 0; at < slab.chunks * kChunkCols / 2; at += kTileCols / 2) {
    _tile_stream_loadd(4, &tile.rows[0].lanes[at], sizeof(Row));
    _tile_loadd(6, &decoded[at][0], sizeof(DecodedPair));
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, &decoded[at][1], sizeof(DecodedPair));
    _tile_dpbf16ps(1, 4, 7);
    if constexpr (kTall) {
      _tile_stream_loadd(5, &tile.rows[kTileRows].lanes[at], sizeof(Row));
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    tile.prefetcher.advance<2>(&slab.codes[p], kTileCols / kChunkCols);
    next_rows.advance();
  }
  _tile_stored(0, &tile.sums[0][p], sizeof(StripSums));
  _tile_stored(1, &tile.sums[0][p + 1], sizeof(StripSums));
  if constexpr (kTall) {
    _tile_stored(2, &lower[0][p], sizeof(StripSums));
    _tile_stored(3, &lower[0][p + 1], sizeof(StripSums));
  }
}

void multiply(const Weights& weights, const Slab& slab, Rows rows) {
  // Decoding takes about as long as this many tiles of rows.
  constexpr int kDecodingTurns = 3;
  StepTerms terms[Row::kCols / kChunkCols];
  read_float_terms(weights, slab, terms);
  const int tiles = ceil_div(rows.count, 2 * kTileRows);
  RangePrefetcher next_rows(rows.ahead, tiles * slab.chunks);
  _tile_loadconfig(&kTileConfig);
  for (int p = 0; p < kStripPanels; p += 2) {
    alignas(kCacheLine) DecodedPair decoded[Row::kCols / 2];
    Prefetcher prefetcher(weights, slab, kDecodingTurns + tiles);
    decode_panels<Bf16Math>(weights, slab, terms, p, prefetcher, kDecodingTurns, decoded);
    // GCC's tile loads do not tell it that they read memory.
    asm volatile("" : : "r"(decoded) : "memory");
    Tile<Row> tile(rows, prefetcher);
    for (int left = rows.count; left > 0; left -= 2 * kTileRows) {
      const auto kernel = left > kTileRows ? multiply_tiles<true> : multiply_tiles<false>;
      kernel(slab, decoded, tile, p, next_rows);
      tile.move_down(slab, 2 * kTileRows);
    }
  }
  _tile_release();
}

}  // namespace

constinit const Loop kBf16 = {
    Row::kCols, sizeof(Row), kTileRows, 512, prepare_plain<Row, DType::bf16>, multiply};

}  // namespace nybble::cpu::amx

NYBBLE_TARGET_END
