#pragma once

// Instructions that every tensor-core GPU has, or that do nothing where they are missing.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "nybble/view.hpp"

#define NYBBLE_DEVICE __device__ __forceinline__

namespace nybble::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

/// Calls `body` with each index below `kCount` as a compile-time constant.
template <int kCount, class Body>
NYBBLE_DEVICE void unrolled(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

template <class To, class From>
NYBBLE_DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

template <class T>
NYBBLE_DEVICE T read(const std::byte* address) {
  return *reinterpret_cast<const T*>(address);
}

NYBBLE_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
NYBBLE_DEVICE int block_threads() { return static_cast<int>(blockDim.x); }
NYBBLE_DEVICE int lane_index() { return thread_index() % 32; }
/// The shuffle tells the compiler that all lanes agree, so what follows from it is computed once.
NYBBLE_DEVICE int warp_index() { return __shfl_sync(kAllLanes, thread_index() / 32, 0); }

NYBBLE_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Two 16-bit floats in a register.
template <DType kType>
using Pair = std::conditional_t<kType == DType::f16, __half2, __nv_bfloat162>;

template <DType kType>
NYBBLE_DEVICE Pair<kType> round_pair(float2 values) {
  if constexpr (kType == DType::f16) {
    return __float22half2_rn(values);
  } else {
    return __float22bfloat162_rn(values);
  }
}

/// The same, but what would overflow becomes the largest finite value.
template <DType kType>
NYBBLE_DEVICE Pair<kType> round_pair_finite(float2 values) {
  std::uint32_t both = 0;
  if constexpr (kType == DType::f16) {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(values.x), "f"(values.y));
  } else {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(values.x), "f"(values.y));
  }
  return bits_as<Pair<kType>>(both);
}

/// (value & mask) | rest. Given two constants, the compiler would take two instructions.
NYBBLE_DEVICE std::uint32_t and_or(std::uint32_t value, std::uint32_t mask, std::uint32_t rest) {
  std::uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(rest));
  return result;
}

/// Each nibble of `selector` names a byte of `value`, or with 4 a zero.
NYBBLE_DEVICE std::uint32_t permute_bytes(std::uint32_t value, std::uint32_t selector) {
  std::uint32_t result = 0;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(value), "r"(selector));
  return result;
}

/// Lets the next kernel in the stream start its prologue.
NYBBLE_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Until this returns, the previous kernel may still write anything, the weights included. So
/// global memory is neither read nor written before it; prefetching into L2, which is coherent, is
/// safe. For the same reason no pointer is `__restrict__`: such loads may be moved above it.
NYBBLE_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

NYBBLE_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Has a warp ask L2 for `bytes`, a multiple of 16.
NYBBLE_DEVICE void prefetch_range(const std::byte* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (lane_index() == 0 && bytes > 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
  }
#else
  for (int at = lane_index() * 128; at < bytes; at += 32 * 128) prefetch_line(start + at);
#endif
}

/// A predicated store. The compiler would branch around it, and its address's arithmetic.
NYBBLE_DEVICE void store_if(bool condition, std::uint32_t* address, std::uint32_t value) {
  asm volatile("{ .reg .pred on; setp.ne.b32 on, %0, 0; @on st.global.b32 [%1], %2; }" ::"r"(
                   static_cast<int>(condition)),
               "l"(address), "r"(value)
               : "memory");
}

/// A barrier for some of the block's warps. Barrier 0 is `__syncthreads`.
NYBBLE_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

NYBBLE_DEVICE void signal_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// Takes no cache policy: with one, ptxas 13.0 emits uniform registers that it never wrote.
NYBBLE_DEVICE void copy_16_async(std::uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

/// Reads `bytes` of the 16, and fills the rest with zeros.
NYBBLE_DEVICE void copy_up_to_16_async(std::uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

NYBBLE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `pending` of this thread's groups of copies are under way.
template <int kMost>
NYBBLE_DEVICE void await_copies(int pending) {
  if constexpr (kMost > 0) {
    if (pending < kMost) return await_copies<kMost - 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
}

/// Four 8x8 matrices of 16-bit elements; lanes 8i to 8i+7 name the rows of matrix i.
NYBBLE_DEVICE uint4 load_matrices(std::uint32_t row_address) {
  uint4 result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w)
               : "r"(row_address)
               : "memory");
  return result;
}

/// A lane's share of 16 x 16 weights, as the A operand.
struct Fragment {
  std::uint32_t regs[4];
};

/// sums[16 rows, 8 tokens] += weights * activations.
template <DType kType>
NYBBLE_DEVICE void mma(float* sums, const Fragment& weights, std::uint32_t x_low,
                       std::uint32_t x_high) {
#define NYBBLE_MMA(type)                                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                    \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                              \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
      : "r"(weights.regs[0]), "r"(weights.regs[1]), "r"(weights.regs[2]), "r"(weights.regs[3]), \
        "r"(x_low), "r"(x_high))
  if constexpr (kType == DType::f16) {
    NYBBLE_MMA("f16");
  } else {
    NYBBLE_MMA("bf16");
  }
#undef NYBBLE_MMA
}

}  // namespace nybble::cuda
