#include "backend/xe/buffers.hpp"

#include <bit>
#include <map>
#include <mutex>

namespace nybble::xe {
namespace {

// An address is a tag, a slot and an offset. Real addresses start with 0x0 or, on a GPU, with 0xF.
constexpr std::uint64_t kTag = 0x7;
constexpr int kSlotBits = 20;
constexpr int kOffsetBits = 40;
constexpr std::size_t kSlotCount = std::size_t{1} << kSlotBits;

struct Slots {
  std::mutex mutex;
  std::map<std::size_t, cl_mem> memories;
  std::size_t latest = 0;
};

Slots& slots() {
  static auto* const all = new Slots;  // A static `Buffer` may outlive any static here.
  return *all;
}

/// Slots are taken in turn, so that a stale address is refused rather than taken for a new
/// buffer's.
std::size_t claim_slot(cl_mem memory) {
  auto& [mutex, memories, latest] = slots();
  const std::scoped_lock lock(mutex);
  require(memories.size() < kSlotCount, "more than ", kSlotCount, " OpenCL buffers are in use");
  check(opencl().clRetainMemObject(memory), "keeping a buffer");
  do {
    latest = (latest + 1) % kSlotCount;
  } while (!memories.try_emplace(latest, memory).second);
  return latest;
}

}  // namespace

std::shared_ptr<void> give_address(cl_mem memory) {
  const std::size_t slot = claim_slot(memory);
  return {std::bit_cast<void*>(((kTag << kSlotBits) | slot) << kOffsetBits), [memory, slot](void*) {
            opencl().clReleaseMemObject(memory);
            const std::scoped_lock lock(slots().mutex);
            slots().memories.erase(slot);
          }};
}

std::optional<Place> place_of(const void* address) {
  const auto bits = reinterpret_cast<std::uintptr_t>(address);
  if (bits >> (kSlotBits + kOffsetBits) != kTag) return std::nullopt;
  Slots& all = slots();
  const std::scoped_lock lock(all.mutex);
  const auto slot = all.memories.find((bits >> kOffsetBits) % kSlotCount);
  require(slot != all.memories.end(), "the address ", address,
          " stood for an OpenCL buffer that has been let go");
  return Place{slot->second, static_cast<std::int64_t>(bits % (std::uint64_t{1} << kOffsetBits))};
}

}  // namespace nybble::xe
