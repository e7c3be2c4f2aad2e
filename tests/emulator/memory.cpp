#include "emulator/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <new>
#include <utility>

namespace nybble::emulator {
namespace {

std::size_t page_size() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }
std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

FencedPages::FencedPages(std::size_t size) {
  const std::size_t usable = round_up(size, page_size());
  void* start =
      mmap(nullptr, usable + (2 * page_size()), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  pages_ = {static_cast<std::byte*>(start) + page_size(), usable};
  set_accessible(true);
}

FencedPages::~FencedPages() {
  munmap(pages_.data() - page_size(), pages_.size() + (2 * page_size()));
}

std::span<std::byte> FencedPages::last(std::size_t size, std::size_t alignment) const {
  return pages_.last(round_up(size, alignment)).first(size);
}

void FencedPages::set_accessible(bool accessible) const {
  mprotect(pages_.data(), pages_.size(), accessible ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void* DeviceMemory::allocate(std::size_t size) {
  constexpr std::size_t kAlignment = 256;
  constexpr std::size_t kMostPoisoned = 64 << 20;  // Tests touch little of a huge array.
  if (size > free_bytes()) return nullptr;
  // The key is known only once the pages are.
  auto node = allocations_.extract(allocations_.try_emplace(nullptr, size).first);
  const std::span memory = node.mapped().pages.last(size, kAlignment);
  std::ranges::fill(memory.first(std::min(size, kMostPoisoned)), kPoison);
  node.mapped().pages.set_accessible(open_);
  node.key() = memory.data();
  allocations_.insert(std::move(node));
  used_ += size;
  return memory.data();
}

bool DeviceMemory::free(void* start) {
  const auto node = allocations_.extract(static_cast<const std::byte*>(start));
  if (!node.empty()) used_ -= node.mapped().size;
  return !node.empty();
}

bool DeviceMemory::holds(const void* start, std::size_t size) const {
  const auto* first = static_cast<const std::byte*>(start);
  const auto after = allocations_.upper_bound(first);
  if (after == allocations_.begin()) return false;
  const auto& [base, allocation] = *std::prev(after);
  return first + size <= base + allocation.size;
}

void DeviceMemory::set_open(bool open) {
  if (std::exchange(open_, open) == open) return;
  for (const auto& [start, allocation] : allocations_) allocation.pages.set_accessible(open);
}

DeviceMemory& device_memory() {
  static auto* const kMemory = new DeviceMemory;  // Static objects may free theirs late.
  return *kMemory;
}

}  // namespace nybble::emulator
