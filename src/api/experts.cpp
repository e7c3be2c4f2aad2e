// The stages of an expert layer, and the layer that they make up.

#include "nybble/experts.hpp"

#include <algorithm>

#include "api/backends.hpp"
#include "api/dispatch.hpp"
#include "api/problem_checks.hpp"
#include "api/regions.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

void check_shapes(const ExpertOrder& order) {
  require(order.tokens >= 0 && order.top_k >= 1 && order.top_k <= kMaxExperts &&
              order.tokens <= kMaxDimension / order.top_k,
          "there are ", order.tokens, " tokens with ", order.top_k, " experts each; expected 1 to ",
          kMaxExperts, " each, and at most ", kMaxDimension, " slots");
  check_expert_count(order.experts);
}

void check_memory(const ExpertOrder& order) {
  check_pointer("the order's array of offsets", order.offsets, sizeof(std::int32_t));
  if (order.tokens == 0) return;
  check_pointer("the order's array of slots", order.slots, sizeof(std::int32_t));
  check_pointer("the order's array of positions", order.positions, sizeof(std::int32_t));
}

void check_routing(const Routing& routing) {
  require(routing.id_type == ElementType::i32 || routing.id_type == ElementType::i64,
          "the expert ids are ", name_of(routing.id_type), "; expected i32 or i64");
  if (routing.tokens != 0)
    check_pointer("the array of expert ids", routing.ids, size_of(routing.id_type));
  require(routing.map_size >= 0 && routing.map_size <= kMaxDimension, "the expert map has ",
          routing.map_size, " entries; expected 0 to ", kMaxDimension);
  if (routing.map_size != 0 || routing.expert_map != nullptr)
    check_pointer("the expert map", routing.expert_map, sizeof(std::int32_t));
}

const Backend& checked_backend(const ExpertProblem& problem) {
  require(problem.b != nullptr, "B is null");
  const ExpertOrder& order = problem.order;
  const MatrixSpec& spec = problem.b->spec();
  check_shapes(order);
  require(order.experts == problem.b->count(), "B has ", problem.b->count(),
          " experts; expected the order's ", order.experts);
  check_activation(problem.activation, problem.gated, problem.limit);
  check_shape("A", problem.a.rows, problem.a.cols, problem.gather ? order.tokens : order.size(),
              spec.cols, problem.gather ? "[tokens,K]" : "[slots,K]");
  check_shape("D", problem.d.rows, problem.d.cols, order.size(),
              checked_output_cols(spec.rows, problem.gated),
              problem.gated ? "[slots,N/2]" : "[slots,N]");
  const MatrixView bias = problem.bias;
  if (bias.data != nullptr || bias.rows != 0)
    check_shape("the bias", bias.rows, bias.cols, order.experts, spec.rows, "[experts,N]");
  return backend_for(problem.b->device());
}

void check_memory(const ExpertProblem& problem) {
  check_memory(problem.order);
  require(!overlap(checked_region("A", problem.a, Access::read),
                   checked_region("D", problem.d, Access::write)),
          "A and D overlap; a product cannot be computed in place");
  if (problem.bias.rows != 0) checked_region("the bias", problem.bias, Access::read);
}

void check_combining(MatrixView outputs, const ExpertOrder& order, MatrixView weights,
                     MatrixView y) {
  check_shapes(order);
  require(outputs.cols >= 1 && outputs.cols <= kMaxDimension, "the experts' outputs have ",
          outputs.cols, " columns; expected 1 to ", kMaxDimension);
  check_shape("the matrix of outputs", outputs.rows, outputs.cols, order.size(), outputs.cols,
              "[slots,N]");
  check_shape("the matrix of routing weights", weights.rows, weights.cols, order.tokens,
              order.top_k, "[tokens,top_k]");
  check_shape("y", y.rows, y.cols, order.tokens, outputs.cols, "[tokens,N]");
  if (order.tokens == 0) return;
  check_memory(order);
  const Region result = checked_region("y", y, Access::write);
  require(
      !overlap(result, checked_region("the matrix of outputs", outputs, Access::read)) &&
          !overlap(result, checked_region("the matrix of routing weights", weights, Access::read)),
      "y overlaps the experts' outputs or the routing weights; expected separate memory");
}

/// A layer as two products, over memory that it cuts from a workspace.
struct Stages {
  ExpertProblem first;
  ExpertProblem second;
  std::size_t own_bytes = 0;

  /// With no `memory`, only the shapes and the size are of use.
  Stages(const MixtureOfExperts& layer, std::byte* memory) {
    require(layer.gate_up != nullptr && layer.down != nullptr, "gate_up or down is null");
    if (layer.gate_up->device() != layer.down->device()) {
      fail(ErrorKind::invalid_argument, "gate_up is on ", layer.gate_up->device().name(),
           " and down on ", layer.down->device().name(), "; expected one device");
    }
    const std::int64_t hidden_cols = checked_output_cols(layer.gate_up->spec().rows, layer.gated);
    require(layer.down->count() == layer.gate_up->count() && layer.down->spec().cols == hidden_cols,
            "down has ", layer.down->count(), " experts with K = ", layer.down->spec().cols,
            "; expected ", layer.gate_up->count(), " with K = ", hidden_cols,
            ", to follow gate_up");
    ExpertOrder order{layer.routing.tokens, layer.routing.top_k, layer.gate_up->count()};
    check_shapes(order);
    check_shape("x", layer.x.rows, layer.x.cols, order.tokens, layer.gate_up->spec().cols,
                "[tokens,H]");

    const auto take = [&](std::int64_t bytes) -> void* {
      const std::size_t start = own_bytes;
      own_bytes += round_up<std::size_t>(bytes, Buffer::kAlignment);
      return memory != nullptr ? memory + start : nullptr;
    };
    const auto integers = [&](std::int64_t count) {
      return static_cast<std::int32_t*>(take(count * std::int64_t{sizeof(std::int32_t)}));
    };
    const auto rows_of = [&](std::int64_t cols) {
      const DType type = layer.x.dtype;
      const std::int64_t stride = round_up(cols, 8);  // Aligned rows need no staging on a GPU.
      return MutableMatrixView{take(order.size() * stride * size_of(type)), type, order.size(),
                               cols, stride};
    };
    order.offsets = integers(order.experts + 1);
    order.slots = integers(order.size());
    order.positions = integers(order.size());
    first = {layer.x,          layer.gate_up, rows_of(hidden_cols), order, true, layer.gate_up_bias,
             layer.activation, layer.gated,   layer.limit};
    second = {first.d, layer.down, rows_of(layer.down->spec().rows), order, false, layer.down_bias};
  }

  [[nodiscard]] std::size_t workspace_size(const Options& options) const {
    return own_bytes + std::max(nybble::workspace_size(first, options),
                                nybble::workspace_size(second, options));
  }
};

void print_choice(const Backend& backend, const ExpertProblem& problem, const Options& options) {
  const MatrixSpec& spec = problem.b->spec();
  print_once(concat(name_of(problem.a.dtype), " x ", problem.b->count(), " experts of ",
                    spec.format.name(), " slots=", problem.order.size(), " N=", spec.rows,
                    " K=", spec.cols, ": ", backend.kernel_name(problem, options)));
}

}  // namespace

void sort_by_expert(Device device, const Routing& routing, const ExpertOrder& order,
                    const Context& context) {
  check_shapes(order);
  check_shape("the routing", routing.tokens, routing.top_k, order.tokens, order.top_k,
              "the order's [tokens,top_k]");
  check_routing(routing);
  check_memory(order);
  backend_for(device).sort_by_expert(routing, order, context);
}

void matmul(const ExpertProblem& problem, const Options& options) {
  const Backend& backend = checked_backend(problem);
  if (problem.order.tokens == 0) return;
  check_memory(problem);
  if (is_verbose()) print_choice(backend, problem, options);
  dispatch(backend, problem, options);
}

std::size_t workspace_size(const ExpertProblem& problem, const Options& options) {
  return padded_workspace_size(checked_backend(problem), problem, options);
}

std::string kernel_name(const ExpertProblem& problem, const Options& options) {
  const Backend& backend = checked_backend(problem);
  return problem.order.tokens == 0 ? "none" : backend.kernel_name(problem, options);
}

void combine_experts(Device device, MatrixView outputs, const ExpertOrder& order,
                     MatrixView weights, MutableMatrixView y, const Context& context) {
  check_combining(outputs, order, weights, y);
  const Backend& backend = backend_for(device);
  if (order.tokens != 0) backend.combine_experts(outputs, order, weights, y, context);
}

std::size_t workspace_size(const MixtureOfExperts& layer, const Options& options) {
  return Stages(layer, nullptr).workspace_size(options) + Buffer::kAlignment;
}

void run(const MixtureOfExperts& layer, const Options& options) {
  const std::size_t size = workspace_size(layer, options);
  const Device device = layer.gate_up->device();
  std::span<std::byte> memory = options.workspace;
  std::shared_ptr<void> borrowed;
  if (memory.empty()) {
    borrowed = backend_for(device).borrow(size, options.context);
    memory = {static_cast<std::byte*>(borrowed.get()), size};
  }
  memory = aligned_workspace(memory, size);
  const Stages stages(layer, memory.data());
  const ExpertOrder& order = stages.first.order;
  // The later stages check these too, but only once the earlier ones are computed.
  if (order.tokens != 0) {
    check_memory(stages.first);
    check_memory(stages.second);
  }
  check_combining(stages.second.d, order, layer.weights, layer.y);

  sort_by_expert(device, layer.routing, order, options.context);
  Options inner = options;
  inner.workspace = memory.subspan(stages.own_bytes);
  matmul(stages.first, inner);
  matmul(stages.second, inner);
  combine_experts(device, stages.second.d, order, layer.weights, layer.y, options.context);
}

}  // namespace nybble
