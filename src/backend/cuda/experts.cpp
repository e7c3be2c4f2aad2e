#include "backend/cuda/experts.hpp"

#include <algorithm>
#include <cmath>

#include "backend/cuda/groups.hpp"
#include "backend/cuda/kernel_table.hpp"

namespace nybble::cuda {

Job expert_job(const ExpertProblem& problem, const Options& options) {
  // As if the router chose at random. A tile should hold all tokens of most experts.
  const ExpertOrder& order = problem.order;
  const auto experts = static_cast<double>(order.experts);
  const double mean = static_cast<double>(order.size()) / experts;
  const auto busy = static_cast<std::int64_t>(std::ceil(experts * -std::expm1(-mean)));
  const auto tokens = static_cast<std::int64_t>(std::ceil(mean + std::sqrt(mean)));
  return group_job(problem.b->spec(), problem.a.dtype, tokens, order.tokens,
                   options.batch_invariant ? order.top_k : busy, options.batch_invariant);
}

void run_experts(const Gpu& gpu, const Plan& plan, const ExpertProblem& problem,
                 const Options& options) {
  const CurrentDevice current(gpu.index());
  const ExpertOrder& order = problem.order;
  const PackedExperts& b = *problem.b;
  const ImageLayout image(b.spec());
  const MatrixView& bias = problem.bias;
  const Epilogue epilogue{.bias = {bias.data, bias.dtype, bias.rows != 0 ? bias.cols : 0},
                          .activation = problem.activation,
                          .gated = problem.gated,
                          .limit = problem.limit};
  const ItemShape item = plan.item();
  const std::int64_t row_tiles = ceil_div(b.spec().rows, item.rows);

  GroupArguments args{};
  args.first = {weights_of(b.data(), image), source_of(problem.a, b.data(), image.packed),
                output_of(problem.d, epilogue, nullptr, static_cast<int>(b.spec().rows))};
  args.experts = {.offsets = order.offsets,
                  .slots = problem.gather ? order.slots : nullptr,
                  .top_k = static_cast<int>(order.top_k),
                  .row_tiles = static_cast<int>(row_tiles),
                  .weight_stride = static_cast<std::int64_t>(b.stride()),
                  .bias_stride = bias.rows != 0 ? bias.stride * size_of(bias.dtype) : 0};
  args.members = static_cast<int>(order.experts);
  const Queue queue = gpu.queue(options.context);
  // Where tiles differ in height, a fixed order leaves some blocks with much more than their share.
  if (plan.loop == Loop::bulk && plan.kernel().uses_wgmma() && plan.tiling.token_tiles > 1 &&
      !options.workspace.empty()) {
    args.tickets = array_at<int>(options.workspace.data(), 0);
    queue.launch(clearing_entry(), {1, 1, 1}, args.tickets);
  }
  // Each expert that has tokens may leave all but one of a tile empty.
  const std::int64_t empty = std::min(order.experts, order.size()) * (item.tokens - 1);
  launch_grouped_loop(gpu, queue, plan, problem.a.dtype, args,
                      (order.size() + empty) / item.tokens * row_tiles);
}

void launch_sorting(const Gpu& gpu, const Queue& queue, const Routing& routing,
                    const ExpertOrder& order) {
  const std::int64_t slots = std::max<std::int64_t>(order.size(), 1);
  const auto threads =
      static_cast<int>(std::clamp<std::int64_t>(round_up(slots, kLanes), 128, kMaxSortingThreads));
  // A block's warps place their slots in turn, so few should have any.
  const std::int64_t chunk = round_up(ceil_div(slots, gpu.capabilities().multiprocessors), 128);
  queue.launch(sorting_entry(), {ceil_div(slots, chunk), 1, threads}, routing, order,
               static_cast<int>(chunk));
}

void launch_combining(const Queue& queue, MatrixView outputs, const ExpertOrder& order,
                      MatrixView weights, MutableMatrixView y) {
  const auto is_vectors = [](MatrixView matrix) {
    return matrix.dtype != DType::f32 && matrix.cols % Combining::kVectorCols == 0 &&
           rows_aligned(matrix, 16);
  };
  const int thread_cols = is_vectors(outputs) && is_vectors(y) ? Combining::kVectorCols : 1;
  queue.launch(
      combining_entry(),
      {ceil_div(y.cols, thread_cols * kElementwiseThreads), y.rows, kElementwiseThreads},
      Combining{outputs, weights, y, order.positions, static_cast<int>(order.top_k), thread_cols});
}

}  // namespace nybble::cuda
