#pragma once

// The CPU's tile: 32 columns of a strip, which has one row of B for each 32-bit lane of four
// vectors. Each word of the strip's rows lies together, so a strip is read as one stream.
//
// A tile is two chunks of 16 columns, and a chunk is four quads of 4. A quad's codes sit in the
// four bytes of their lane, so a shift and a mask make the operand of an int8 dot product. Widths
// that do not divide a byte are split into planes: 3 = 2 + 1, 5 = 4 + 1, 6 = 4 + 2.

#include "layout/tile_order.hpp"

namespace nybble::cpu {

inline constexpr int kStripPanels = 4;
inline constexpr int kQuadCols = 4;
inline constexpr int kChunkQuads = 4;
inline constexpr int kChunkCols = kChunkQuads * kQuadCols;

/// The width of the plane that holds a code's low bits.
constexpr int low_plane_bits(int bits) {
  if (bits == 8) return 8;
  return bits >= 4 ? 4 : 2;
}

class CpuTileMap {
 public:
  constexpr CpuTileMap(int lanes, int bits) : rows_(kStripPanels * lanes), bits_(bits) {}

  [[nodiscard]] constexpr TileShape shape() const { return {rows_, kRunSlots}; }
  [[nodiscard]] constexpr int bits() const { return bits_; }
  [[nodiscard]] static constexpr RunSlot slot_of(int row, int col) { return {row, col}; }
  [[nodiscard]] constexpr int word_of(int run, int word) const { return (word * rows_) + run; }

  /// Each chunk has `bits / 2` words. A plane of single bits is a last word that both share.
  [[nodiscard]] constexpr int bit_of(int slot, int bit) const {
    const int chunk = slot / kChunkCols;
    const int quad = slot % kChunkCols / kQuadCols;
    const auto at = [slot](int word, int shift) { return (32 * word) + (8 * (slot % 4)) + shift; };
    const int first_word = chunk * (bits_ / 2);
    const int low = low_plane_bits(bits_);
    if (bit < low) return at(first_word + (quad * low / 8), (quad * low % 8) + bit);
    if (bits_ == 6) return at(first_word + 2, (2 * quad) + bit - low);
    return at(bits_ - 1, (kChunkQuads * chunk) + quad);
  }

 private:
  int rows_;
  int bits_;
};

}  // namespace nybble::cpu
