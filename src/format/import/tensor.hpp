#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "nybble/device.hpp"
#include "nybble/tensor.hpp"
#include "nybble/view.hpp"

namespace nybble {

using Shape = std::vector<std::int64_t>;

/// Keeps all arithmetic on sizes, counted in bits too, far from overflow.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;

/// Throws if a dimension is negative or the product exceeds `kMaxElements`.
std::int64_t element_count(std::string_view tensor_name, const Shape& shape);
std::string to_string(const Shape& shape);

constexpr bool is_float(ElementType type) { return type <= ElementType::bf16; }
constexpr bool is_integer(ElementType type) {
  return type >= ElementType::u8 && type <= ElementType::i64;
}

/// A view whose size has been checked, with the name that errors give it.
class Tensor {
 public:
  /// If it is on a GPU, its values are ready in the order of the context's stream.
  Tensor(std::string name, TensorView view, Device device = {}, const Context& context = {});

  /// Itself, or a copy that it owns. Nothing else reads the values of a tensor on a GPU.
  [[nodiscard]] Tensor on_host() const;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] ElementType type() const { return view_.type; }
  [[nodiscard]] const Shape& shape() const { return view_.shape; }
  [[nodiscard]] int rank() const { return static_cast<int>(view_.shape.size()); }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::span<const std::uint8_t> bytes() const;
  /// Throws unless the elements are f32, f16 or bf16.
  [[nodiscard]] DType dtype() const;

  /// The dimensions of a matrix. These throw unless it is one, within `kMaxDimension`.
  [[nodiscard]] std::int64_t rows() const { return matrix_shape()[0]; }
  [[nodiscard]] std::int64_t cols() const { return matrix_shape()[1]; }
  /// One element of any integer or float type.
  [[nodiscard]] double at(std::int64_t index) const;
  [[nodiscard]] bool holds_only(double value) const;
  /// Entry `index` along the first dimension.
  [[nodiscard]] Tensor operator[](std::int64_t index) const;
  [[nodiscard]] Tensor reshaped(Shape shape) const;

  /// Dimensions of 1 do not count, as they leave the order of the elements alone.
  [[nodiscard]] bool has_shape(const Shape& shape) const;
  void expect_shape(const Shape& shape) const;
  void expect_type(std::initializer_list<ElementType> types) const;

 private:
  [[nodiscard]] const Shape& matrix_shape() const;
  [[nodiscard]] Tensor part(const void* data, Shape shape) const;

  std::string name_;
  TensorView view_;
  std::int64_t size_;
  Device device_;
  Context context_;
  Buffer owned_;
};

}  // namespace nybble
