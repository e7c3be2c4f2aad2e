#pragma once

#include <cstdint>
#include <ostream>

#include "nybble/scaled_view.hpp"
#include "support/memory.hpp"
#include "support/operand.hpp"

namespace nybble::test {

/// A kind of block-scaled matrix.
struct Scaling {
  const char* format = "nvfp4";
  ScaleLayout layout = ScaleLayout::plain;
  float global = 1;
  bool divides = false;
  bool global_on_device = false;
};
std::ostream& operator<<(std::ostream& out, const Scaling& scaling);

/// Codes and scales in guarded memory on a device. They start as poison, and what no element
/// covers stays so.
class ScaledOperand {
 public:
  ScaledOperand(Device device, const Scaling& scaling, std::int64_t rows, std::int64_t cols,
                Placement placement = {});

  /// Takes the matrix's codes and scales, but not its global scale.
  void write(const QuantizedMatrix& matrix);
  void clear();

  [[nodiscard]] const MutableScaledView& view() const { return view_; }
  /// What the device holds now, in host memory that lasts until the next call.
  [[nodiscard]] MutableScaledView fetch();
  /// The codes, and then the scales.
  [[nodiscard]] Bytes bytes() const;
  /// True if the poison is whole but for the first `rows` rows, and a swizzle's padding is zero.
  [[nodiscard]] bool holds_only(std::int64_t rows);

 private:
  MutableScaledView view_;
  Bytes codes_;
  Bytes scales_;
  GuardedMemory device_codes_;
  GuardedMemory device_scales_;
  GuardedMemory device_global_;
  float global_;
};

}  // namespace nybble::test
