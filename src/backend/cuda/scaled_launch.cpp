#include "backend/cuda/scaled_launch.hpp"

#include <algorithm>
#include <limits>

#include "backend/cuda/built_schemes.hpp"
#include "backend/cuda/scaled_instruction.hpp"
#include "backend/cuda/task_launch.hpp"
#include "backend/problem.hpp"

namespace nybble::cuda {
namespace {

int instruction_of(const Pattern& pattern) {
  return scaled_instruction_for(pattern.a.format, pattern.b.format).value();
}

}  // namespace

ScaledEntries scaled_entries() {
  if constexpr (kBuiltScaledLoop) {
    return built_scaled_entries();
  } else {
    return {};
  }
}

bool load_scaled_loop() {
  const void* kernel = scaled_entries().loop;
  if (kernel == nullptr) return false;
  // Machine code for sm_120a does not run on sm_121, where that for sm_120 does.
  cudaFuncAttributes code{};
  if (cudaFuncGetAttributes(&code, kernel) != cudaSuccess) {
    cudaGetLastError();
    return false;
  }
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kScaledSharedBytes),
      "loading a kernel");
  return true;
}

std::optional<Route> scaled_route_of(const Gpu& gpu, const Problem& problem,
                                     const Options& options) {
  if (!problem.scaled_a) return std::nullopt;
  return scaled_route(gpu.capabilities(), Pattern::of(problem), spec_of_b(problem), problem.m(),
                      options.batch_invariant);
}

std::string scaled_loop_name(const Pattern& pattern) {
  const auto name_of = [](Code code) {
    if (code == Code::e2m1) return "e2m1";
    return code == Code::e4m3 ? "e4m3" : "e5m2";
  };
  const ScaledInstruction& form = kScaledInstructions.at(instruction_of(pattern));
  return concat("scaled-mma/", name_of(form.a), '_', name_of(form.b),
                form.scale == Scale::e4m3 ? "_ue4m3" : "_ue8m0");
}

void launch_scaled_loop(const Gpu& gpu, const Queue& queue, const Pattern& pattern,
                        const Route& route, const Tasks& tasks, const int* items,
                        std::int64_t most_items) {
  ScaledArguments args{.tasks = tasks,
                       .items = items,
                       .most_items = static_cast<int>(
                           std::min<std::int64_t>(most_items, std::numeric_limits<int>::max())),
                       .instruction = instruction_of(pattern),
                       .rounder = std::nullopt};
  if (const Storage& d = pattern.d; d.scaled && !route.rounds) {
    args.rounder = {BlockQuantizer(d.format, ScaleRule::cutlass, d.global_divides),
                    minifloat_of(d.format.code)->largest()};
  }
  const int blocks =
      items == nullptr ? args.most_items
                       : std::min(args.most_items, kMostWaves * gpu.capabilities().multiprocessors);
  queue.launch(scaled_entries().loop, {blocks, 1, kScaledThreads, kScaledSharedBytes}, args);
}

void run_scaled(const Gpu& gpu, Route route, const Problem& problem, const Options& options) {
  const CurrentDevice current(gpu.index());
  const Queue queue = gpu.queue(options.context);
  const Pattern pattern = Pattern::of(problem);
  const auto is_usable = [&](const std::optional<ScaledView>& view) {
    return view && has_usable_codes(*view, route.scaled_bits) && has_usable_scales(*view);
  };
  route.restages = !is_usable(problem.scaled_a) || !is_usable(problem.scaled_b);
  const Extent extent{problem.m(), problem.n(), problem.k()};
  const Workspace memory =
      gpu.workspace(TaskScratch(route, extent.m, ImageLayout(spec_of_b(problem))).size, options);

  const Tasks tasks = task_of(problem, route, memory.data);
  launch_before_loop(gpu, queue, pattern, route, tasks, extent);
  launch_scaled_loop(gpu, queue, pattern, route, tasks, nullptr,
                     kScaledItem.count(extent.m, extent.n));
  launch_after_loop(gpu, queue, pattern, route, tasks, extent);
}

}  // namespace nybble::cuda
