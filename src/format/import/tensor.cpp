#include "format/import/tensor.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "format/element.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

struct ElementTraits {
  std::string_view name;
  int size;
};

// In the order of the enumeration.
constexpr std::array<ElementTraits, 16> kElementTraits = {{{"f32", 4},
                                                           {"f16", 2},
                                                           {"bf16", 2},
                                                           {"f64", 8},
                                                           {"u8", 1},
                                                           {"i8", 1},
                                                           {"u16", 2},
                                                           {"i16", 2},
                                                           {"u32", 4},
                                                           {"i32", 4},
                                                           {"u64", 8},
                                                           {"i64", 8},
                                                           {"e4m3", 1},
                                                           {"e5m2", 1},
                                                           {"e8m0", 1},
                                                           {"bool", 1}}};

const ElementTraits& traits_of(ElementType type) {
  const auto index = static_cast<std::size_t>(type);
  require(index < kElementTraits.size(), "there is no element type ", index);
  return kElementTraits[index];
}

Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

int size_of(ElementType type) { return traits_of(type).size; }
std::string_view name_of(ElementType type) { return traits_of(type).name; }

std::string to_string(const Shape& shape) {
  std::string text;
  for (const std::int64_t extent : shape)
    text.append(text.empty() ? "" : ",").append(std::to_string(extent));
  return concat("[", text, "]");
}

std::int64_t element_count(std::string_view tensor_name, const Shape& shape) {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0 || extent > kMaxElements / count) {
      fail(ErrorKind::invalid_argument, "tensor '", tensor_name, "' has shape ", to_string(shape),
           "; expected from 0 to 2^48 elements");
    }
    count *= std::max<std::int64_t>(extent, 1);
  }
  return std::ranges::count(shape, 0) == 0 ? count : 0;
}

Tensor::Tensor(std::string name, TensorView view, Device device, const Context& context)
    : name_(std::move(name)),
      view_(std::move(view)),
      size_(element_count(name_, view_.shape)),
      device_(device),
      context_(context) {
  require(view_.data != nullptr || size_ == 0, "the data of tensor '", name_, "' is null");
}

Tensor Tensor::on_host() const {
  if (device_ == Device{}) return *this;
  const Buffer memory(Device{}, bytes().size());
  copy(device_, memory.data(), view_.data, memory.size(), context_);
  Tensor fetched(name_, {memory.data(), type(), shape()});
  fetched.owned_ = memory;
  return fetched;
}

Tensor Tensor::part(const void* data, Shape shape) const {
  Tensor tensor(name_, {data, type(), std::move(shape)}, device_, context_);
  tensor.owned_ = owned_;
  return tensor;
}

std::span<const std::uint8_t> Tensor::bytes() const {
  return {static_cast<const std::uint8_t*>(view_.data),
          static_cast<std::size_t>(size_ * size_of(type()))};
}

DType Tensor::dtype() const {
  expect_type({ElementType::f32, ElementType::f16, ElementType::bf16});
  return static_cast<DType>(type());
}

const Shape& Tensor::matrix_shape() const {
  if (rank() != 2 || size_ == 0 || std::ranges::max(shape()) > kMaxDimension) {
    fail(ErrorKind::invalid_argument, "tensor '", name_, "' has shape ", to_string(shape()),
         "; expected two dimensions, from 1 to ", kMaxDimension);
  }
  return shape();
}

double Tensor::at(std::int64_t index) const {
  assert(index >= 0 && index < size_ && device_ == Device{});
  const void* data = view_.data;
  switch (type()) {
    case ElementType::f64: return load<double>(data, index);
    case ElementType::boolean:
    case ElementType::u8: return load<std::uint8_t>(data, index);
    case ElementType::i8: return load<std::int8_t>(data, index);
    case ElementType::u16: return load<std::uint16_t>(data, index);
    case ElementType::i16: return load<std::int16_t>(data, index);
    case ElementType::u32: return load<std::uint32_t>(data, index);
    case ElementType::i32: return load<std::int32_t>(data, index);
    case ElementType::u64: return static_cast<double>(load<std::uint64_t>(data, index));
    case ElementType::i64: return static_cast<double>(load<std::int64_t>(data, index));
    default: return load_float(data, dtype(), index);
  }
}

bool Tensor::holds_only(double value) const {
  for (std::int64_t index = 0; index < size_; ++index) {
    if (at(index) != value) return false;
  }
  return true;
}

Tensor Tensor::operator[](std::int64_t index) const {
  assert(rank() >= 1 && index >= 0 && index < shape().front());
  const auto entry = bytes().subspan(index * (bytes().size() / shape().front()));
  return part(entry.data(), {shape().begin() + 1, shape().end()});
}

Tensor Tensor::reshaped(Shape shape) const {
  assert(element_count(name_, shape) == size_);
  return part(view_.data, std::move(shape));
}

bool Tensor::has_shape(const Shape& shape) const {
  return squeezed(view_.shape) == squeezed(shape);
}

void Tensor::expect_shape(const Shape& shape) const {
  if (has_shape(shape)) return;
  fail(ErrorKind::invalid_argument, "tensor '", name_, "' has shape ", to_string(view_.shape),
       "; expected ", to_string(shape));
}

void Tensor::expect_type(std::initializer_list<ElementType> types) const {
  if (std::ranges::count(types, type()) != 0) return;
  std::string expected;
  for (const ElementType each : types)
    expected += concat(expected.empty() ? "" : " or ", name_of(each));
  fail(ErrorKind::invalid_argument, "tensor '", name_, "' holds ", name_of(type()), "; expected ",
       expected);
}

}  // namespace nybble
