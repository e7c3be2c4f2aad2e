#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "nybble/device.hpp"
#include "nybble/tensor.hpp"
#include "nybble/view.hpp"

namespace nybble::python {

namespace nb = nanobind;

using Shape = std::span<const std::int64_t>;

[[noreturn]] void refuse(const std::string& message);
/// Python's spelling: "(2, 3)".
std::string text_of(Shape shape);
nb::tuple tuple_of(Shape shape);
/// The name that NumPy and torch share: "bfloat16".
const char* python_name(ElementType type);

/// The functions of `nybble._arrays`, which know the ways of each array library.
struct Hooks {
  nb::handle ndarray, numpy_dtype, torch_dtype, adopt, contiguous, capsule, may_be_capturing;
};
const Hooks& hooks();

struct ExchangeApi;

/// What a type of array offers. What it lacks is null.
struct ArrayType {
  bool is_numpy = false;
  const ExchangeApi* exchange = nullptr;
  nb::handle new_empty, is_neg;  ///< torch's methods.
};

/// A NumPy, torch or other DLPack array, seen without copying and kept alive.
class Array {
 public:
  static constexpr int kMaxRank = 16;
  /// `fresh` is `write` to an array just made for the purpose, which needs fewer checks.
  enum class Access : std::uint8_t { read, write, fresh };

  /// `name` is the argument's, for errors.
  Array(nb::handle object, const char* name, Access access = Access::read);

  [[nodiscard]] const nb::object& object() const { return object_; }
  [[nodiscard]] bool is_copy() const { return is_copy_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] ElementType type() const { return type_; }
  [[nodiscard]] Shape shape() const { return {shape_.data(), rank_}; }
  [[nodiscard]] std::int64_t size() const;

  void expect_device(Device device) const;
  void expect_shape(Shape shape) const;

  // An input that these cannot describe is replaced by a contiguous copy; an output is refused.

  struct Rows {
    void* data;
    std::int64_t count;
    std::int64_t cols;
    std::int64_t stride;
  };
  /// The last dimension as columns, and all others as rows.
  [[nodiscard]] Rows rows();
  /// The same, of floats.
  [[nodiscard]] MutableMatrixView matrix();
  [[nodiscard]] std::span<std::byte> bytes();

  /// An unwritten array of its library on its device, or None where we could not fill one.
  [[nodiscard]] nb::object new_like(Shape shape, ElementType type) const;

  /// The stream that the array's library is using, if it says, and otherwise the default stream.
  [[nodiscard]] Context context() const;
  /// True if its library's later work on the array comes after ours on `context()`.
  [[nodiscard]] bool is_ordered() const {
    return device_ == Device{} || kind_->exchange != nullptr;
  }
  /// Memory from its library's allocator, or null. Freeing it is ordered on `context()`.
  [[nodiscard]] std::shared_ptr<std::byte> scratch(std::size_t size) const;

 private:
  void read_numpy();
  void read_exchanged();
  void read_capsule();
  void describe(const nb::dlpack::dltensor& tensor);
  [[nodiscard]] std::optional<std::int64_t> row_stride() const;
  void make_contiguous();

  nb::object object_;
  const char* name_;
  Access access_;
  const ArrayType* kind_;
  nb::ndarray<nb::ro> imported_;

  void* data_ = nullptr;
  Device device_;
  ElementType type_ = ElementType::u8;
  bool needs_copy_ = false;  ///< Whatever its strides.
  bool is_copy_ = false;
  std::size_t rank_ = 0;
  std::array<std::int64_t, kMaxRank> shape_{};
  std::array<std::int64_t, kMaxRank> strides_{};  ///< In elements.
};

/// An array in nybble's own memory, which speaks DLPack.
nb::object new_dlpack_array(Device device, ElementType type, Shape shape);

}  // namespace nybble::python
