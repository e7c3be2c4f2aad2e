#pragma once

// Where a tensor keeps a weight's codes, scales or offsets. A convention says so once; the host's
// importer and a GPU's packing both follow it. Device code can call every function.

#include <cstdint>
#include <span>

#include "nybble/scaled_view.hpp"

namespace nybble {

/// The nibble of an AWQ word that holds each of its eight fields: 0, 4, 1, 5, 2, 6, 3, 7.
constexpr int awq_nibble(int field) { return (field / 2) + (field % 2 * 4); }

/// A matrix of unsigned fields, as lines that are streams of bits, low bits first.
struct Fields {
  enum class Order : std::uint8_t {
    consecutive,  ///< One line after the other.
    awq,          ///< The same, with each word's nibbles shuffled.
    interleaved,  ///< The first word of every line, then the second, and so on.
    swizzled,     ///< Bytes, in the tiles of `ScaleLayout::swizzled`.
  };

  const std::uint8_t* data = nullptr;  ///< In the host's memory or a device's, at any alignment.
  std::int64_t size = 0;               ///< In bytes.
  std::int64_t lines = 0;
  std::int64_t line_bytes = 0;
  int bits = 8;  ///< Up to 8, or 16, or 32.
  Order order = Order::consecutive;
  int word_bytes = 1;  ///< A power of two.
  bool down = false;   ///< Lines are columns, not rows.
  int row_repeat = 1;  ///< How many rows of the weight share one of these.
  /// Added to each field, which wraps. With `carries` it is added to whole words instead.
  std::uint64_t addend = 0;
  bool carries = false;

  /// `count` rows, one after the other.
  static constexpr Fields rows_of(std::span<const std::uint8_t> bytes, std::int64_t count,
                                  int bits) {
    return {bytes.data(), std::ssize(bytes), count, std::ssize(bytes) / count, bits};
  }

  [[nodiscard]] constexpr Fields interleaved(int bytes) const {
    Fields fields = *this;
    fields.order = Order::interleaved;
    fields.word_bytes = bytes;
    return fields;
  }
  [[nodiscard]] constexpr Fields transposed() const {
    Fields fields = *this;
    fields.down = !down;
    return fields;
  }

  /// True if the next row is nearer in memory than the next column.
  [[nodiscard]] constexpr bool rows_are_near() const {
    return down != (order == Order::interleaved);
  }

  [[nodiscard]] constexpr std::uint32_t at(int row, int col) const {
    if (row_repeat != 1) row /= row_repeat;
    const int line = down ? col : row;
    int index = down ? row : col;
    if (order == Order::awq) index = (index & ~7) + awq_nibble(index & 7);
    const std::int64_t bit = std::int64_t{index} * bits;
    const std::int64_t first = carries ? bit >> 3 & -word_bytes : bit >> 3;
    const auto shift = static_cast<int>(bit - (8 * first));
    std::uint64_t window = byte_at(line, first);
    for (int i = 1; 8 * i < shift + bits; ++i)
      window |= std::uint64_t{byte_at(line, first + i)} << (8 * i);
    window = carries ? (window + addend) >> shift : (window >> shift) + addend;
    return static_cast<std::uint32_t>(window) & (~0U >> (32 - bits));
  }

 private:
  [[nodiscard]] constexpr std::uint8_t byte_at(std::int64_t line, std::int64_t byte) const {
    if (order == Order::interleaved)
      return data[((byte & -word_bytes) * lines) + (line * word_bytes) + (byte & (word_bytes - 1))];
    if (order != Order::swizzled) return data[(line * line_bytes) + byte];
    const ScaledView tiles{
        .format = {.group = 1}, .cols = line_bytes, .layout = ScaleLayout::swizzled};
    return data[tiles.scale_index(line, byte)];
  }
};

}  // namespace nybble
