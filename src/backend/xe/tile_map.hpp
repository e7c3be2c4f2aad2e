#pragma once

// The tile on Xe: one row of B for each of 16 lanes, and 32 columns.
//
// A row's codes stay a stream of bits, and each word is stored for all rows together. A block read
// therefore hands every lane its own row's words, as `dpas` wants them; a sub-group of 8 gets two
// rows to a lane. So one packed copy serves every engine and every M.

#include "backend/xe/kernels/interface.h"
#include "layout/tile_order.hpp"

namespace nybble::xe {

inline constexpr TileShape kTile{PANEL_ROWS, TILE_COLS};

struct StreamMap {
  int code_bits;

  [[nodiscard]] static constexpr TileShape shape() { return kTile; }
  [[nodiscard]] constexpr int bits() const { return code_bits; }
  [[nodiscard]] static constexpr RunSlot slot_of(int row, int col) { return {row, col}; }
  [[nodiscard]] constexpr int bit_of(int slot, int bit) const { return (slot * code_bits) + bit; }
  [[nodiscard]] static constexpr int word_of(int run, int word) {
    return (word * kTile.rows) + run;
  }
};
static_assert(TileMap<StreamMap>);

}  // namespace nybble::xe
