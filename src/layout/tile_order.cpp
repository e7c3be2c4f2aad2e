#include "layout/tile_order.hpp"

#include <algorithm>
#include <array>
#include <cassert>

#include "support/word_square.hpp"

namespace nybble {
namespace {

/// `pack_rows` moves this many rows, one in each lane of a vector, of this many tiles at once.
using Square = WordSquare<std::uint32_t>;
constexpr int kBatchRows = Square::kSide;
constexpr int kBatchTiles = 8;
constexpr int kMostWords = 8;

/// [tile][word of the stream]
using BatchWords = std::array<Square, kBatchTiles * kMostWords / Square::kSide>;

/// Transposes `width` bytes of the rows from `row` on. What the streams lack reads as zeros.
void read_batch(Grid<const std::uint8_t> streams, std::int64_t row, std::int64_t col,
                std::int64_t width, BatchWords& to) {
  const auto transpose = [&](const std::uint8_t* from, std::int64_t stride) {
    for (std::int64_t i = 0; i < width / Square::kLineBytes; ++i)
      to[i] = Square::transposed(from + (i * Square::kLineBytes), stride);
  };
  if (row + kBatchRows <= streams.rows() && col + width <= streams.cols()) [[likely]] {
    transpose(&streams(row, col), streams.stride());
    return;
  }
  std::array<std::uint8_t, sizeof(BatchWords)> padded{};
  for (std::int64_t i = 0; i < kBatchRows && row + i < streams.rows(); ++i)
    std::copy_n(&streams(row + i, col), std::min(width, streams.cols() - col), &padded[i * width]);
  transpose(padded.data(), width);
}

}  // namespace

void TileOrder::add_bit(int slot, int bit, int position) {
  assert(position >= 0 && position < kRunSlots * bits_);
  if (bit > 0 && position % 32 != 0 && position == fields_.back().position + fields_.back().width) {
    ++fields_.back().width;
  } else {
    fields_.push_back({slot, bit, 1, position});
  }
}

void TileOrder::find_word_moves() {
  if (runs_ != shape_.rows || runs_ % kBatchRows != 0) return;
  for (int i = 0; i < std::ssize(sources_); ++i) {
    if (sources_[i] != (i % runs_ * kRunSlots) + (i / runs_)) return;
  }
  for (int i = 0; i < std::ssize(targets_); ++i) {
    if (targets_[i] != i) return;
  }
  moves_.resize(bits_);
  for (const Field& field : fields_) {
    for (int bit = 0; bit < field.width; ++bit) {
      const int from = (field.slot * bits_) + field.code_shift + bit;
      const int to = field.position + bit;
      const WordMove move = {from / 32, (to % 32) - (from % 32), 0};
      std::vector<WordMove>& moves = moves_[to / 32];
      auto same = std::ranges::find_if(moves, [&](const WordMove& other) {
        return other.from == move.from && other.shift == move.shift;
      });
      if (same == moves.end()) same = moves.insert(same, move);
      same->mask |= 1U << (to % 32);
    }
  }
}

void TileOrder::pack_rows(Grid<const std::uint8_t> streams, std::span<std::byte> tiles) const {
  const std::int64_t runs = runs_;
  const std::int64_t words = bits_;
  const std::int64_t tile_bytes = 4 * words * runs;
  const std::int64_t count = std::ssize(tiles) / tile_bytes;
  assert(has_row_runs() && streams.rows() <= runs && streams.cols() == 4 * words * count);
  BatchWords stream;
  for (std::int64_t row = 0; row < runs; row += kBatchRows) {
    for (std::int64_t first = 0; first < count; first += kBatchTiles) {
      read_batch(streams, row, 4 * words * first, 4 * words * kBatchTiles, stream);
      for (std::int64_t word = 0; word < words; ++word) {
        std::array<Square::Line, kBatchTiles> packed{};
        for (const auto [from, shift, mask] : moves_[word]) {
          for (int tile = 0; tile < kBatchTiles; ++tile) {
            const auto line = load<Square::Line>(stream.data(), (tile * words) + from);
            packed[tile] |= (shift < 0 ? line >> -shift : line << shift) & mask;
          }
        }
        std::byte* to = &tiles[(first * tile_bytes) + (4 * ((word * runs) + row))];
        for (int tile = 0; tile < kBatchTiles; ++tile) {
          if (first + tile < count) store(to + (tile * tile_bytes), 0, packed[tile]);
        }
      }
    }
  }
}

TileOrder::Scratch TileOrder::scratch() const {
  return {std::vector<std::uint8_t>(sources_.size()), std::vector<std::uint32_t>(targets_.size())};
}

void TileOrder::pack(std::span<const std::uint8_t> codes, std::span<std::byte> tile,
                     Scratch& scratch) const {
  assert(codes.size() == sources_.size() && tile.size() == 4 * targets_.size());
  std::ranges::transform(sources_, scratch.slots.begin(), [codes](int at) { return codes[at]; });
  std::ranges::fill(scratch.words, 0);
  for (const auto [slot, code_shift, width, position] : fields_) {
    const auto from = Grid<std::uint8_t>(scratch.slots, kRunSlots).row(slot);
    const auto to = Grid<std::uint32_t>(scratch.words, bits_).row(position / 32);
    const std::uint32_t mask = (1U << width) - 1;
    for (std::size_t run = 0; run < to.size(); ++run) {
      to[run] |= ((std::uint32_t{from[run]} >> code_shift) & mask) << (position % 32);
    }
  }
  const std::span<const int> targets = targets_;
  const std::span<const std::uint32_t> words = scratch.words;
  for (std::size_t i = 0; i < words.size(); ++i) store(tile.data(), targets[i], words[i]);
}

void TileOrder::unpack(std::span<const std::byte> tile, std::span<std::uint8_t> codes,
                       Scratch& scratch) const {
  assert(codes.size() == sources_.size() && tile.size() == 4 * targets_.size());
  std::ranges::transform(targets_, scratch.words.begin(),
                         [tile](int at) { return load<std::uint32_t>(tile.data(), at); });
  std::ranges::fill(scratch.slots, 0);
  for (const auto [slot, code_shift, width, position] : fields_) {
    const auto from = Grid<std::uint32_t>(scratch.words, bits_).row(position / 32);
    const auto to = Grid<std::uint8_t>(scratch.slots, kRunSlots).row(slot);
    const std::uint32_t mask = (1U << width) - 1;
    for (std::size_t run = 0; run < to.size(); ++run) {
      to[run] |= static_cast<std::uint8_t>(((from[run] >> (position % 32)) & mask) << code_shift);
    }
  }
  const std::span<const std::uint16_t> sources = sources_;
  const std::span<const std::uint8_t> slots = scratch.slots;
  for (std::size_t i = 0; i < slots.size(); ++i) codes[sources[i]] = slots[i];
}

}  // namespace nybble
