#pragma once

#include <cstddef>
#include <map>
#include <span>

namespace nybble::emulator {

/// What memory holds before it is written: a NaN in every float type that has one.
inline constexpr std::byte kPoison{0xFF};

/// Memory between two pages that fault.
class FencedPages {
 public:
  explicit FencedPages(std::size_t size);
  FencedPages(const FencedPages&) = delete;
  FencedPages& operator=(const FencedPages&) = delete;
  ~FencedPages();

  /// `size` bytes, as near to the upper fence as their alignment lets them be.
  [[nodiscard]] std::span<std::byte> last(std::size_t size, std::size_t alignment = 1) const;
  void set_accessible(bool accessible) const;

 private:
  std::span<std::byte> pages_;
};

/// The device's memory. It faults on any access, also the host's, except while it is open.
class DeviceMemory {
 public:
  static constexpr std::size_t kCapacity = std::size_t{5} << 30;

  /// Null if there is no room.
  void* allocate(std::size_t size);
  /// False if `start` is not that of an allocation.
  bool free(void* start);

  [[nodiscard]] std::size_t free_bytes() const { return kCapacity - used_; }
  [[nodiscard]] bool holds(const void* start, std::size_t size = 1) const;
  void set_open(bool open);

 private:
  struct Allocation {
    explicit Allocation(std::size_t bytes) : size(bytes), pages(bytes) {}
    std::size_t size;
    FencedPages pages;
  };

  std::map<const std::byte*, Allocation> allocations_;
  std::size_t used_ = 0;
  bool open_ = false;
};

DeviceMemory& device_memory();

}  // namespace nybble::emulator
