// The main loop for block-scaled operands on Blackwell GeForce: one kernel, for every form of the
// instruction, for one product and for a group.

#include "backend/cuda/kernels/items.cuh"
#include "backend/cuda/kernels/scaled_epilogue.cuh"

namespace nybble::cuda {
namespace {

constexpr int kForms = kScaledInstructions.size();

NYBBLE_DEVICE const Task& task_of(const Tasks& tasks, int index) {
  return tasks.table != nullptr ? tasks.table[index] : tasks.only;
}

/// Items go across a band of tokens at a time, so that a wave of them shares A and B in L2.
NYBBLE_DEVICE Corner corner_of(const ScaledOperands& operands, int item) {
  constexpr int kBandTiles = 16;
  const auto token_tiles = static_cast<int>(ceil_div(operands.a.given.rows, kScaledItem.tokens));
  const auto row_tiles = static_cast<int>(ceil_div(operands.b.given.rows, kScaledItem.rows));
  const int first = item / row_tiles / kBandTiles * kBandTiles;
  const int height = min(kBandTiles, token_tiles - first);
  const int index = item - (first * row_tiles);
  return {(first + (index % height)) * kScaledItem.tokens, index / height * kScaledItem.rows};
}

__global__ __launch_bounds__(kScaledThreads, 1) void scaled_mma_kernel(
    const __grid_constant__ ScaledArguments args) {
  NYBBLE_DYNAMIC_SHARED(shared, 128);
  const int warp = warp_index();
  await_previous_kernel();
  release_next_kernel();
  const auto count_of = [&](int member) {
    return args.items != nullptr ? args.items[member] : args.most_items;
  };
  ItemFinder finder;
#pragma unroll 1
  for (unsigned number = blockIdx.x; number < static_cast<unsigned>(args.most_items);
       number += gridDim.x) {
    const ItemPlace place = finder.find(static_cast<int>(number), args.tasks.count, count_of);
    if (place.member < 0) return;
    const Task& task = task_of(args.tasks, place.member);
    const Corner item = corner_of(task.scaled, place.index);

    WarpSums sums(warp);
    unrolled<kForms>([&](auto index) {
      constexpr ScaledInstruction kForm = kScaledInstructions[decltype(index)::value];
      if (args.instruction == decltype(index)::value)
        ScaledRing<kForm>(task.scaled, item, shared).multiply(sums);
    });
    __syncthreads();  // The sums take the ring's place.
    const SharedSums shared_sums(shared);
    shared_sums.put(sums);
    __syncthreads();
    write_item(args, task, item, shared_sums);
    __syncthreads();
  }
}

__global__ __launch_bounds__(kElementwiseThreads,
                             2) void restaging_kernel(const __grid_constant__ Tasks tasks) {
  release_next_kernel();
  await_previous_kernel();
#pragma unroll 1
  for (int i = static_cast<int>(blockIdx.y); i < tasks.count; i += static_cast<int>(gridDim.y)) {
    const ScaledOperands& operands = task_of(tasks, i).scaled;
#pragma unroll 1
    for (int side = 0; side < 2; ++side)
      restage(ScaledOperand(side == 0 ? operands.a : operands.b));
  }
}

}  // namespace

ScaledEntries built_scaled_entries() {
  return {entry_of(&scaled_mma_kernel), entry_of(&restaging_kernel)};
}

}  // namespace nybble::cuda
