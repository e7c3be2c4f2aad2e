#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "nybble/device.hpp"
#include "nybble/scaled_view.hpp"
#include "nybble/view.hpp"

namespace nybble::cli {

/// Fills `memory` with repeats of its first `prefix` bytes, in few copies.
void replicate(Device device, const Buffer& memory, std::size_t prefix);

/// Points the view into `memory`, which has `scaled_bytes`.
MutableScaledView placed(MutableScaledView view, void* memory);
std::size_t scaled_bytes(const ScaledView& view);
/// Copies row `from_row` of one host matrix to a row of another, of any layout.
void copy_scaled_row(const ScaledView& from, std::int64_t from_row, const MutableScaledView& to,
                     std::int64_t to_row);

inline std::size_t aligned(std::size_t bytes) {
  return (bytes + Buffer::kAlignment - 1) / Buffer::kAlignment * Buffer::kAlignment;
}

/// A matrix of floats, or of codes and scales, and its memory.
class DeviceMatrix {
 public:
  DeviceMatrix() = default;
  DeviceMatrix(Device device, DType dtype, std::int64_t rows, std::int64_t cols);
  /// Of the view's shape, layout and device. Its pointers are not used.
  explicit DeviceMatrix(const MutableScaledView& shape);

  /// Standard normal values. They repeat after a prime number of them, so rows still differ.
  static DeviceMatrix gaussian(Device device, DType dtype, std::int64_t rows, std::int64_t cols,
                               std::uint64_t seed);

  [[nodiscard]] const MutableMatrixView& view() const { return view_; }
  [[nodiscard]] const std::optional<MutableScaledView>& scaled() const { return scaled_; }

  /// Makes every element NaN, so that one that a kernel skips cannot pass for right.
  void poison() const;

  /// A copy on the host: of all rows or, if they are many, of rows spread from first to last.
  [[nodiscard]] DeviceMatrix sample() const;

  /// Both matrices must be on the host.
  [[nodiscard]] bool has_same_bits(const DeviceMatrix& other) const;

 private:
  [[nodiscard]] DeviceMatrix sample_scaled(const MutableScaledView& view) const;
  void fill_with(const void* pattern, std::size_t size) const;

  Device device_;
  Buffer memory_;  ///< The floats; or the codes, and then the scales.
  MutableMatrixView view_;
  std::optional<MutableScaledView> scaled_;
};

}  // namespace nybble::cli
