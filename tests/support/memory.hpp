#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "nybble/device.hpp"

namespace nybble::test {

using Bytes = std::vector<std::byte>;

/// Fresh memory is full of this, which is NaN in every float type.
inline constexpr std::byte kPoison{0xFF};

/// Memory on a device that shows stray accesses. Poison lies on either side of it, and on the
/// host it also touches a protected page.
class GuardedMemory {
 public:
  /// With no `shift`, host memory ends at a protected page and a GPU's is well aligned. Otherwise
  /// it starts `shift` bytes past an aligned address, which on the host follows a protected page.
  GuardedMemory(Device device, std::size_t size, std::size_t shift = 0);

  [[nodiscard]] std::span<std::byte> span() const { return whole_.subspan(start_, size_); }
  void write(std::span<const std::byte> bytes) const;
  [[nodiscard]] Bytes read() const;
  [[nodiscard]] bool surroundings_are_intact() const;

 private:
  Device device_;
  std::shared_ptr<void> owner_;
  std::span<std::byte> whole_;
  std::size_t start_;
  std::size_t size_;
};

bool is_poison(std::span<const std::byte> bytes);

}  // namespace nybble::test
