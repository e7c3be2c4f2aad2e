#pragma once

#include <optional>

#include "array.hpp"
#include "nybble/scaled_view.hpp"

namespace nybble::python {

/// Whether the object is a `nybble.ScaledArray`.
bool is_scaled(nb::handle object);

/// A `nybble.ScaledArray`, seen without copying and kept alive.
class Scaled {
 public:
  Scaled(nb::handle object, const char* name, Array::Access access = Array::Access::read);

  /// Of its kind, on its device, and with its leading dimensions.
  [[nodiscard]] const Array& codes() const { return codes_; }
  [[nodiscard]] const MutableScaledView& view() const { return view_; }
  [[nodiscard]] bool is_copy() const { return codes_.is_copy() || scales_.is_copy(); }
  /// Throws unless the array that it stands for has this shape.
  void expect_shape(Shape shape) const;

 private:
  const char* name_;
  Array codes_;
  Array scales_;
  std::optional<Array> global_;
  MutableScaledView view_;
};

}  // namespace nybble::python
