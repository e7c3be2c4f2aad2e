// The expert layer and its stages.

#include "api/c/boundary.hpp"

namespace nybble::c {
namespace {

const PackedExperts* to_experts(const nybble_experts* handle) {
  return handle != nullptr ? &handle->value : nullptr;
}

Routing to_routing(const nybble_routing& from) {
  return {from.tokens,     from.top_k,
          from.ids,        to_enum(from.id_type, ElementType::boolean, "the ids' type"),
          from.expert_map, from.map_size};
}

ExpertOrder to_order(const nybble_expert_order& from) {
  return {from.tokens, from.top_k, from.experts, from.offsets, from.slots, from.positions};
}

ExpertProblem to_problem(const nybble_expert_problem* problem) {
  const nybble_expert_problem& from = *given(problem, "the problem");
  const nybble_expert_stage& stage = from.stage;
  return {to_view(from.a, "A's type"),
          to_experts(stage.b),
          to_view(from.d, "D's type"),
          to_order(from.order),
          from.gather != 0,
          to_view(stage.bias, "the bias's type"),
          to_activation(stage.activation),
          stage.gated != 0,
          stage.limit};
}

MixtureOfExperts to_layer(const nybble_mixture* layer) {
  const nybble_mixture& from = *given(layer, "the layer");
  const nybble_expert_stage& first = from.gate_up;
  return {to_view(from.x, "x's type"),
          to_routing(from.routing),
          to_view(from.weights, "the weights' type"),
          to_experts(first.b),
          to_experts(from.down),
          to_view(from.y, "y's type"),
          to_view(first.bias, "the type of gate_up's bias"),
          to_view(from.down_bias, "the type of down's bias"),
          to_activation(first.activation),
          first.gated != 0,
          first.limit};
}

}  // namespace

extern "C" {

NYBBLE_API nybble_status nybble_pack_experts(nybble_quantized* const* experts, size_t count,
                                             const char* device, const nybble_context* context,
                                             nybble_experts** result) {
  return create(result, [&] {
    return pack(to_matrices(experts, count), to_device(device), BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_expert_stride(const nybble_spec* spec, const char* device,
                                              size_t* stride) {
  return answer(stride, [&] { return PackedExperts::stride_of(to_spec(spec), to_device(device)); });
}

NYBBLE_API nybble_status nybble_experts_view(const nybble_spec* spec, size_t count,
                                             const char* device, const void* memory, size_t size,
                                             nybble_experts** result) {
  return create(result, [&] {
    return PackedExperts(to_spec(spec), static_cast<std::int64_t>(count), to_device(device),
                         {static_cast<const std::byte*>(memory), size});
  });
}

NYBBLE_API void nybble_experts_free(nybble_experts* experts) { delete experts; }

NYBBLE_API nybble_status nybble_sort_by_expert(const char* device, const nybble_routing* routing,
                                               const nybble_expert_order* order,
                                               const nybble_context* context) {
  return guard([&] {
    sort_by_expert(to_device(device), to_routing(*given(routing, "the routing")),
                   to_order(*given(order, "the order")), BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_matmul_experts(const nybble_expert_problem* problem,
                                               const nybble_options* options) {
  return guard([&] {
    with_options(options, [&](const Options& how) { matmul(to_problem(problem), how); });
  });
}

NYBBLE_API nybble_status nybble_experts_workspace_size(const nybble_expert_problem* problem,
                                                       const nybble_options* options,
                                                       size_t* size) {
  return answer(size, [&] {
    return with_options(
        options, [&](const Options& how) { return workspace_size(to_problem(problem), how); });
  });
}

NYBBLE_API nybble_status nybble_combine_experts(const char* device, const nybble_matrix* outputs,
                                                const nybble_expert_order* order,
                                                const nybble_matrix* weights,
                                                const nybble_mutable_matrix* y,
                                                const nybble_context* context) {
  return guard([&] {
    combine_experts(to_device(device),
                    to_view(*given(outputs, "the matrix of outputs"), "the outputs' type"),
                    to_order(*given(order, "the order")),
                    to_view(*given(weights, "the matrix of weights"), "the weights' type"),
                    to_view(*given(y, "y"), "y's type"), BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_run_mixture(const nybble_mixture* layer,
                                            const nybble_options* options) {
  return guard(
      [&] { with_options(options, [&](const Options& how) { run(to_layer(layer), how); }); });
}

NYBBLE_API nybble_status nybble_mixture_workspace_size(const nybble_mixture* layer,
                                                       const nybble_options* options,
                                                       size_t* size) {
  return answer(size, [&] {
    return with_options(options,
                        [&](const Options& how) { return workspace_size(to_layer(layer), how); });
  });
}

}  // extern "C"

}  // namespace nybble::c
