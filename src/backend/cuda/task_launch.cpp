#include "backend/cuda/task_launch.hpp"

#include <algorithm>
#include <bit>

#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/scaled_launch.hpp"
#include "backend/problem.hpp"
#include "format/block_quantizer.hpp"

namespace nybble::cuda {
namespace {

/// A row of blocks for each task, which loops if it has fewer than `threads`. Tasks differ in size,
/// so a group gets several times the blocks that fit the GPU.
Queue::Geometry grid_for(const Gpu& gpu, std::int64_t threads, int tasks = 1) {
  constexpr int kResidentBlocks = 8;
  const int most =
      kResidentBlocks * gpu.capabilities().multiprocessors * std::min(tasks, 4) / tasks;
  return {std::clamp<std::int64_t>(ceil_div(threads, kElementwiseThreads), 1, std::max(most, 16)),
          tasks, kElementwiseThreads};
}

std::int64_t steps_in(std::int64_t cols) { return ceil_div(cols, kStepCols); }

void launch_rounding(const Gpu& gpu, const Queue& queue, const Tasks& tasks, std::int64_t steps,
                     const Format& format, ScaleRule rule, bool global_divides) {
  queue.launch(rounding_entry(tasks.table != nullptr), grid_for(gpu, steps, tasks.count), tasks,
               BlockQuantizer(format, rule, global_divides), minifloat_of(format.code)->largest());
}

}  // namespace

Member full_member_of(const Problem& problem) {
  const auto global = [](const auto& scaled) { return scaled ? scaled->global : GlobalScale{}; };
  return {member_of(problem),       global(problem.scaled_a),      global(problem.scaled_b),
          global(problem.scaled_d), problem.epilogue.device_alpha, problem.device_rows,
          problem.epilogue.c.dtype, problem.epilogue.bias.dtype,   nullptr};
}

Tasks task_of(const Problem& problem, const Route& route, std::byte* scratch) {
  Member member = full_member_of(problem);
  member.scratch = scratch;
  Tasks tasks{};
  fill_task(tasks.only, Pattern::of(problem), route, member);
  if (problem.norm) tasks.only.preparing.norm = *problem.norm;
  return tasks;
}

void launch_before_loop(const Gpu& gpu, const Queue& queue, const Pattern& pattern,
                        const Route& route, const Tasks& tasks, const Extent& extent) {
  if (route.restages) {
    const std::int64_t threads = std::max(extent.m, extent.n) * steps_in(extent.k);
    queue.launch(scaled_entries().restaging, grid_for(gpu, threads, tasks.count), tasks);
  }
  if (route.packs) {
    const std::int64_t warps = round_up(extent.n, kTile.rows) / 2;
    queue.launch(packing_entry(tasks.table != nullptr), grid_for(gpu, warps * kLanes, tasks.count),
                 tasks);
  }
  const std::int64_t steps = steps_in(round_up(extent.k, kTile.cols));
  if (route.prepares && pattern.a.scaled && !route.factors && !route.keeps_codes) {
    queue.launch(decoding_entry(tasks.table != nullptr),
                 grid_for(gpu, extent.m * steps, tasks.count), tasks);
  } else if (route.prepares) {
    const auto team = std::bit_ceil(std::min<std::size_t>(steps, kElementwiseThreads));
    queue.launch(preparing_entry(tasks.table != nullptr),
                 grid_for(gpu, extent.m * team, tasks.count), tasks);
  }
}

void launch_after_loop(const Gpu& gpu, const Queue& queue, const Pattern& pattern,
                       const Route& route, const Tasks& tasks, const Extent& extent) {
  if (route.finishes) {
    queue.launch(finishing_entry(tasks.table != nullptr),
                 grid_for(gpu, extent.m * ceil_div(extent.n, 2), tasks.count), tasks);
  }
  if (route.rounds) {
    launch_rounding(gpu, queue, tasks, extent.m * steps_in(extent.n), pattern.d.format,
                    ScaleRule::cutlass, pattern.d.global_divides);
  }
}

void launch_rounding(const Gpu& gpu, const Queue& queue, MatrixView from,
                     const MutableScaledView& to, ScaleRule rule) {
  Tasks tasks{};
  tasks.only.rounding = {from, to, nullptr};
  launch_rounding(gpu, queue, tasks, from.rows * steps_in(from.cols), to.format, rule,
                  to.global.divides);
}

void launch_global_scale(const Gpu& gpu, const Queue& queue, MatrixView matrix,
                         const Format& format, float* to) {
  // Up to here one block is quicker than two more launches.
  constexpr std::int64_t kStepsForOneBlock = 8 * kElementwiseThreads;
  const BlockQuantizer quantizer(format, ScaleRule::cutlass, false);
  const auto launch = [&](ScalePhase phase, std::int64_t threads) {
    queue.launch(global_scale_entry(), grid_for(gpu, threads), matrix, quantizer, to, phase);
  };
  const std::int64_t steps = matrix.rows * steps_in(matrix.cols);
  if (steps <= kStepsForOneBlock) return launch(ScalePhase::whole, 1);
  launch(ScalePhase::clear, 1);
  launch(ScalePhase::gather, steps);
  launch(ScalePhase::convert, 1);
}

}  // namespace nybble::cuda
