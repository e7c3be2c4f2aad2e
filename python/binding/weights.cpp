// Quantized and packed matrices, and checkpoints.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "array.hpp"
#include "bindings.hpp"
#include "nybble/nybble.hpp"
#include "quantized.hpp"

namespace nybble::python {
namespace {

using Expert = std::optional<std::int64_t>;

/// A new NumPy array of float32, once `fill` has written it without the GIL.
template <class Fill>
nb::object new_floats(Shape shape, const Fill& fill) {
  nb::object array = hooks().ndarray(tuple_of(shape), "float32");
  const MutableMatrixView view = Array(array, "the result", Array::Access::fresh).matrix();
  without_gil([&] { fill(view); });
  return array;
}

Quantized quantize_array(nb::handle w, std::string_view format, std::string_view scale_rule,
                         std::optional<float> global_scale) {
  Array array(w, "w");
  if (array.shape().size() != 2)
    refuse("w has shape " + text_of(array.shape()) + "; expected (N, K)");
  MatrixView view = array.matrix();
  Buffer staging;
  if (array.device() != Device{})
    view = {on_host(array, staging), view.dtype, view.rows, view.cols};
  return Quantized(without_gil([&] {
    return quantize(view, Format::parse(format), {parse_scale_rule(scale_rule), global_scale});
  }));
}

PackedMatrix pack_into_array(const Quantized& matrix, nb::handle out,
                             std::optional<std::string_view> device) {
  Array array(out, "out", Array::Access::write);
  if (device) array.expect_device(Device::parse(*device));
  const std::span<std::byte> memory = array.bytes();
  const Context context = array.context();
  return without_gil([&] { return matrix.packed_into(array.device(), memory, context); });
}

PackedMatrix view_packed(const MatrixSpec& spec, nb::handle memory) {
  // As for an output, since a contiguous copy would not outlive this call.
  Array array(memory, "memory", Array::Access::fresh);
  return {spec, array.device(), array.bytes()};
}

/// What `[rows]` or `[rows, cols]` selects of an [n,k] weight.
Shard shard_of(nb::handle key, std::int64_t n, std::int64_t k) {
  const nb::tuple slices =
      nb::isinstance<nb::tuple>(key) ? nb::borrow<nb::tuple>(key) : nb::make_tuple(key);
  Shard shard{0, n, 0, k};
  for (std::size_t axis = 0; axis < slices.size(); ++axis) {
    const bool is_slice = axis < 2 && nb::isinstance<nb::slice>(slices[axis]);
    const auto [begin, end, step, count] =
        (is_slice ? nb::borrow<nb::slice>(slices[axis]) : nb::slice(0)).compute(axis == 0 ? n : k);
    if (step != 1 || count == 0) {
      refuse(std::string("the index is ") + nb::repr(key).c_str() +
             "; expected one or two slices, not empty and with no step");
    }
    (axis == 0 ? shard.row_begin : shard.col_begin) = begin;
    (axis == 0 ? shard.row_end : shard.col_end) = end;
  }
  return shard;
}

Quantized slice_matrix(const Quantized& matrix, nb::handle key) {
  const Shard shard = shard_of(key, matrix.rows(), matrix.cols());
  return Quantized(without_gil([&] { return slice(matrix.on_host(), shard); }));
}

/// What the two kinds of matrix have in common. Both are immutable.
template <class Matrix>
nb::class_<Matrix> bind_matrix(nb::module_& module, const char* name, const char* summary) {
  nb::class_<Matrix> type(module, name, summary);
  type.def_prop_ro(
          "shape", [](const Matrix& self) { return nb::make_tuple(self.rows(), self.cols()); },
          "(N, K)")
      .def_prop_ro(
          "format", [](const Matrix& self) { return self.spec().format.name(); },
          "The format's name.")
      .def_prop_ro(
          "spec", [](const Matrix& self) { return self.spec(); }, "All but its values.")
      .def_prop_ro(
          "device", [](const Matrix& self) { return self.device().name(); },
          "Where its values are, such as 'cpu' or 'cuda:0'.")
      .def_prop_ro("nbytes", &Matrix::size, "The bytes that its values take.")
      .def("__copy__", [](nb::handle self) { return nb::borrow(self); })
      .def("__deepcopy__", [](nb::handle self, nb::handle /*memo*/) { return nb::borrow(self); });
  return type;
}

void bind_matrices(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  bind_matrix<Quantized>(module, "QuantizedMatrix",
                         "An [N,K] weight in any format. q[a:b] and q[:, a:b] are shards.")
      .def(
          "dequantize",
          [](const Quantized& self) {
            return new_floats(std::array{self.rows(), self.cols()}, [&](MutableMatrixView to) {
              self.on_host().dequantize(
                  {static_cast<float*>(to.data), static_cast<std::size_t>(to.rows * to.cols)});
            });
          },
          "The weights as a NumPy array of float32.")
      .def("__getitem__", slice_matrix)
      .def(
          "__eq__",
          [](const Quantized& self, const Quantized& other) {
            return self.on_host() == other.on_host();
          },
          nb::is_operator(), unlocked)
      .def("__repr__",
           [](const Quantized& self) {
             return nb::str("<QuantizedMatrix {0.format} {0.shape}>").format(nb::find(self));
           })
      .attr("__hash__") = nb::none();

  bind_matrix<PackedMatrix>(module, "PackedMatrix", "A weight as a device's kernels load it.")
      .def(
          "unpack", [](const PackedMatrix& self) { return Quantized(unpack(self)); }, unlocked,
          "The exact inverse of nybble.pack.")
      .def("__repr__", [](const PackedMatrix& self) {
        return nb::str("<PackedMatrix {0.format} {0.shape} on {0.device}>").format(nb::find(self));
      });

  module.def("quantize", quantize_array, nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("from_tensors", Quantized::of_arrays);
  module.def(
      "random_matrix",
      [](std::string_view format, std::int64_t rows, std::int64_t cols, std::uint64_t seed) {
        return Quantized(random_matrix({Format::parse(format), rows, cols}, seed));
      },
      unlocked);
  module.def(
      "concatenate",
      [](const std::vector<const Quantized*>& parts) {
        return Quantized(concatenate(on_host(parts)));
      },
      unlocked);
  module.def(
      "interleave",
      [](const Quantized& gate, const Quantized& up) {
        return Quantized(interleave(gate.on_host(), up.on_host()));
      },
      unlocked);
  module.def("packed_size", [](const MatrixSpec& spec, std::string_view device) {
    return packed_size(spec, Device::parse(device));
  });
  module.def(
      "pack",
      [](const Quantized& matrix, std::string_view device) {
        return matrix.packed_for(Device::parse(device));
      },
      unlocked);
  module.def("pack_into", pack_into_array, nb::arg(), nb::arg(), nb::arg().none(),
             nb::keep_alive<0, 2>());
  module.def("view_packed", view_packed, nb::arg(), nb::arg().none(), nb::keep_alive<0, 2>());
}

// A file's names need not be UTF-8, so they cross as bytes.
nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }
std::string_view to_text(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::object to_floats(MatrixView from, Shape shape) {
  return new_floats(shape, [&](MutableMatrixView to) { convert(from, to); });
}

void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const std::filesystem::path&>(), nb::call_guard<nb::gil_scoped_release>())
      .def("layers",
           [](const Checkpoint& self) {
             nb::list layers;
             for (const LayerInfo& layer : self.layers()) {
               layers.append(nb::make_tuple(to_bytes(layer.name), static_cast<int>(layer.kind),
                                            to_bytes(layer.source), to_bytes(layer.reason),
                                            layer.rows, layer.cols, layer.experts,
                                            layer.projection));
             }
             return layers;
           })
      .def(
          "load",
          [](const Checkpoint& self, const nb::bytes& name, Expert expert) {
            return without_gil(
                [&, layer = to_text(name)] { return Quantized(self.load(layer, expert)); });
          },
          nb::arg(), nb::arg().none())
      .def(
          "load_shard",
          [](const Checkpoint& self, const nb::bytes& name, Expert expert, nb::handle key,
             std::int64_t rows, std::int64_t cols) {
            const Shard shard = shard_of(key, rows, cols);
            return without_gil([&, layer = to_text(name)] {
              return Quantized(self.load_shard(layer, shard, expert));
            });
          },
          nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg())
      .def(
          "load_float",
          [](const Checkpoint& self, const nb::bytes& name, Expert expert) {
            const FloatMatrix matrix =
                without_gil([&, layer = to_text(name)] { return self.load_float(layer, expert); });
            return to_floats(matrix.view, std::array{matrix.view.rows, matrix.view.cols});
          },
          nb::arg(), nb::arg().none())
      .def(
          "bias",
          [](const Checkpoint& self, const nb::bytes& name, Expert expert) -> nb::object {
            const VectorView bias = self.bias(to_text(name), expert);
            if (bias.size == 0) return nb::none();
            return to_floats({bias.data, bias.dtype, 1, bias.size}, std::array{bias.size});
          },
          nb::arg(), nb::arg().none())
      .def("tensor_names",
           [](const Checkpoint& self) {
             nb::list names;
             for (const std::string& name : self.tensor_names()) names.append(to_bytes(name));
             return names;
           })
      .def("tensor", [](const Checkpoint& self, const nb::bytes& name) {
        const TensorView tensor = self.tensor(to_text(name));
        std::size_t size = size_of(tensor.type);
        for (const std::int64_t extent : tensor.shape) size *= extent;
        nb::ndarray<nb::numpy, const std::uint8_t> bytes(tensor.data, {size}, nb::find(self));
        return nb::make_tuple(bytes.cast(), python_name(tensor.type), tuple_of(tensor.shape));
      });
}

}  // namespace

void bind_weights(nb::module_& module) {
  bind_state(module);
  bind_matrices(module);
  bind_checkpoint(module);
}

}  // namespace nybble::python
