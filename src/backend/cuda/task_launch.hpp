#pragma once

// Queues the kernels that run before and after a main loop.

#include <cstdint>

#include "backend/cuda/gpu.hpp"
#include "backend/cuda/task.hpp"

namespace nybble::cuda {

/// Without its scratch memory.
Member full_member_of(const Problem& problem);

/// The task of one problem, with `TaskScratch::size` bytes of `scratch`.
Tasks task_of(const Problem& problem, const Route& route, std::byte* scratch);

/// The largest of some tasks' sizes.
struct Extent {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;  ///< As B stores it.
};

void launch_before_loop(const Gpu& gpu, const Queue& queue, const Pattern& pattern,
                        const Route& route, const Tasks& tasks, const Extent& extent);
void launch_after_loop(const Gpu& gpu, const Queue& queue, const Pattern& pattern,
                       const Route& route, const Tasks& tasks, const Extent& extent);

void launch_rounding(const Gpu& gpu, const Queue& queue, MatrixView from,
                     const MutableScaledView& to, ScaleRule rule);
void launch_global_scale(const Gpu& gpu, const Queue& queue, MatrixView matrix,
                         const Format& format, float* to);

}  // namespace nybble::cuda
