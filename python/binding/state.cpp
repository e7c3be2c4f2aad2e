// A quantized matrix taken apart, for storing it: its spec as text, and its planes as bytes.

#include <nanobind/stl/string.h>

#include <algorithm>
#include <bit>
#include <sstream>

#include "array.hpp"
#include "bindings.hpp"
#include "quantized.hpp"

namespace nybble::python {
namespace {

static_assert(std::endian::native == std::endian::little, "stored planes are little-endian");

/// In the order of `RowFactor`.
constexpr std::array<std::string_view, 3> kRowFactors = {"none", "multiplies", "divides"};

std::string spec_text(const MatrixSpec& spec) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << spec.format.name() << ' ' << spec.rows << ' ' << spec.cols << ' '
       << kRowFactors.at(static_cast<std::size_t>(spec.row_factor)) << ' ' << spec.permuted_cols;
  return text.str();
}

MatrixSpec parse_spec(const std::string& text) {
  MatrixSpec spec;
  std::string format;
  std::string factor;
  std::istringstream words(text);
  words >> format >> spec.rows >> spec.cols >> factor >> spec.permuted_cols;
  const auto* found = std::ranges::find(kRowFactors, factor);
  if (words.fail() || !words.eof() || found == kRowFactors.end())
    refuse("the spec is '" + text + "'; expected one like 'int4-g128 1024 4096 none 0'");
  spec.format = Format::parse(format);
  spec.row_factor = static_cast<RowFactor>(found - kRowFactors.begin());
  spec.validate();
  return spec;
}

/// Calls `visit(name, plane)` for each plane that the format uses.
template <class AnyPlanes, class Visit>
void for_each_plane(const AnyPlanes& planes, const Visit& visit) {
  const auto if_used = [&](const char* name, auto plane) {
    if (!plane.empty()) visit(name, plane);
  };
  if_used("codes", planes.codes);
  if_used("scales", planes.scales);
  if_used("offsets", planes.offsets);
  if_used("block_scales", planes.block_scales);
  if_used("block_mins", planes.block_mins);
  if_used("code_table", planes.code_table);
  if_used("nested_table", planes.nested_table);
  if_used("nested_scales", planes.nested_scales);
  if_used("nested_offset", planes.nested_offset);
  if_used("row_factors", planes.row_factors);
  if_used("permutation", planes.permutation);
}

nb::dict copy_planes(const Quantized& quantized) {
  const QuantizedMatrix matrix = without_gil([&] { return quantized.on_host(); });
  nb::dict arrays;
  for_each_plane(matrix.planes(), [&](const char* name, auto plane) {
    const nb::object array = hooks().ndarray(plane.size_bytes(), "uint8");
    std::ranges::copy(std::as_bytes(plane),
                      Array(array, name, Array::Access::fresh).bytes().begin());
    arrays[name] = array;
  });
  return arrays;
}

/// The arrays are NumPy's.
Quantized from_planes(const MatrixSpec& spec, const nb::dict& arrays) {
  const auto fill = [&](const char* name, auto plane) {
    if (!arrays.contains(name))
      refuse(std::string("the state lacks '") + name + "', which " + spec_text(spec) + " needs");
    Array array(arrays[name], name);
    if (array.type() != ElementType::u8)
      refuse(std::string(name) + " holds " + python_name(array.type()) + "; expected uint8");
    array.expect_shape(std::array{static_cast<std::int64_t>(plane.size_bytes())});
    std::ranges::copy(array.bytes(), std::as_writable_bytes(plane).begin());
  };
  return Quantized(
      QuantizedMatrix(spec, [&](const MutablePlanes& planes) { for_each_plane(planes, fill); }));
}

}  // namespace

void bind_state(nb::module_& module) {
  nb::class_<MatrixSpec>(module, "MatrixSpec",
                         "All about a quantized matrix but its values. It is made from its str().")
      .def("__init__", [](MatrixSpec* self,
                          const std::string& text) { new (self) MatrixSpec(parse_spec(text)); })
      .def_prop_ro(
          "shape", [](const MatrixSpec& self) { return nb::make_tuple(self.rows, self.cols); },
          "(N, K)")
      .def_prop_ro(
          "format", [](const MatrixSpec& self) { return self.format.name(); }, "The format's name.")
      .def("__eq__", &MatrixSpec::operator==, nb::is_operator())
      .def("__hash__", [](const MatrixSpec& self) { return nb::hash(nb::cast(spec_text(self))); })
      .def("__str__", spec_text)
      .def("__repr__",
           [](const MatrixSpec& self) { return "MatrixSpec('" + spec_text(self) + "')"; });
  module.def("planes", copy_planes);
  module.def("from_planes", from_planes);
}

}  // namespace nybble::python
