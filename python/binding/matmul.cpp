// From Python's arguments to a `Problem`. Every step here is paid for on each call.

#include "nybble/matmul.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "array.hpp"
#include "bindings.hpp"

namespace nybble::python {
namespace {

// In the order of their enumerations.
constexpr std::array<std::string_view, 2> kPrecisions = {"exact", "fast"};
constexpr std::array<std::string_view, 5> kActivations = {"none", "relu", "gelu", "gelu_tanh",
                                                          "silu"};

template <class Enum>
Enum choice(const char* name, nb::handle given, std::span<const std::string_view> words) {
  std::string_view word;
  const auto found = nb::try_cast(given, word) ? std::ranges::find(words, word) : words.end();
  if (found != words.end()) return static_cast<Enum>(found - words.begin());
  std::string message = std::string(name) + " is " + nb::repr(given).c_str() + "; expected one of";
  for (const std::string_view known : words) message.append(" '").append(known).append("'");
  refuse(message);
}

float number(const char* name, nb::handle given) {
  float value = 0;
  if (!nb::try_cast(given, value))
    refuse(std::string(name) + " is " + nb::repr(given).c_str() + "; expected a number");
  return value;
}

bool truth(nb::handle given) { return static_cast<bool>(nb::bool_(given)); }

const PackedMatrix& packed_argument(nb::handle p) {
  if (!nb::isinstance<PackedMatrix>(p)) {
    refuse(std::string("p is of type ") + nb::inst_name(p).c_str() +
           "; expected a PackedMatrix, from nybble.pack");
  }
  return nb::cast<const PackedMatrix&>(p);
}

/// A problem under construction, and the arrays that it points into.
class Call {
 public:
  Call(nb::handle x, nb::handle p, nb::handle precision, nb::handle batch_invariant)
      : b_(packed_argument(p)),
        x_(x, "x"),
        options_{choice<Precision>("precision", precision, kPrecisions), truth(batch_invariant)} {
    x_.expect_device(b_.device());
    problem_.a = x_.matrix();
    problem_.b = &b_;
    std::ranges::copy(x_.shape(), shape_.begin());
    x_.expect_shape(shape_ending_in(b_.cols()));
    options_.context = x_.context();
  }

  [[nodiscard]] Epilogue& epilogue() { return problem_.epilogue; }

  void set_bias(nb::handle bias) {
    Array& array = operand(bias_, bias, "bias");
    array.expect_shape(std::array{b_.rows()});
    const MatrixView row = array.matrix();
    epilogue().bias = {row.data, row.dtype, row.cols};
  }

  void set_c(nb::handle c) {
    Array& array = operand(c_, c, "c");
    const bool one_row = std::ranges::equal(array.shape(), std::array{b_.rows()});
    if (!one_row) array.expect_shape(shape_ending_in(b_.rows()));
    MatrixView& view = epilogue().c = array.matrix();
    if (one_row) view = {view.data, view.dtype, problem_.a.rows, view.cols, 0};
  }

  void set_alpha(nb::handle alpha) {
    if (!PyFloat_Check(alpha.ptr()) && nb::hasattr(alpha, "__dlpack_device__")) {
      epilogue().device_alpha = scalar<float>(operand(alpha_, alpha, "alpha"), ElementType::f32,
                                              "alpha, if an array, must be one float32");
    } else {
      epilogue().alpha = number("alpha", alpha);
    }
  }

  void set_rows(nb::handle rows) {
    problem_.device_rows = scalar<std::int32_t>(operand(rows_, rows, "rows"), ElementType::i32,
                                                "rows must be an array of one int32");
  }

  [[nodiscard]] std::string kernel() {
    problem_.d = {nullptr, problem_.a.dtype, problem_.a.rows, b_.rows()};
    return kernel_name(problem_, options_);
  }

  /// `x` is the caller's array, whose kind the result takes. `dtype` is a name or None.
  nb::object run(nb::handle x, nb::handle out, nb::handle dtype) {
    const Shape shape = shape_ending_in(epilogue().gated ? b_.rows() / 2 : b_.rows());
    const ElementType type = type_named(dtype);
    nb::object y = out.is_none() ? x_.new_like(shape, type) : nb::borrow(out);
    const bool foreign = y.is_none();
    if (foreign) y = new_dlpack_array(b_.device(), type, shape);
    Array d(y, "out", out.is_none() ? Array::Access::fresh : Array::Access::write);
    d.expect_device(b_.device());
    d.expect_shape(shape);
    if (!dtype.is_none() && d.type() != type) {
      refuse(std::string("out holds ") + python_name(d.type()) + ", but out_dtype is " +
             nb::str(dtype).c_str());
    }
    problem_.d = d.matrix();

    const std::shared_ptr<std::byte> workspace = borrow_workspace();
    without_gil([&] {
      matmul(problem_, options_);
      if (!x_.is_ordered() || !d.is_ordered()) synchronize(b_.device(), options_.context);
    });
    return foreign ? hooks().adopt(x, y) : y;
  }

 private:
  /// x's shape, with another last dimension. Valid until the next call.
  Shape shape_ending_in(std::int64_t last) {
    shape_.at(x_.shape().size() - 1) = last;
    return {shape_.data(), x_.shape().size()};
  }

  Array& operand(std::optional<Array>& slot, nb::handle object, const char* name) {
    slot.emplace(object, name).expect_device(b_.device());
    return *slot;
  }

  template <class T>
  static const T* scalar(Array& array, ElementType type, const char* rule) {
    if (array.type() != type || array.size() != 1) {
      refuse(std::string(rule) + "; it is " + python_name(array.type()) + " of shape " +
             text_of(array.shape()));
    }
    return reinterpret_cast<const T*>(array.bytes().data());
  }

  [[nodiscard]] ElementType type_named(nb::handle dtype) const {
    for (const ElementType type : {ElementType::f32, ElementType::f16, ElementType::bf16}) {
      if (!dtype.is_none() && nb::cast<std::string_view>(dtype) == python_name(type)) return type;
    }
    return x_.type();
  }

  /// On a GPU the caller's allocator knows the stream, and any graph that is being captured.
  std::shared_ptr<std::byte> borrow_workspace() {
    if (b_.device() == Device{}) return nullptr;
    // Few rows need little or none, and asking costs 2 us, so outside a graph the back end finds
    // it.
    constexpr std::int64_t kFewRows = 64;
    if (problem_.a.rows <= kFewRows &&
        (options_.context.stream == nullptr || !nb::cast<bool>(hooks().may_be_capturing()))) {
      return nullptr;
    }
    const std::size_t size = workspace_size(problem_, options_);
    std::shared_ptr<std::byte> memory = x_.scratch(size);
    if (memory) options_.workspace = {memory.get(), size};
    return memory;
  }

  const PackedMatrix& b_;
  Array x_;
  std::optional<Array> bias_, c_, alpha_, rows_;
  std::array<std::int64_t, Array::kMaxRank> shape_{};
  Problem problem_;
  Options options_;
};

nb::object multiply(nb::handle x, nb::handle p, nb::handle bias, nb::handle precision,
                    nb::handle out, nb::handle out_dtype, nb::handle alpha, nb::handle beta,
                    nb::handle c, nb::handle activation, nb::handle gated, nb::handle rows,
                    nb::handle batch_invariant) {
  Call call(x, p, precision, batch_invariant);
  Epilogue& epilogue = call.epilogue();
  epilogue.beta = c.is_none() ? 0 : 1;
  if (!beta.is_none()) epilogue.beta = number("beta", beta);
  if (epilogue.beta != 0 && c.is_none()) refuse("beta is not 0, but there is no c for it to scale");
  if (!activation.is_none())
    epilogue.activation = choice<Activation>("activation", activation, kActivations);
  epilogue.gated = truth(gated);
  call.set_alpha(alpha);
  if (!bias.is_none()) call.set_bias(bias);
  if (!c.is_none()) call.set_c(c);
  if (!rows.is_none()) call.set_rows(rows);
  if (!rows.is_none() && out.is_none())
    refuse("rows is given, but there is no out to hold the other rows");
  return call.run(x, out, out_dtype);
}

}  // namespace

void bind_matmul(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("matmul", multiply, any, any, any, any, any, any, any, any, any, any, any, any, any);
  module.def(
      "kernel_name",
      [](nb::handle x, nb::handle p, nb::handle precision, nb::handle batch_invariant) {
        return Call(x, p, precision, batch_invariant).kernel();
      },
      any, any, any, any);
}

}  // namespace nybble::python
