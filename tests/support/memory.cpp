#include "support/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace nybble::test {
namespace {

constexpr std::size_t kDeviceMargin = 4096;

/// Maps whole pages for `size` bytes between two protected ones.
std::span<std::byte> map_between_guards(std::size_t size, std::shared_ptr<void>& owner) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t usable = ((size / page) + 1) * page;
  const std::size_t mapped = usable + (2 * page);
  void* start = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  owner.reset(start, [mapped](void* pages) { munmap(pages, mapped); });
  const std::span pages(static_cast<std::byte*>(start) + page, usable);
  mprotect(pages.data(), usable, PROT_READ | PROT_WRITE);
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
