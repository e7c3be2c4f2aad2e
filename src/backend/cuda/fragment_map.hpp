#pragma once

// The order of a tile's codes on CUDA: that of the tensor cores' A operand, which `mma.m16n8k16`
// and `wgmma.m64nNk16` share, so that one packed copy serves every M.
//
// A tile is two strips of 16 rows, each eight steps of 16 columns long. In a step, lane 4g + t
// holds four registers of two codes each:
//
//                     columns 2t, 2t+1    columns 2t+8, 2t+9
//     row 2g              register 0          register 2
//     row 2g + 1          register 1          register 3
//
// The hardware takes these for rows g and g + 8. Making them neighbours lets a lane load both
// scales, and store both results, at once. A run is a lane's share of four steps.

#include <array>

#include "layout/tile_order.hpp"
#include "nybble/format.hpp"

namespace nybble::cuda {

inline constexpr int kLanes = 32;
inline constexpr TileShape kTile{32, 128};
inline constexpr int kStripRows = 16;
inline constexpr int kStepCols = 16;
inline constexpr int kTileStrips = kTile.rows / kStripRows;
inline constexpr int kTileSteps = kTile.cols / kStepCols;
inline constexpr int kRunSteps = 4;
inline constexpr int kStripRuns = kTileSteps / kRunSteps;

struct FragmentMap {
  Code code;
  int code_bits;

  [[nodiscard]] static constexpr TileShape shape() { return kTile; }
  [[nodiscard]] constexpr int bits() const { return code_bits; }
  [[nodiscard]] constexpr int tile_bytes() const { return kTile.rows * kTile.cols * code_bits / 8; }

  [[nodiscard]] static constexpr RunSlot slot_of(int row, int col) {
    const int step = col / kStepCols;
    const int lane = (row % kStripRows / 2 * 4) + (col % 8 / 2);
    const int reg = (row % 2) + (col % kStepCols / 8 * 2);
    return {(((row / kStripRows * kStripRuns) + (step / kRunSteps)) * kLanes) + lane,
            (step % kRunSteps * 8) + (reg * 2) + (col % 2)};
  }

  [[nodiscard]] constexpr int bit_of(int slot, int bit) const {
    // A register's two codes make one byte, which indexes a table of pairs.
    if (Format{code}.has_code_table()) return (slot * 4) + bit;
    // Otherwise they lie 16 bits apart, so that one shift and one mask move both.
    const int step = slot / 8;
    const int reg = slot / 2 % 4;
    const int half = slot % 2 * 16;
    if (code == Code::e2m1) {
      // Two of the four codes already have the spacing of bf16's sign and low exponent bits.
      constexpr std::array<int, 4> kSign = {15, 12, 13, 14};
      constexpr std::array<int, 4> kMagnitude = {6, 3, 9, 0};
      return (step * 32) + half + (bit == 3 ? kSign[reg] : kMagnitude[reg] + bit);
    }
    if (code_bits == 8) return (slot / 4 * 32) + half + (reg % 2 * 8) + bit;
    // Up to two planes of 4, 2 or 1 bits. Each register has its own nibble of the half word.
    const int plane_start = bit < low_words() ? 0 : low_words();
    const int width = bit < low_words() ? low_words() : code_bits - low_words();
    const int position = (step * width) + bit - plane_start;
    return ((plane_start + (position / 4)) * 32) + half + (reg * 4) + (position % 4);
  }

  /// A run is loaded as one or two vectors, each contiguous across the warp.
  [[nodiscard]] constexpr int low_words() const { return code_bits >= 4 ? 4 : 2; }

  [[nodiscard]] constexpr int word_of(int run, int word) const {
    const int start = word < low_words() ? 0 : low_words();
    const int width = word < low_words() ? low_words() : code_bits - low_words();
    return (((run / kLanes * code_bits) + start) * kLanes) + (run % kLanes * width) + word - start;
  }
};
static_assert(TileMap<FragmentMap>);

}  // namespace nybble::cuda
