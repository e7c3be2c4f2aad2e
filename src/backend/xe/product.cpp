#include "backend/xe/product.hpp"

#include "backend/problem.hpp"
#include "backend/xe/steps.hpp"
#include "backend/xe/tile_map.hpp"
#include "backend/xe/xe.hpp"
#include "support/arithmetic.hpp"

namespace nybble::xe {
namespace {

MatrixSpec largest_b(const DeviceGroup& group) {
  const MatrixSpec spec = spec_of_b(group.pattern);
  return {spec.format, group.max_n, group.max_k, spec.row_factor};
}

/// Leaves of a pattern's matrix only what its members share.
template <class Void>
void forget_memory(std::optional<BasicScaledView<Void>>& matrix) {
  if (matrix) matrix->codes = matrix->scales = nullptr;
}

}  // namespace

Product::Product(const Problem& problem, Architecture architecture, const Options& options)
    : problem_(problem), layout_(spec_of_b(problem), kTile), tokens_(problem.m()) {
  if (problem.scaled_b) return;
  packed_ = problem.b->data();
  if (!has_tuned_kernels()) return;
  program_ = choose_program(engine_of(architecture), layout_.spec,
                            problem.scaled_a ? DType::f32 : problem.a.dtype, tokens_,
                            options.batch_invariant);
}

Product::Product(const ExpertProblem& problem)
    : problem_{.a = problem.a,
               .d = problem.d,
               .epilogue = {.bias = {problem.bias.data, problem.bias.dtype, problem.bias.cols},
                            .activation = problem.activation,
                            .gated = problem.gated,
                            .limit = problem.limit}},
      packed_(problem.b->data()),
      layout_(problem.b->spec(), kTile),
      tokens_(problem.order.size()),
      offsets_(problem.order.offsets),
      gathered_slots_(problem.gather ? problem.order.slots : nullptr),
      top_k_(static_cast<int>(problem.order.top_k)),
      experts_{static_cast<std::int64_t>(problem.b->stride()),
               problem.bias.data != nullptr ? problem.bias.stride * size_of(problem.bias.dtype) : 0,
               problem.order.experts} {
  problem_.a.rows = tokens_;
}

Product::Product(const DeviceGroup& group)
    : problem_(group.pattern), layout_(largest_b(group), kTile), tokens_(group.max_m) {
  problem_.a.data = problem_.epilogue.c.data = problem_.epilogue.bias.data = nullptr;
  problem_.d.data = nullptr;
  forget_memory(problem_.scaled_a);
  forget_memory(problem_.scaled_b);
  forget_memory(problem_.scaled_d);
}

std::int64_t Product::padded_tokens() const { return round_up(tokens_, program_.block_tokens()); }

std::int64_t Product::staged_bytes() const {
  return round_up(
      (padded_tokens() * layout_.padded_cols() * size_of(program_.type)) + STAGING_SLACK,
      Buffer::kAlignment);
}

MutableMatrixView Product::float_d(std::byte* workspace) const {
  if (!problem_.scaled_d) return problem_.d;
  return {workspace != nullptr ? workspace + staged_bytes() : nullptr, DType::f32, tokens_,
          layout_.spec.rows / (problem_.epilogue.gated ? 2 : 1)};
}

std::size_t Product::workspace_size() const {
  const std::int64_t results = problem_.scaled_d ? tokens_ * float_d(nullptr).cols : 0;
  return staged_bytes() + (results * size_of(DType::f32));
}

/// With one token to a block, staged A is row-major. Block reads need 4-byte alignment.
bool Product::reads_a_in_place() const {
  const MatrixView a = problem_.a;
  return program_.loop == Loop::one_row && program_.engine != Engine::fma && !problem_.norm &&
         layout_.spec.permuted_cols == 0 && a.cols % TILE_COLS == 0 &&
         reinterpret_cast<std::uintptr_t>(a.data) % 4 == 0 && (a.rows == 1 || a.stride % 2 == 0);
}

bool Product::uses_workspace() const { return problem_.scaled_d || !reads_a_in_place(); }

WeightArguments Product::weights() const {
  WeightArguments b = arguments_of(packed_, layout_);
  if (problem_.scaled_b) std::get<device::Encoding>(b) = {};
  return b;
}

void Product::stage(const Queue& queue, std::byte* staged, const MemberArguments& member) const {
  const RmsNorm norm = problem_.norm.value_or(RmsNorm{});
  const device::Staging staging = {.type = static_cast<int>(program_.type),
                                   .block_tokens = program_.block_tokens(),
                                   .top_k = top_k_,
                                   .norm_type = static_cast<int>(norm.weight.dtype),
                                   .epsilon = norm.epsilon,
                                   .weight_offset = norm.weight_offset};
  queue.launch(kSteps, "stage", {padded_tokens(), ceil_div(layout_.padded_cols(), STAGING_COLS)},
               problem_.scaled_a ? arguments_of(*problem_.scaled_a) : arguments_of(problem_.a),
               gathered_slots_, norm.weight.data, staging, weights(), member, offsets_, experts_,
               staged);
}

void Product::run(const Queue& queue, std::byte* workspace, const GroupMember* member) const {
  const MatrixSpec& spec = layout_.spec;
  const MemberArguments group = {
      Indirect{member},
      {static_cast<int>(tokens_), static_cast<int>(spec.rows), static_cast<int>(spec.cols)}};
  const void* a = problem_.a.data;
  std::int64_t block_stride = problem_.a.stride;
  if (!reads_a_in_place()) {
    stage(queue, workspace, group);
    a = workspace;
    block_stride = program_.block_tokens() * layout_.padded_cols();
  }

  const MutableMatrixView d = float_d(workspace);
  const OutputArguments output =
      arguments_of(problem_.epilogue, d, spec.rows, problem_.device_rows);
  const Groups groups = {ceil_div(tokens_, program_.group_tokens()),
                         ceil_div(spec.rows, program_.group_rows()), program_.group_items()};
  if (program_ == kPlain) {
    queue.launch(program_, "product", groups, a, weights(),
                 problem_.scaled_b ? arguments_of(*problem_.scaled_b) : MatrixArguments{}, output,
                 group, offsets_, experts_);
  } else {
    queue.launch(program_, "product", groups, a, block_stride, weights(), output);
  }

  if (problem_.scaled_d) {
    MutableScaledView to = *problem_.scaled_d;
    to.rows = d.rows;
    to.cols = d.cols;
    quantize(queue, d, to, ScaleRule::cutlass,
             {problem_.device_rows, group, problem_.epilogue.gated});
  }
}

}  // namespace nybble::xe
