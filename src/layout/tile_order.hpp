#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <vector>

#include "layout/packed_layout.hpp"
#include "support/grid.hpp"

namespace nybble {

/// A run is 32 codes that one vector lane or GPU thread loads together, in `bits` 32-bit words.
inline constexpr int kRunSlots = 32;

struct RunSlot {
  int run;
  int slot;
};

/// A back end's one description of its tile. Packing and unpacking follow from it.
template <class Map>
concept TileMap = requires(const Map map, int index) {
  { map.shape() } -> std::same_as<TileShape>;
  { map.bits() } -> std::same_as<int>;
  /// Which slot of which run holds the code at (row, col).
  { map.slot_of(index, index) } -> std::same_as<RunSlot>;
  /// Which of the run's 32 * bits bits holds (slot, bit of the code). The same for all runs.
  { map.bit_of(index, index) } -> std::same_as<int>;
  /// Which word of the tile is (run, word of the run).
  { map.word_of(index, index) } -> std::same_as<int>;
};

/// A `TileMap` turned into tables, which move one tile at a time.
class TileOrder {
 public:
  template <TileMap Map>
  explicit TileOrder(const Map& map)
      : shape_(map.shape()), bits_(map.bits()), runs_(shape_.rows * shape_.cols / kRunSlots) {
    sources_.resize(static_cast<std::size_t>(runs_) * kRunSlots);
    for (int row = 0; row < shape_.rows; ++row) {
      for (int col = 0; col < shape_.cols; ++col) {
        const auto [run, slot] = map.slot_of(row, col);
        sources_.at((slot * runs_) + run) = static_cast<std::uint16_t>((row * shape_.cols) + col);
      }
    }
    for (int slot = 0; slot < kRunSlots; ++slot) {
      for (int bit = 0; bit < bits_; ++bit) add_bit(slot, bit, map.bit_of(slot, bit));
    }
    for (int word = 0; word < bits_; ++word) {
      for (int run = 0; run < runs_; ++run) targets_.push_back(map.word_of(run, word));
    }
    find_word_moves();
  }

  /// Working memory for one thread.
  struct Scratch {
    std::vector<std::uint8_t> slots;   ///< [slot][run]
    std::vector<std::uint32_t> words;  ///< [word][run]
  };
  [[nodiscard]] Scratch scratch() const;
  [[nodiscard]] TileShape shape() const { return shape_; }

  /// `codes` is the tile in row-major order, one code a byte.
  void pack(std::span<const std::uint8_t> codes, std::span<std::byte> tile, Scratch& scratch) const;
  void unpack(std::span<const std::byte> tile, std::span<std::uint8_t> codes,
              Scratch& scratch) const;

  /// True if each run is one row of the tile, in order, and each word is stored for all runs
  /// together. Then `pack_rows` applies, which moves words and not codes.
  [[nodiscard]] bool has_row_runs() const { return !moves_.empty(); }
  /// Packs a whole panel from the canonical code streams of those of its rows that exist.
  void pack_rows(Grid<const std::uint8_t> streams, std::span<std::byte> tiles) const;

 private:
  /// Neighbouring bits of a code that stay together. Moving one for all runs at once vectorizes.
  struct Field {
    int slot;
    int code_shift;
    int width;
    int position;
  };
  /// The bits of a word of the stream that one shift takes to their place in a packed word.
  struct WordMove {
    int from;
    int shift;  ///< To the left.
    std::uint32_t mask;
  };
  void add_bit(int slot, int bit, int position);
  void find_word_moves();

  TileShape shape_;
  int bits_;
  int runs_;
  std::vector<std::uint16_t> sources_;  ///< [slot][run]: index into the row-major tile.
  std::vector<Field> fields_;
  std::vector<int> targets_;                  ///< [word][run]: index into the packed tile.
  std::vector<std::vector<WordMove>> moves_;  ///< For each packed word.
};

}  // namespace nybble
