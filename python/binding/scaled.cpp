// Block-scaled arrays.

#include "scaled.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <vector>

#include "arguments.hpp"
#include "quantized.hpp"

namespace nybble::python {
namespace {

nb::handle scaled_type;  // Set once, as the package is imported.

/// Parsing takes longer than a small product. The GIL guards the table.
const Format& format_named(nb::handle name) {
  static std::map<std::string, Format, std::less<>> known;
  std::string_view text;
  if (!nb::try_cast(name, text))
    refuse(std::string("format is ") + nb::repr(name).c_str() + "; expected a string");
  const auto found = known.find(text);
  return found != known.end() ? found->second : known[std::string(text)] = Format::parse(text);
}

ElementType code_type(const Format& format) {
  if (format.code == Code::e4m3) return ElementType::e4m3;
  return format.code == Code::e5m2 ? ElementType::e5m2 : ElementType::u8;
}

ElementType scale_type(const Format& format) {
  if (format.scale == Scale::e4m3) return ElementType::e4m3;
  return format.scale == Scale::e8m0 ? ElementType::e8m0 : ElementType::f32;
}

/// Bytes stand for any type of that size, since some libraries lack the small floats.
void expect_type(const Array& array, ElementType type, const std::string& what) {
  if (array.type() == type || (array.type() == ElementType::u8 && size_of(type) == 1)) return;
  refuse(what + " hold " + python_name(array.type()) + "; expected " + python_name(type));
}

std::int64_t rows_in(Shape shape) {
  std::int64_t rows = 1;
  for (const std::int64_t extent : shape.first(shape.size() - 1)) rows *= extent;
  return rows;
}

ScaleLayout layout_of(bool swizzled) {
  return swizzled ? ScaleLayout::swizzled : ScaleLayout::plain;
}

/// The codes and the scales of an unwritten array.
nb::tuple new_scaled(nb::handle like, nb::handle name, std::vector<std::int64_t> shape,
                     bool swizzled) {
  if (shape.empty() || std::ranges::min(shape) < 0 || shape.back() == 0)
    refuse("the shape is " + text_of(shape) + "; expected at least one column");
  const Array model(like, "like");
  ScaledView view = {.format = format_named(name), .rows = rows_in(shape), .cols = shape.back()};
  view.layout = layout_of(swizzled);
  shape.back() = view.row_bytes();
  const Result codes(model, shape, code_type(view.format));
  shape.back() = view.groups();
  if (swizzled) shape = {view.scale_count()};
  if (view.format.scale_rows != 1) shape = {view.scale_count() / view.groups(), view.groups()};
  return nb::make_tuple(codes.take(), Result(model, shape, scale_type(view.format)).take());
}

void quantize_array_into(nb::handle x, nb::handle to, std::string_view rule_name,
                         bool find_global) {
  const Scaled result(to, "out", Array::Access::write);
  const MutableScaledView& view = result.view();
  Array floats = array_on(view.device, x, "x");
  const MatrixView from = floats.matrix();
  result.expect_shape(floats.shape());
  const ScaleRule rule = parse_scale_rule(rule_name);
  launch_step(floats, [&](const Context& context) {
    if (find_global) {  // The package made that array for the purpose.
      find_global_scale(view.device, from, view.format,
                        const_cast<float*>(view.global.device_value), context);
    }
    quantize_into(from, view, rule, context);
  });
}

Quantized import_scaled(nb::handle array) {
  const Scaled scaled(array, "the array");
  return without_gil([&] { return Quantized(from_view(scaled.view())); });
}

/// The arguments of a `ScaledArray` of NumPy arrays with the matrix's values, or None.
nb::object scaled_parts(const Quantized& quantized) {
  const QuantizedMatrix matrix = without_gil([&] { return quantized.on_host(); });
  const std::optional<ScaledView> view = view_of(matrix);
  if (!view) return nb::none();
  const nb::object owner = nb::cast(Quantized(matrix));
  const auto bytes = [&](const void* data, std::int64_t cols, std::int64_t stride) {
    const auto shape = {static_cast<std::size_t>(view->rows), static_cast<std::size_t>(cols)};
    return nb::ndarray<nb::numpy, const std::uint8_t>(data, shape, owner, {stride, 1}).cast();
  };
  const std::int64_t scale_bytes = view->groups() * view->format.scale_bytes();
  nb::object scales = bytes(view->scales, scale_bytes, scale_bytes);
  if (view->format.scale == Scale::f32) scales = scales.attr("view")("float32");
  return nb::make_tuple(view->format.name(), bytes(view->codes, view->row_bytes(), view->stride),
                        scales, view->global.value, view->global.divides);
}

/// A contiguous copy: NumPy's on the CPU, and elsewhere in nybble's own memory.
nb::object copy_to(nb::handle object, std::string_view device_name) {
  Array from(object, "the array");
  const Device device = Device::parse(device_name);
  const nb::object copied =
      device == Device{}
          ? hooks().ndarray(tuple_of(from.shape()), hooks().numpy_dtype(python_name(from.type())))
          : new_dlpack_array(device, from.type(), from.shape());
  const std::span<std::byte> source = from.bytes();
  void* target = Array(copied, "the copy", Array::Access::fresh).bytes().data();
  const Device copier = device == Device{} ? from.device() : device;
  const Context context = from.context();
  // An Xe device shares neither memory nor streams with another GPU.
  const bool through_host = from.device() != Device{} && from.device() != copier &&
                            (from.device().kind == DeviceKind::xe || device.kind == DeviceKind::xe);
  without_gil([&] {
    if (through_host) {
      const Buffer staging(Device{}, source.size());
      copy(from.device(), staging.data(), source.data(), source.size(), context);
      copy(device, target, staging.data(), source.size());
      return;
    }
    copy(copier, target, source.data(), source.size(), context);
    synchronize(copier, context);
  });
  return copied;
}

}  // namespace

bool is_scaled(nb::handle object) { return object.type().is(scaled_type); }

Scaled::Scaled(nb::handle object, const char* name, Array::Access access)
    : name_(name),
      codes_(object.attr("codes"), name, access),
      scales_(object.attr("scales"), "scales", access),
      view_{.format = format_named(object.attr("format"))} {
  const std::string owner = std::string(" of ") + name;
  expect_type(codes_, code_type(view_.format), "the codes" + owner);
  expect_type(scales_, scale_type(view_.format), "the scales" + owner);
  const Array::Rows rows = codes_.rows();
  view_.codes = rows.data;
  view_.rows = rows.count;
  view_.stride = rows.stride;
  const nb::object cols = object.attr("cols");
  view_.cols = rows.cols * 8 / view_.format.bits;
  if ((!cols.is_none() && !nb::try_cast(cols, view_.cols)) || view_.cols < 1 ||
      view_.cols > kMaxDimension || view_.row_bytes() != rows.cols) {
    refuse("the codes" + owner + " have shape " + text_of(codes_.shape()) +
           ", which does not hold " + nb::repr(cols).c_str() + " columns of " +
           view_.format.name());
  }
  view_.layout = layout_of(truth(object.attr("swizzled")));
  view_.device = codes_.device();

  scales_.expect_device(view_.device);
  const bool by_rows = view_.layout == ScaleLayout::plain && scales_.shape().size() > 1;
  if (scales_.size() != view_.scale_count() ||
      (by_rows && scales_.shape().back() != view_.groups())) {
    refuse("the scales" + owner + " have shape " + text_of(scales_.shape()) + "; expected " +
           std::to_string(view_.scale_count()) +
           (view_.layout == ScaleLayout::plain
                ? " in rows of " + std::to_string(view_.groups()) + ", or swizzled=True"
                : " in swizzled tiles"));
  }
  view_.scales = scales_.bytes().data();

  const nb::object global = object.attr("global_scale");
  view_.global.divides = truth(object.attr("divides"));
  if (is_array(global)) {
    view_.global.device_value = static_cast<const float*>(
        scalar(global_.emplace(array_on(view_.device, global, "global_scale")), ElementType::f32,
               "global_scale, if an array, must be one float32"));
  } else if (!global.is_none()) {
    view_.global.value = number("global_scale", global);
  }
}

void Scaled::expect_shape(Shape shape) const {
  std::vector own(codes_.shape().begin(), codes_.shape().end());
  own.back() = view_.cols;
  if (!std::ranges::equal(own, shape))
    refuse(std::string(name_) + " has shape " + text_of(own) + "; expected " + text_of(shape));
}

void bind_scaled(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("set_scaled_type", [](nb::handle type) { scaled_type = type.inc_ref(); });
  module.def("shape_of", [](nb::handle x) { return tuple_of(Array(x, "x").shape()); }, any);
  module.def("dtype_of", [](nb::handle x) { return python_name(Array(x, "x").type()); }, any);
  module.def("new_scaled", new_scaled, any, any, nb::arg(), nb::arg());
  module.def("quantize_into", quantize_array_into, any, nb::arg(), nb::arg(), nb::arg());
  module.def("from_scaled", import_scaled);
  module.def("scaled_parts", scaled_parts);
  module.def("copy_to", copy_to, any, nb::arg());
  module.def("device_of", [](nb::handle x) { return Array(x, "x").device().name(); }, any);
  module.def("new_float32",
             [](nb::handle like) { return Result(Array(like, "x"), {}, ElementType::f32).take(); });
  module.def(
      "describe_format",
      [](nb::handle name) {
        const Format& format = format_named(name);
        return nb::make_tuple(format.bits, format.scale == Scale::e4m3);
      },
      any);
}

}  // namespace nybble::python
