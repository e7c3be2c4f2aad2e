#pragma once

#include <cstddef>
#include <cstdint>

#include "nybble/device.hpp"
#include "nybble/view.hpp"

namespace nybble::cli {

/// Fills `memory` with repeats of its first `prefix` bytes, in few copies.
void replicate(Device device, const Buffer& memory, std::size_t prefix);

/// A dense matrix and its memory.
class DeviceMatrix {
 public:
  DeviceMatrix() = default;
  DeviceMatrix(Device device, DType dtype, std::int64_t rows, std::int64_t cols);

  /// Standard normal values. They repeat after a prime number of them, so rows still differ.
  static DeviceMatrix gaussian(Device device, DType dtype, std::int64_t rows, std::int64_t cols,
                               std::uint64_t seed);

  [[nodiscard]] const MutableMatrixView& view() const { return view_; }

  /// Makes every element NaN, so that one that a kernel skips cannot pass for right.
  void poison() const;

  /// A copy on the host: of all rows or, if they are many, of rows spread from first to last.
  [[nodiscard]] DeviceMatrix sample() const;

  /// Both matrices must be on the host.
  [[nodiscard]] bool has_same_bits(const DeviceMatrix& other) const;

 private:
  void fill_with(const void* pattern, std::size_t size) const;

  Device device_;
  Buffer memory_;
  MutableMatrixView view_;
};

}  // namespace nybble::cli
