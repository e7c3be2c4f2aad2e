#pragma once

// What AMX's two loops share.
//
//     pair    two panels, which are decoded together and stay in L1 while the rows stream past
//     block   one or two tiles of rows times a pair: up to four tiles of products
//     slice   the columns that one instruction takes: 64 bytes of each row
//
// Products leave their tiles only as the next ones begin, and vector instructions add them to the
// sums between the multiplications after that. Loading the sums into the tiles instead would leave
// the multiplier waiting for L2 at every block.

#include "backend/cpu/loops/tiles.hpp"

namespace nybble::cpu::NYBBLE_PATH {

inline constexpr int kPair = 2;
inline constexpr int kBlockRows = 2 * kTileRows;

// Each operand has two tiles from here on. The four below hold the products.
inline constexpr int kUpperA = 4;
inline constexpr int kLeftB = 6;

/// A block's products, once they are out of their tiles.
template <class Sum>
struct alignas(kCacheLine) Products {
  Sum rows[kBlockRows][kPair];

  template <int kTile>
  void take() {
    take_tile<kTile>(&rows[kTile / kPair * kTileRows][kTile % kPair], sizeof rows[0]);
  }
  template <int kRows>
  void take_all() {
    take<0>();
    take<1>();
    if constexpr (kRows == kBlockRows) {
      take<2>();
      take<3>();
    }
  }
};

/// Adds to a tile of products, or if there is an `earlier`, moves them there and starts anew.
template <int kTile, class Sum>
void multiply_into(Products<Sum>* earlier) {
  if (earlier != nullptr) earlier->template take<kTile>();
  multiply_tiles<Sum, kTile, kUpperA + (kTile / kPair), kLeftB + (kTile % kPair)>();
}

/// Multiplies the slices that start at `a` and `b`, and calls `between()` after each instruction.
/// That should capture by value: across these, GCC leaves what a reference leads to in memory.
template <int kRows, class Row, class Sum, class Vector, class Between>
void multiply_slice(const void* a, const Vector (*b)[kPair], Products<Sum>* earlier,
                    Between&& between) {
  stream_tile<kUpperA>(a, sizeof(Row));
  load_tile<kLeftB>(&b[0][0], sizeof b[0]);
  multiply_into<0>(earlier);
  between();
  load_tile<kLeftB + 1>(&b[0][1], sizeof b[0]);
  multiply_into<1>(earlier);
  between();
  if constexpr (kRows == kBlockRows) {
    stream_tile<kUpperA + 1>(static_cast<const std::byte*>(a) + (kTileRows * sizeof(Row)),
                             sizeof(Row));
    multiply_into<2>(earlier);
    between();
    multiply_into<3>(earlier);
    between();
  }
}

/// Calls `kernel.run<rows>(tile, blocks, next_rows)` for the blocks of two tiles of rows, and again
/// if one tile is left.
template <class Row, class Kernel>
void for_each_block(Rows rows, CodePrefetcher& prefetcher, RowPrefetcher& next_rows,
                    const Kernel& kernel) {
  const int tiles = ceil_div(rows.count, kTileRows);
  Tile<Row> tile(rows, prefetcher);
  if (tiles > 1) kernel.template run<kBlockRows>(tile, tiles / 2, next_rows);
  if (tiles % 2 == 0) return;
  tile.move_down(tiles / 2 * kBlockRows);
  kernel.template run<kTileRows>(tile, 1, next_rows);
}

}  // namespace nybble::cpu::NYBBLE_PATH
