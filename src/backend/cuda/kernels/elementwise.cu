// The small kernels that run before or after a main loop.

#include <limits>

#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/kernels/epilogue.cuh"

namespace nybble::cuda {
namespace {

/// Gathers, converts and pads A. A block's threads take neighbouring columns.
__global__ __launch_bounds__(kElementwiseThreads) void staging_kernel(
    const __grid_constant__ Staging args) {
  start_before_main_loop();
  const int col = (static_cast<int>(blockIdx.x) * kElementwiseThreads) + thread_index();
  if (col * args.parts >= args.to.cols) return;
  int source = col < args.stored_cols ? col : -1;
  if (args.permutation != nullptr && source >= 0) source = args.permutation[col];
#pragma unroll 4
  for (std::int64_t token = blockIdx.y; token < args.to.rows; token += gridDim.y) {
    float value = source >= 0 ? load_element(args.from.data, args.from.dtype,
                                             (token * args.from.stride) + source)
                              : 0;
    std::int64_t at =
        (token * args.to.stride) + col + (col / kTile.cols * (args.parts - 1) * kTile.cols);
    for (int part = 1; part < args.parts; ++part, at += kTile.cols) {
      // Cut rather than rounded, which could overflow. An infinity waits for the last part.
      const float head = isfinite(value) ? __uint_as_float(__float_as_uint(value) & 0xFFFF0000) : 0;
      store_element(args.to.data, args.to.dtype, at, head);
      value -= head;
    }
    store_element(args.to.data, args.to.dtype, at, value);
  }
}

/// Adds up what the mma loop's splits left in the workspace, and writes D.
__global__ __launch_bounds__(kElementwiseThreads) void reduction_kernel(
    const __grid_constant__ Arguments args) {
  release_next_kernel();
  await_previous_kernel();
  const int strip =
      static_cast<int>((blockIdx.x * kElementwiseThreads / kLanes) + (threadIdx.x / kLanes));
  if (strip * kStripRows >= args.out.rows) return;
  const int octet = static_cast<int>(blockIdx.y);
  const Writer writer(args.out);
  float4 total[1];
  add_up(split_sums(args, strip, octet), args.tiling.splits, total);
  writer.write_units(writer.target(8 * octet, strip), total);
}

/// A token's activations for one step.
struct Step {
  float2 pairs[kStepCols / 2];

  NYBBLE_DEVICE Step(const std::byte* row, int index, DType type) {
    const uint4 halves[] = {read<uint4>(row + (index * 32)), read<uint4>(row + (index * 32) + 16)};
    std::uint32_t words[kStepCols / 2];
    memcpy(words, halves, sizeof words);
#pragma unroll
    for (int i = 0; i < kStepCols / 2; ++i) pairs[i] = widen_pair(type, words[i]);
  }
};

NYBBLE_DEVICE std::uint32_t round_to_fp8(float2 low, float2 high) {
  std::uint32_t result = 0;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(result)
      : "f"(low.x), "f"(low.y), "f"(high.x), "f"(high.y));
#else
  __trap();  // Only Hopper's plans ask for it.
#endif
  return result;
}

/// A block rounds one token to fp8, with its largest magnitude at the top of the range. Within a
/// step, columns take the order in which `narrow_to_fp8` leaves the weights.
__global__ __launch_bounds__(kElementwiseThreads) void quantizing_kernel(
    const __grid_constant__ Quantizing args) {
  constexpr float kLargestFp8 = 448;
  __shared__ float maxima[kElementwiseThreads / kLanes];
  start_before_main_loop();
  const std::int64_t token = blockIdx.x;
  const std::byte* row = args.from.data + (token * args.from.pitch);
  const int steps = static_cast<int>(args.from.row_bytes / (2 * kStepCols));

  float largest = std::numeric_limits<float>::min();
#pragma unroll 2
  for (int index = thread_index(); index < steps; index += kElementwiseThreads) {
    const Step step(row, index, args.type);
    for (const float2 pair : step.pairs)
      largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
  }
  for (int other = 1; other < kLanes; other *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, other));
  if (lane_index() == 0) maxima[thread_index() / kLanes] = largest;
  __syncthreads();
  for (const float maximum : maxima) largest = fmaxf(largest, maximum);
  if (thread_index() == 0) args.scales[token] = largest / kLargestFp8;

  const float inverse = 1 / largest;
  auto* to = reinterpret_cast<uint4*>(args.to + (token * args.padded_cols));
#pragma unroll 2
  for (int index = thread_index(); index < args.padded_cols / kStepCols;
       index += kElementwiseThreads) {
    uint4 codes = {};
    if (index < steps) {
      const Step step(row, index, args.type);
      const auto word = [&](int i) {
        return round_to_fp8(step.pairs[i] * inverse * kLargestFp8,
                            step.pairs[i + 4] * inverse * kLargestFp8);
      };
      codes = {word(0), word(1), word(2), word(3)};
    }
    to[index] = codes;
  }
}

}  // namespace

const void* staging_entry() { return entry_of(&staging_kernel); }
const void* reduction_entry() { return entry_of(&reduction_kernel); }
const void* quantizing_entry() { return entry_of(&quantizing_kernel); }

}  // namespace nybble::cuda
