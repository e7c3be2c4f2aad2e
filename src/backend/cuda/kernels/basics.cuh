#pragma once

// What every kernel uses, in plain CUDA.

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
/// For a value on which a warp's lanes agree. The shuffle tells the compiler so, and makes it keep
/// the value in a register: it would otherwise work it out anew in every turn of a loop.
template <class T>
NYBBLE_DEVICE T kept(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}
NYBBLE_DEVICE int warp_index() { return kept(thread_index() / 32); }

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

/// A lane's share of 16 x 16 weights, as the A operand.
struct Fragment {
  std::uint32_t regs[4];
};

}  // namespace nybble::cuda
