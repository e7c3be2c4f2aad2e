// Runs one product.

#include <algorithm>
#include <cstdint>

#include "backend/cuda/fp8_launch.hpp"
#include "backend/cuda/gpu.hpp"
#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/scaled_launch.hpp"
#include "backend/cuda/task_launch.hpp"
#include "backend/cuda/tensor_maps.hpp"
#include "backend/problem.hpp"

namespace nybble::cuda {
namespace {

/// False if the kernel cannot read A where and as it is.
bool is_usable(MatrixView a, const MatrixSpec& b, const Plan& plan) {
  if (b.permuted_cols != 0 || plan.tiling.f32 || !rows_aligned(a, 16)) return false;
  if (plan.loop == Loop::plain) return a.dtype == DType::f32 && a.cols % kTile.cols == 0;
  return plan.kernel().uses_fp8() ? a.cols % kStepCols == 0 : a.rows == 1 || a.stride >= a.cols;
}

/// The bytes that the main loop needs for each purpose. They lie in this order, after the task's.
struct Scratch {
  std::size_t staged = 0;
  std::size_t quantized = 0;
  std::size_t scales = 0;
  std::size_t partials = 0;

  Scratch(const Route& route, std::int64_t tokens, const PackedLayout& b, bool stages,
          bool splits_f32, bool fp8, std::size_t partial_bytes)
      : partials(partial_bytes) {
    const std::size_t elements = tokens * b.padded_cols();
    if (stages && !route.prepares) staged = elements * size_of(route.type);
    if (splits_f32) staged = elements * kF32Parts * size_of(DType::bf16);
    if (!fp8 || route.keeps_codes) return;
    quantized = elements;
    scales = sizeof(float) * round_up(tokens, kFp8Tokens);
  }

  [[nodiscard]] std::size_t size() const { return staged + quantized + scales + partials; }
};

Activations activations_of(MatrixView a) {
  // The stride of a single row means nothing, but a tensor map checks it.
  const std::int64_t stride = a.rows == 1 ? round_up(a.cols, kTile.cols) : a.stride;
  return {static_cast<const std::byte*>(a.data), stride * size_of(a.dtype),
          a.cols * size_of(a.dtype), static_cast<int>(a.rows), nullptr};
}

/// Queues the kernels that make a task's A what the main loop needs.
Activations prepare_activations(const Queue& queue, const Task& task, const Route& route, int parts,
                                std::int64_t padded_cols, const Scratch& scratch,
                                std::byte* workspace) {
  const Source& source = task.loop.a;
  MatrixView a = source.matrix;
  const auto fp8_codes = [&](const void* codes, const float* scales) {
    return Activations{static_cast<const std::byte*>(codes), padded_cols, padded_cols,
                       static_cast<int>(a.rows), scales};
  };
  if (route.keeps_codes) return fp8_codes(a.data, task.preparing.factors);
  if (scratch.staged != 0) {
    const MutableMatrixView to{workspace, parts > 1 ? DType::bf16 : route.type, a.rows,
                               parts * padded_cols};
    queue.launch(
        staging_entry(),
        {ceil_div(padded_cols, kElementwiseThreads), ceil_div(a.rows, 4), kElementwiseThreads},
        Staging{a, source.permutation, source.stored_cols, to, parts});
    a = to;
  }
  if (scratch.quantized == 0) return activations_of(a);
  std::byte* codes = workspace + scratch.staged;
  const Quantizing quantizing{activations_of(a), route.type, codes, static_cast<int>(padded_cols),
                              array_at<float>(codes, scratch.quantized)};
  queue.launch(quantizing_entry(), {a.rows, 1, kElementwiseThreads}, quantizing);
  return fp8_codes(codes, quantizing.scales);
}

/// True if there is a norm, and both A and its weight are whole vectors of one type.
bool has_plain_norm(const Problem& problem) {
  const MatrixView& a = problem.a;
  return problem.norm && !problem.scaled_a && problem.norm->weight.dtype == a.dtype &&
         is_aligned(problem.norm->weight.data, 16) && rows_aligned(a, 16) && a.cols % 8 == 0 &&
         (a.rows == 1 || a.stride >= a.cols);
}

Route route_of(const Capabilities& gpu, const Problem& problem, const Options& options) {
  return choose_route(gpu, Pattern::of(problem), spec_of_b(problem), options.precision);
}

Job job_on(const Route& route, const Problem& problem, const Options& options) {
  return {.b = spec_of_b(problem),
          .type = route.type,
          .tokens = static_cast<int>(problem.m()),
          .batch_invariant = options.batch_invariant,
          .precision = options.precision};
}

}  // namespace

Job Gpu::job_of(const Problem& problem, const Options& options) const {
  Job job = job_on(route_of(capabilities_, problem, options), problem, options);
  job.normalizes = has_plain_norm(problem) && may_normalize(capabilities_, job);
  return job;
}

Plan Gpu::plan_for(const Problem& problem, const Options& options) const {
  return remembered_choice(capabilities_, job_of(problem, options), &tuning_cache_->winners());
}

std::size_t Gpu::workspace_size(const Problem& problem, const Options& options) const {
  const Route route = route_of(capabilities_, problem, options);
  const Job job = job_on(route, problem, options);
  const ImageLayout image(job.b);
  const std::optional<Route> scaled = scaled_route_of(*this, problem, options);
  const std::size_t scaled_size = scaled ? TaskScratch(*scaled, job.tokens, image).size : 0;
  if (scaled && problem.scaled_b) return scaled_size;  // Also with fewer tokens.
  const bool tuned = runs_on_tensor_cores(capabilities_, job);
  const Scratch scratch(route, job.tokens, image.packed, true, tuned && job.type == DType::f32,
                        tuned && may_use_fp8(capabilities_, job),
                        tuned ? partials_limit(capabilities_, job.b, job.tokens) : 0);
  return std::max<std::size_t>(scaled_size,
                               TaskScratch(route, job.tokens, image).size + scratch.size());
}

void Gpu::run(const Problem& problem, const Options& options) const {
  if (const auto route = scaled_route_of(*this, problem, options))
    return run_scaled(*this, *route, problem, options);
  if (takes_fp8_loop(capabilities_, problem, options)) return run_fp8(*this, problem, options);
  run(plan_for(problem, options), problem, options);
}

void Gpu::run(const Plan& plan, const Problem& problem, const Options& options) const {
  const CurrentDevice current(index_);
  const Queue queue = this->queue(options.context);
  const MatrixSpec b = spec_of_b(problem);
  const ImageLayout image(b);
  const Tiling& tiling = plan.tiling;
  const std::int64_t tokens = problem.m();

  const Pattern pattern = Pattern::of(problem);
  const bool fp8 = plan.kernel().uses_fp8();
  Route route = route_of(capabilities_, problem, options);
  route.keeps_codes = fp8 && has_fp8_codes(pattern, b);
  if (plan.loop == Loop::plain) route.type = DType::f32;
  if (tiling.normalizes()) route.prepares = false;
  const bool reduces = plan.loop == Loop::mma && tiling.splits > 1;
  const std::int64_t task_bytes = TaskScratch(route, tokens, image).size;
  const Scratch scratch(route, tokens, image.packed, !is_usable(problem.a, b, plan), tiling.f32,
                        fp8, reduces ? partial_bytes(b, tokens, tiling.splits) : 0);
  const Workspace memory = workspace(task_bytes + scratch.size(), options);
  std::byte* loop_memory = memory.data + task_bytes;

  const Tasks tasks = task_of(problem, route, memory.data);
  const Extent extent{tokens, b.rows, b.stored_cols()};
  launch_before_loop(*this, queue, pattern, route, tasks, extent);

  const Arguments args{.b = tasks.only.loop.b,
                       .a = prepare_activations(queue, tasks.only, route, plan.kernel().parts(),
                                                image.packed.padded_cols(), scratch, loop_memory),
                       .out = tasks.only.loop.out,
                       .tiling = tiling,
                       .norm = tasks.only.preparing.norm,
                       .partials = loop_memory + (scratch.size() - scratch.partials)};
  const void* kernel = prepared_kernel(plan, route.type);
  if (plan.loop == Loop::tma) {
    const int cluster_width = tiling.cluster_size() > 1 ? tiling.sharers : 0;
    queue.launch(kernel,
                 {plan.blocks, tiling.splits, plan.threads, plan.shared_bytes, cluster_width}, args,
                 tensor_maps(args, static_cast<int>(image.packed.tile_bytes)));
  } else {
    const int height = plan.loop == Loop::plain ? tiling.token_tiles : tiling.splits;
    queue.launch(kernel, {plan.blocks, height, plan.threads, plan.shared_bytes}, args);
  }
  if (reduces) {
    queue.launch(reduction_entry(),
                 {ceil_div(b.rows, kElementwiseThreads / kLanes * kStripRows), ceil_div(tokens, 8),
                  kElementwiseThreads},
                 args);
  }
  launch_after_loop(*this, queue, pattern, route, tasks, extent);
}

}  // namespace nybble::cuda
