#include "layout/tile_order.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cassert>

namespace nybble {
namespace {

/// How many runs `pack_rows` moves at once.
constexpr int kBatchRuns = 256;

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
  if (runs_ != shape_.rows || runs_ > kBatchRuns) return;
  for (int i = 0; i < std::ssize(sources_); ++i) {
    if (sources_[i] != (i % runs_ * kRunSlots) + (i / runs_)) return;
  }
  for (int i = 0; i < std::ssize(targets_); ++i) {
    if (targets_[i] != i) return;
  }
  for (const Field& field : fields_) {
    for (int bit = 0; bit < field.width; ++bit) {
      const int from = (field.slot * bits_) + field.code_shift + bit;
      const int to = field.position + bit;
      const WordMove move = {from / 32, to / 32, (to - from) & 31, 0};
      auto same = std::ranges::find_if(moves_, [&](const WordMove& other) {
        return other.from == move.from && other.to == move.to && other.rotation == move.rotation;
      });
      if (same == moves_.end()) same = moves_.insert(same, move);
      same->mask |= 1U << (to % 32);
    }
  }
}

void TileOrder::pack_rows(Grid<const std::uint8_t> streams, std::span<std::byte> tiles) const {
  using Words = std::array<std::array<std::uint32_t, kBatchRuns>, 8>;  // [word][tile][run]
  const int runs = runs_;
  const int words = bits_;
  const std::int64_t count = std::ssize(tiles) / (4 * words * runs);
  assert(has_row_runs() && streams.rows() <= runs && streams.cols() == 4 * words * count);
  Words stream{};
  Words packed;
  for (std::int64_t first = 0; first < count; first += kBatchRuns / runs) {
    const std::int64_t batch = std::min<std::int64_t>(kBatchRuns / runs, count - first);
    for (int row = 0; row < streams.rows(); ++row) {
      const std::uint8_t* from = &streams(row, 4 * words * first);
      for (int word = 0; word < words; ++word) {
        for (std::int64_t tile = 0; tile < batch; ++tile) {
          stream[word][(tile * runs) + row] = load<std::uint32_t>(from, (tile * words) + word);
        }
      }
    }
    std::fill_n(packed.begin(), words, Words::value_type{});
    for (const auto [from, to, rotation, mask] : moves_) {
      for (int i = 0; i < kBatchRuns; ++i)
        packed[to][i] |= std::rotl(stream[from][i], rotation) & mask;
    }
    for (std::int64_t tile = 0; tile < batch; ++tile) {
      for (int word = 0; word < words; ++word) {
        const auto to = tiles.subspan(4 * runs * (((first + tile) * words) + word), 4 * runs);
        std::memcpy(to.data(), &packed[word][tile * runs], to.size());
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
