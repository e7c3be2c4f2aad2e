#pragma once

// Instructions that every tensor-core GPU has, or that do nothing where they are missing.
// tests/emulator holds a second body for each function here.

#include <cstddef>
#include <cstdint>

#include "backend/cuda/kernels/basics.cuh"

namespace nybble::cuda {

/// What the runtime knows a kernel by.
template <class... Parameters>
const void* entry_of(void (*kernel)(Parameters...)) {
  return reinterpret_cast<const void*>(kernel);
}

/// Declares the shared memory that the launch asked for. A function would change the machine code.
#define NYBBLE_DYNAMIC_SHARED(name, alignment) \
  extern __shared__ __align__(alignment) std::byte name[]  // NOLINT(bugprone-macro-parentheses)

/// As `round_pair`, but what would overflow becomes the largest finite value.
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
template <class T>
NYBBLE_DEVICE void store_if(bool condition, T* address, T value) {
#define NYBBLE_STORE(type, constraint, bits)                                 \
  asm volatile("{ .reg .pred on; setp.ne.b32 on, %0, 0; @on st.global." type \
               " [%1], %2; }" ::"r"(static_cast<int>(condition)),            \
               "l"(address), constraint(bits)                                \
               : "memory")
  if constexpr (sizeof value == 2) NYBBLE_STORE("b16", "h", value);
  if constexpr (sizeof value == 4) NYBBLE_STORE("b32", "r", value);
  if constexpr (sizeof value == 8) NYBBLE_STORE("b64", "l", bits_as<std::uint64_t>(value));
#undef NYBBLE_STORE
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
