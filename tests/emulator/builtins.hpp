#pragma once

// What nvcc gives every kernel without being asked. The toolkit's own headers supply the vector
// types, and the small floats with their conversions.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <math.h>  // NOLINT(modernize-deprecated-headers): kernels use the global names.
#include <vector_functions.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <type_traits>
#include <utility>

#include "emulator/instructions.hpp"
#include "emulator/threads.hpp"

// NOLINTBEGIN(readability-identifier-naming)

#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#undef __shared__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
// Newer instructions are either in a header that has a stand-in, or have a portable alternative.
#define __CUDA_ARCH__ 800

// Threads.

inline void __syncthreads() {
  nybble::emulator::wait_at_barrier(0, nybble::emulator::kEveryThread);
}
inline int __syncthreads_count(bool vote) {
  return nybble::emulator::wait_at_barrier(0, nybble::emulator::kEveryThread, vote);
}
inline bool __syncthreads_or(bool vote) { return __syncthreads_count(vote) != 0; }
inline void __syncwarp(unsigned mask = nybble::emulator::kWholeWarp) {
  nybble::emulator::join_warp(mask, [](void* const* /*lanes*/) {}, nullptr);
}
inline void __threadfence() {}
inline void __nanosleep(unsigned /*time*/) { nybble::emulator::yield(); }
[[noreturn]] inline void __trap() { nybble::emulator::fault("trap"); }

inline std::size_t __cvta_generic_to_shared(const void* pointer) {
  return nybble::emulator::shared_address(pointer);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  std::uint64_t bits = 0;
  static_assert(sizeof value <= sizeof bits);
  std::memcpy(&bits, &value, sizeof value);
  const int first = nybble::emulator::lane() & -width;
  bits = nybble::emulator::shuffle(mask, bits, first + (source & (width - 1)));
  std::memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = 32) {
  return __shfl_sync(mask, value, nybble::emulator::lane() ^ flipped, width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  const int own = nybble::emulator::lane() % width;
  return __shfl_sync(mask, value, own >= distance ? own - distance : own, width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  const int own = nybble::emulator::lane() % width;
  return __shfl_sync(mask, value, own + distance < width ? own + distance : own, width);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  return nybble::emulator::ballot(mask, vote);
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }
inline unsigned __match_any_sync(unsigned mask, std::uint64_t value) {
  return nybble::emulator::match(mask, value);
}

// Integers. Mixed signs compare as unsigned, as in CUDA.

template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) {
  using Both = std::common_type_t<A, B>;
  return static_cast<Both>(b) < static_cast<Both>(a) ? static_cast<Both>(b) : static_cast<Both>(a);
}
template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) {
  using Both = std::common_type_t<A, B>;
  return static_cast<Both>(a) < static_cast<Both>(b) ? static_cast<Both>(b) : static_cast<Both>(a);
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline int __ffs(unsigned bits) { return bits != 0 ? std::countr_zero(bits) + 1 : 0; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  return nybble::emulator::permute(low, high, selector & 0x7777);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((((std::uint64_t{high} << 32) | low) << (shift % 32)) >> 32);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>(((std::uint64_t{high} << 32) | low) >> (shift % 32));
}

// Only one thread runs at a time.
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address + value);
}
template <class T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, max(*address, value));
}
template <class T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address | value);
}

// Floats. glibc declares a `__expf` that it does not export.

#define __expf expf
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126F ? a * 0 : a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float normcdff(float x) { return erfcf(-x / std::numbers::sqrt2_v<float>) / 2; }

// A product of two halves is exact in a double, and the sum as good as exact.
inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  const auto one = [](float x, float y, float z) { return __double2half((double{x} * y) + z); };
  return {one(a.x, b.x, c.x), one(a.y, b.y, c.y)};
}
inline __nv_bfloat162 __hfma2(__nv_bfloat162 a, __nv_bfloat162 b, __nv_bfloat162 c) {
  const auto one = [](float x, float y, float z) { return __double2bfloat16((double{x} * y) + z); };
  return {one(a.x, b.x, c.x), one(a.y, b.y, c.y)};
}

// NOLINTEND(readability-identifier-naming)
