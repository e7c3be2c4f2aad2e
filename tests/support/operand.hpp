#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "nybble/device.hpp"
#include "nybble/view.hpp"
#include "support/memory.hpp"

namespace nybble::test {

/// How a matrix lies in memory.
struct Placement {
  int gap = 0;           ///< Unused elements between rows.
  bool shifted = false;  ///< Aligned to an element and no more.
};

/// A float matrix in guarded memory on a device. It starts as poison, and the gaps stay so.
class Operand {
 public:
  Operand(Device device, DType dtype, std::int64_t rows, std::int64_t cols,
          Placement placement = {});

  /// Rounds row-major `values` to the operand's type, and copies them to the device.
  void write(std::span<const float> values);
  /// Makes it all poison again.
  void clear();

  [[nodiscard]] MutableMatrixView view() const { return over(memory_.span().data()); }
  /// The last values written, in host memory.
  [[nodiscard]] MatrixView written() { return over(written_.data()); }
  /// The same shape over a copy of the bytes.
  [[nodiscard]] MutableMatrixView over(void* data) const;

  /// What the device holds now.
  [[nodiscard]] Bytes bytes() const { return memory_.read(); }
  [[nodiscard]] std::vector<float> values() const;
  /// True if nothing but the first `rows` rows has changed since the last `write`.
  [[nodiscard]] bool is_intact_beyond(std::int64_t rows) const;

 private:
  MutableMatrixView shape_;
  Bytes written_;
  GuardedMemory memory_;
};

/// Seeded draws from the standard normal distribution.
std::vector<float> gaussian(std::int64_t count, std::uint64_t seed);
/// `value` rounded to nearest even in `dtype`.
float rounded(float value, DType dtype);

}  // namespace nybble::test
