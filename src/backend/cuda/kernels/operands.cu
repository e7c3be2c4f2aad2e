// The kernels of a `Task` that run before and after its main loop.

#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/kernels/packing.cuh"
#include "backend/cuda/kernels/preparing.cuh"
#include "backend/cuda/kernels/rounding.cuh"

namespace nybble::cuda {
namespace {

/// A group's grid suits its largest member. Starting on a task costs a block as much as some turns.
template <bool kTable>
constexpr int kLeastTurns = kTable ? 8 : 1;

/// Calls `work` with one part of each task that falls to this row of the grid. A single task is
/// read from the kernel's parameters, which leaves registers for more threads.
template <bool kTable, auto kPart, class Work>
NYBBLE_DEVICE void for_each_task(const Tasks& tasks, Work work) {
  start_before_main_loop();
  if constexpr (kTable) {
#pragma unroll 1
    for (int i = static_cast<int>(blockIdx.y); i < tasks.count; i += static_cast<int>(gridDim.y)) {
      const auto part = tasks.table[i].*kPart;
      work(part);
    }
  } else {
    work(tasks.only.*kPart);
  }
}

template <bool kTable>
__global__ __launch_bounds__(kElementwiseThreads,
                             kTable ? 1
                                    : 2) void packing_kernel(const __grid_constant__ Tasks tasks) {
  for_each_task<kTable, &Task::packing>(tasks, [](const Packing& args) { pack(args); });
}

template <bool kTable>
__global__ __launch_bounds__(kElementwiseThreads, kTable ? 2 : 3) void preparing_kernel(
    const __grid_constant__ Tasks tasks) {
  for_each_task<kTable, &Task::preparing>(tasks, [](const Preparing& args) {
    if constexpr (kTable) {
      // No member of a group has these. Now the compiler knows, and needs no registers for them.
      Preparing member = args;
      member.norm = {};
      member.keeps_codes = false;
      prepare(member);
    } else {
      prepare(args);
    }
  });
}

template <bool kTable>
__global__ __launch_bounds__(kElementwiseThreads,
                             4) void decoding_kernel(const __grid_constant__ Tasks tasks) {
  for_each_task<kTable, &Task::preparing>(
      tasks, [](const Preparing& args) { decode(args, kLeastTurns<kTable>); });
}

NYBBLE_DEVICE void finish(const Finishing& args) {
  const Writer writer(args.out);
  const int pairs = ceil_div(args.out.rows, 2);
#pragma unroll 1
  for (std::int64_t i = grid_thread(); i < std::int64_t{writer.tokens()} * pairs;
       i += grid_threads()) {
    const int token = static_cast<int>(i / pairs);
    const int row = 2 * static_cast<int>(i % pairs);
    const float* sums =
        static_cast<const float*>(args.sums.data) + (token * args.sums.stride) + row;
    const float2 pair = {sums[0], row + 1 < args.out.rows ? sums[1] : 0};
    writer.write(token, row, pair * (args.factors != nullptr ? args.factors[token] : 1));
  }
}

template <bool kTable>
__global__ __launch_bounds__(kElementwiseThreads) void finishing_kernel(
    const __grid_constant__ Tasks tasks) {
  for_each_task<kTable, &Task::finishing>(tasks, [](const Finishing& args) { finish(args); });
}

template <bool kTable>
__global__ __launch_bounds__(kElementwiseThreads, kTable ? 3 : 4) void rounding_kernel(
    const __grid_constant__ Tasks tasks, const BlockQuantizer quantizer, const float top) {
  for_each_task<kTable, &Task::rounding>(tasks, [&](const Rounding& args) {
    round_to_codes(args, quantizer, top, kLeastTurns<kTable>);
  });
}

/// A grid of one block does it all. A larger one has no workspace but the result, and so runs
/// between a launch that clears that and one that converts it.
__global__ __launch_bounds__(kElementwiseThreads) void global_scale_kernel(
    const MatrixView matrix, const BlockQuantizer quantizer, float* const to,
    const ScalePhase phase) {
  release_next_kernel();
  await_previous_kernel();
  auto* bits = reinterpret_cast<std::uint32_t*>(to);
  const bool reads = phase == ScalePhase::whole || phase == ScalePhase::gather;
  const std::uint32_t largest = reads ? largest_finite(matrix) : 0;
  if (thread_index() != 0) return;
  switch (phase) {
    case ScalePhase::whole: *to = quantizer.global_scale(largest); break;
    case ScalePhase::clear: *bits = 0; break;
    case ScalePhase::gather: atomicMax(bits, largest); break;
    case ScalePhase::convert: *to = quantizer.global_scale(*bits); break;
  }
}

}  // namespace

const void* packing_entry(bool table) {
  return entry_of(table ? &packing_kernel<true> : &packing_kernel<false>);
}
const void* preparing_entry(bool table) {
  return entry_of(table ? &preparing_kernel<true> : &preparing_kernel<false>);
}
const void* decoding_entry(bool table) {
  return entry_of(table ? &decoding_kernel<true> : &decoding_kernel<false>);
}
const void* finishing_entry(bool table) {
  return entry_of(table ? &finishing_kernel<true> : &finishing_kernel<false>);
}
const void* rounding_entry(bool table) {
  return entry_of(table ? &rounding_kernel<true> : &rounding_kernel<false>);
}
const void* global_scale_entry() { return entry_of(&global_scale_kernel); }

}  // namespace nybble::cuda
