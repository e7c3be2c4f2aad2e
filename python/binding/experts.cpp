// Packed experts, the expert layer and its stages.

#include "nybble/experts.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <vector>

#include "arguments.hpp"
#include "quantized.hpp"

namespace nybble::python {
namespace {

const PackedExperts& experts_argument(nb::handle object, const char* name) {
  return instance_of<PackedExperts>(object, name, "PackedExperts, from nybble.pack_experts");
}

/// The array's shape with another last dimension.
std::vector<std::int64_t> ending_in(const Array& array, std::int64_t last) {
  std::vector shape(array.shape().begin(), array.shape().end());
  shape.at(shape.size() - 1) = last;
  return shape;
}

std::int32_t* integers_of(Array& array, const char* name) {
  if (array.type() != ElementType::i32)
    refuse(std::string(name) + " holds " + python_name(array.type()) + "; expected int32");
  return reinterpret_cast<std::int32_t*>(array.bytes().data());
}

/// A row for each expert, or None.
struct Biases {
  std::optional<Array> array;
  MatrixView view;

  Biases(nb::handle bias, const char* name, const PackedExperts& experts) {
    if (bias.is_none()) return;
    array.emplace(array_on(experts.device(), bias, name))
        .expect_shape(std::array{experts.count(), experts.spec().rows});
    view = array->matrix();
  }
};

struct Choices {
  Array ids;
  std::optional<Array> map;
  Routing routing;

  Choices(nb::handle given_ids, nb::handle given_map) : ids(given_ids, "ids") {
    if (ids.shape().empty() || ids.shape().back() == 0)
      refuse("ids has shape " + text_of(ids.shape()) + "; expected (..., top_k)");
    const std::int64_t top_k = ids.shape().back();
    routing = {ids.size() / top_k, top_k, ids.bytes().data(), ids.type()};
    if (given_map.is_none()) return;
    routing.expert_map =
        integers_of(map.emplace(array_on(ids.device(), given_map, "expert_map")), "expert_map");
    routing.map_size = map->size();
    if (routing.map_size == 0) refuse("expert_map is empty; expected an entry for each id");
  }
};

/// A `nybble.ExpertOrder`.
struct Order {
  Array offsets;
  Array slots;
  Array positions;
  ExpertOrder order;

  Order(nb::handle given, Device device)
      : offsets(array_on(device, given.attr("offsets"), "offsets")),
        slots(array_on(device, given.attr("slots"), "slots")),
        positions(array_on(device, given.attr("positions"), "positions")) {
    if (positions.shape().empty() || positions.shape().back() == 0)
      refuse("positions has shape " + text_of(positions.shape()) + "; expected (..., top_k)");
    slots.expect_shape(std::array{positions.size()});
    const std::int64_t top_k = positions.shape().back();
    order = {positions.size() / top_k,    top_k,
             offsets.size() - 1,          integers_of(offsets, "offsets"),
             integers_of(slots, "slots"), integers_of(positions, "positions")};
  }
};

nb::tuple sort(nb::handle ids, std::int64_t experts, nb::handle expert_map) {
  const Choices choices(ids, expert_map);
  if (experts < 1 || experts > kMaxExperts) {
    refuse("there are " + std::to_string(experts) + " experts; expected 1 to " +
           std::to_string(kMaxExperts));
  }
  Result offsets(choices.ids, std::array{experts + 1}, ElementType::i32);
  Result slots(choices.ids, std::array{choices.ids.size()}, ElementType::i32);
  Result positions(choices.ids, choices.ids.shape(), ElementType::i32);
  const ExpertOrder order = {choices.routing.tokens,
                             choices.routing.top_k,
                             experts,
                             integers_of(offsets.array(), "offsets"),
                             integers_of(slots.array(), "slots"),
                             integers_of(positions.array(), "positions")};
  launch_step(choices.ids, [&](const Context& context) {
    sort_by_expert(choices.ids.device(), choices.routing, order, context);
  });
  return nb::make_tuple(offsets.take(), slots.take(), positions.take());
}

nb::object multiply_experts(nb::handle x, nb::handle p, nb::handle given_order, nb::handle bias,
                            nb::handle precision, bool gather, nb::handle activation, bool gated,
                            nb::handle limit, nb::handle out, nb::handle batch_invariant) {
  const PackedExperts& b = experts_argument(p, "p");
  Array a = array_on(b.device(), x, "x");
  const MatrixView rows = a.matrix();
  const Order order(given_order, b.device());
  const Biases biases(bias, "bias", b);
  Result d(a, std::array{order.order.size(), gated ? b.spec().rows / 2 : b.spec().rows}, a.type(),
           out);
  const ExpertProblem problem = {rows,
                                 &b,
                                 d.array().matrix(),
                                 order.order,
                                 gather,
                                 biases.view,
                                 activation_named(activation),
                                 gated,
                                 number("limit", limit)};
  launch(problem, a, kMaxDimension, d.array().is_ordered(), options_of(precision, batch_invariant),
         [](const ExpertProblem& work, const Options& options) { matmul(work, options); });
  return d.take();
}

nb::object combine(nb::handle given_outputs, nb::handle given_order, nb::handle given_weights,
                   nb::handle out) {
  Array outputs(given_outputs, "outputs");
  const MatrixView rows = outputs.matrix();
  const Order order(given_order, outputs.device());
  Array weights = array_on(outputs.device(), given_weights, "weights");
  weights.expect_shape(order.positions.shape());
  const MatrixView factors = weights.matrix();
  Result y(outputs, ending_in(weights, rows.cols), outputs.type(), out);
  const MutableMatrixView to = y.array().matrix();
  launch_step(outputs, [&](const Context& context) {
    combine_experts(outputs.device(), rows, order.order, factors, to, context);
  });
  return y.take();
}

nb::object run_layer(nb::handle given_x, nb::handle ids, nb::handle given_weights,
                     nb::handle given_gate_up, nb::handle given_down, nb::handle gate_up_bias,
                     nb::handle down_bias, nb::handle activation, bool gated, nb::handle limit,
                     nb::handle expert_map, nb::handle precision, nb::handle out,
                     nb::handle batch_invariant) {
  const PackedExperts& gate_up = experts_argument(given_gate_up, "gate_up");
  const PackedExperts& down = experts_argument(given_down, "down");
  Array x = array_on(gate_up.device(), given_x, "x");
  const MatrixView tokens = x.matrix();
  const Choices choices(ids, expert_map);
  choices.ids.expect_device(x.device());
  choices.ids.expect_shape(ending_in(x, choices.routing.top_k));
  Array weights = array_on(x.device(), given_weights, "weights");
  weights.expect_shape(choices.ids.shape());
  const Biases first(gate_up_bias, "gate_up_bias", gate_up);
  const Biases second(down_bias, "down_bias", down);
  Result y(x, ending_in(x, down.spec().rows), x.type(), out);
  const MixtureOfExperts layer = {tokens,
                                  choices.routing,
                                  weights.matrix(),
                                  &gate_up,
                                  &down,
                                  y.array().matrix(),
                                  first.view,
                                  second.view,
                                  activation_named(activation),
                                  gated,
                                  number("limit", limit)};
  launch(layer, x, kMaxDimension, y.array().is_ordered(), options_of(precision, batch_invariant),
         [](const MixtureOfExperts& work, const Options& options) { run(work, options); });
  return y.take();
}

PackedExperts pack_anew(const std::vector<const Quantized*>& experts, std::string_view device) {
  PackedExperts packed = pack(on_host(experts), Device::parse(device));
  synchronize(packed.device());  // So that the result may be used on any stream.
  return packed;
}

PackedExperts view(const MatrixSpec& spec, std::int64_t count, nb::handle memory) {
  // As for an output, since a contiguous copy would not outlive this call.
  Array array(memory, "memory", Array::Access::fresh);
  return {spec, count, array.device(), array.bytes()};
}

void bind_packed_experts(nb::module_& module) {
  nb::class_<PackedExperts>(module, "PackedExperts", "Packed matrices of one spec, in one buffer.")
      .def_prop_ro(
          "shape",
          [](const PackedExperts& self) {
            return nb::make_tuple(self.count(), self.spec().rows, self.spec().cols);
          },
          "(experts, N, K)")
      .def_prop_ro(
          "spec", [](const PackedExperts& self) { return self.spec(); }, "That of each.")
      .def_prop_ro("format", [](const PackedExperts& self) { return self.spec().format.name(); })
      .def_prop_ro("device", [](const PackedExperts& self) { return self.device().name(); })
      .def_prop_ro("nbytes", [](const PackedExperts& self) { return self.count() * self.stride(); })
      .def("__len__", &PackedExperts::count)
      .def(
          "__getitem__",
          [](const PackedExperts& self, std::int64_t expert) {
            if (expert < -self.count() || expert >= self.count()) throw nb::index_error();
            return self[expert < 0 ? expert + self.count() : expert];
          },
          nb::keep_alive<0, 1>())
      .def("__repr__", [](const PackedExperts& self) {
        return nb::str("<PackedExperts {0.format} {0.shape} on {0.device}>").format(nb::find(self));
      });
  module.def("pack_experts", pack_anew, nb::call_guard<nb::gil_scoped_release>());
  module.def("view_experts", view, nb::arg(), nb::arg(), nb::arg().none(), nb::keep_alive<0, 3>());
  module.def("expert_stride", [](const MatrixSpec& spec, std::string_view device) {
    return PackedExperts::stride_of(spec, Device::parse(device));
  });
}

}  // namespace

void bind_experts(nb::module_& module) {
  bind_packed_experts(module);
  const auto any = nb::arg().none();
  module.def("sort_by_expert", sort, any, nb::arg(), any);
  module.def("expert_matmul", multiply_experts, any, any, any, any, any, nb::arg(), any, nb::arg(),
             any, any, any);
  module.def("combine_experts", combine, any, any, any, any);
  module.def("mixture_of_experts", run_layer, any, any, any, any, any, any, any, any, nb::arg(),
             any, any, any, any, any);
}

}  // namespace nybble::python
