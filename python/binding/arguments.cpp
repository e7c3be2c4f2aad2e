#include "arguments.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>

namespace nybble::python {
namespace {

// In the order of their enumerations.
constexpr std::array<std::string_view, 2> kPrecisions = {"exact", "fast"};
constexpr std::array<std::string_view, 6> kActivations = {"none",      "relu", "gelu",
                                                          "gelu_tanh", "silu", "clamped_swiglu"};

template <class Enum>
Enum choice(const char* name, nb::handle given, std::span<const std::string_view> words) {
  std::string_view word;
  const auto found = nb::try_cast(given, word) ? std::ranges::find(words, word) : words.end();
  if (found != words.end()) return static_cast<Enum>(found - words.begin());
  std::string message = std::string(name) + " is " + nb::repr(given).c_str() + "; expected one of";
  for (const std::string_view known : words) message.append(" '").append(known).append("'");
  refuse(message);
}

}  // namespace

float number(const char* name, nb::handle given) {
  float value = 0;
  if (!nb::try_cast(given, value))
    refuse(std::string(name) + " is " + nb::repr(given).c_str() + "; expected a number");
  return value;
}

Activation activation_named(nb::handle given) {
  return given.is_none() ? Activation::none : choice<Activation>("activation", given, kActivations);
}

Options options_of(nb::handle precision, nb::handle batch_invariant) {
  return {choice<Precision>("precision", precision, kPrecisions), truth(batch_invariant)};
}

const void* scalar(Array& array, ElementType type, const char* rule) {
  if (array.type() != type || array.size() != 1) {
    refuse(std::string(rule) + "; it is " + python_name(array.type()) + " of shape " +
           text_of(array.shape()));
  }
  return array.bytes().data();
}

Array array_on(Device device, nb::handle object, const char* name) {
  Array array(object, name);
  array.expect_device(device);
  return array;
}

Result::Result(const Array& like, Shape shape, ElementType type, nb::handle out)
    : array_(make(like, shape, type, out), "out",
             out.is_none() ? Array::Access::fresh : Array::Access::write) {
  array_.expect_device(like.device());
  array_.expect_shape(shape);
}

nb::object Result::make(const Array& like, Shape shape, ElementType type, nb::handle out) {
  nb::object array = out.is_none() ? like.new_like(shape, type) : nb::borrow(out);
  if (!array.is_none()) return array;
  foreign_ = like.object();
  return new_dlpack_array(like.device(), type, shape);
}

nb::object Result::take() const {
  return foreign_.is_valid() ? hooks().adopt(foreign_, array_.object()) : array_.object();
}

ElementType float_type(nb::handle dtype, ElementType otherwise) {
  for (const ElementType type : {ElementType::f32, ElementType::f16, ElementType::bf16}) {
    if (!dtype.is_none() && nb::cast<std::string_view>(dtype) == python_name(type)) return type;
  }
  return otherwise;
}

bool borrows_workspace(const Array& x, std::int64_t rows, const Context& context) {
  // Few rows need little or none, and asking costs 2 us, so outside a graph the back end finds it.
  constexpr std::int64_t kFewRows = 64;
  if (x.device() == Device{}) return false;
  return rows > kFewRows ||
         (context.stream != nullptr && nb::cast<bool>(hooks().may_be_capturing()));
}

}  // namespace nybble::python
