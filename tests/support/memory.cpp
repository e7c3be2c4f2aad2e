#include "support/memory.hpp"

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <new>

namespace nybble::test {
namespace {

constexpr std::size_t kDeviceMargin = 4096;

#ifdef _WIN32

std::size_t page_size() { return 4096; }

std::shared_ptr<void> reserve(std::size_t size) {
  void* start = VirtualAlloc(nullptr, size, MEM_RESERVE, PAGE_NOACCESS);
  if (start == nullptr) throw std::bad_alloc();
  return {start, [](void* pages) { VirtualFree(pages, 0, MEM_RELEASE); }};
}

void open_up(std::span<std::byte> pages) {
  VirtualAlloc(pages.data(), pages.size(), MEM_COMMIT, PAGE_READWRITE);
}

#else

std::size_t page_size() { return sysconf(_SC_PAGESIZE); }

std::shared_ptr<void> reserve(std::size_t size) {
  void* start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return {start, [size](void* pages) { munmap(pages, size); }};
}

void open_up(std::span<std::byte> pages) {
  mprotect(pages.data(), pages.size(), PROT_READ | PROT_WRITE);
}

#endif

/// Maps whole pages for `size` bytes between two protected ones.
std::span<std::byte> map_between_guards(std::size_t size, std::shared_ptr<void>& owner) {
  const std::size_t page = page_size();
  const std::size_t usable = ((size / page) + 1) * page;
  owner = reserve(usable + (2 * page));
  const std::span pages(static_cast<std::byte*>(owner.get()) + page, usable);
  open_up(pages);
  return pages;
}

Bytes download(Device device, std::span<const std::byte> memory) {
  Bytes bytes(memory.size());
  copy(device, bytes.data(), memory.data(), memory.size());
  return bytes;
}

}  // namespace

GuardedMemory::GuardedMemory(Device device, std::size_t size, std::size_t shift)
    : device_(device), start_(kDeviceMargin + shift), size_(size) {
  if (device.kind == DeviceKind::cpu) {
    whole_ = map_between_guards(size + shift, owner_);
    start_ = shift != 0 ? shift : whole_.size() - size;
  } else {
    const auto buffer = std::make_shared<Buffer>(device, start_ + size + kDeviceMargin);
    whole_ = {static_cast<std::byte*>(buffer->data()), buffer->size()};
    owner_ = buffer;
  }
  copy(device, whole_.data(), Bytes(whole_.size(), kPoison).data(), whole_.size());
}

void GuardedMemory::write(std::span<const std::byte> bytes) const {
  copy(device_, span().data(), bytes.data(), bytes.size());
}

Bytes GuardedMemory::read() const { return download(device_, span()); }

bool GuardedMemory::surroundings_are_intact() const {
  return is_poison(download(device_, whole_.first(start_))) &&
         is_poison(download(device_, whole_.subspan(start_ + size_)));
}

bool is_poison(std::span<const std::byte> bytes) {
  return std::ranges::count(bytes, kPoison) == std::ssize(bytes);
}

}  // namespace nybble::test
