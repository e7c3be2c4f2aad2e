#include "layout/tile_order.hpp"

#include <algorithm>
#include <cassert>

#include "support/grid.hpp"

namespace nybble {

void TileOrder::add_bit(int slot, int bit, int position) {
  assert(position >= 0 && position < kRunSlots * bits_);
  if (bit > 0 && position % 32 != 0 && position == fields_.back().position + fields_.back().width) {
    ++fields_.back().width;
  } else {
    fields_.push_back({slot, bit, 1, position});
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
