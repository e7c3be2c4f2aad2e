#pragma once

// Stands in for the kernels' header of this name, which says what each function does.

#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>

#include "backend/cuda/kernels/basics.cuh"
#include "emulator/instructions.hpp"
#include "emulator/threads.hpp"

namespace nybble::cuda {

template <class... Parameters>
const void* entry_of(void (*kernel)(Parameters...)) {
  static constexpr std::array<std::size_t, sizeof...(Parameters)> kSizes = {sizeof(Parameters)...};
  const auto call = [](void (*function)(), void* const* addresses) {
    [[maybe_unused]] const auto next = [&]<class T>(T* /*type*/) {
      std::array<std::byte, sizeof(T)> bytes;
      std::memcpy(bytes.data(), *addresses++, sizeof(T));
      return std::bit_cast<T>(bytes);
    };
    // Braces evaluate from left to right.
    std::apply(reinterpret_cast<void (*)(Parameters...)>(function),
               std::tuple<Parameters...>{next(static_cast<Parameters*>(nullptr))...});
  };
  return emulator::register_kernel({reinterpret_cast<void (*)()>(kernel), call, kSizes});
}

#define NYBBLE_DYNAMIC_SHARED(name, alignment) \
  std::byte* const name = emulator::shared_memory().data()

template <DType kType>
Pair<kType> round_pair_finite(float2 values) {
  constexpr float kLargest = kType == DType::f16 ? 0x1.FFCp15F : 0x1.FEp127F;
  const auto finite = [](float x) { return fabsf(x) > kLargest ? copysignf(kLargest, x) : x; };
  return round_pair<kType>({finite(values.x), finite(values.y)});
}

inline std::uint32_t and_or(std::uint32_t value, std::uint32_t mask, std::uint32_t rest) {
  return (value & mask) | rest;
}

inline std::uint32_t permute_bytes(std::uint32_t value, std::uint32_t selector) {
  return emulator::permute(value, 0, selector);
}

inline void release_next_kernel() {}
using emulator::await_previous_kernel;

inline void prefetch_line(const void* /*address*/) {}

inline void prefetch_range(const std::byte* start, int bytes) {
  if (bytes > 0 && (reinterpret_cast<std::uintptr_t>(start) | bytes) % 16 != 0)
    emulator::fault("misaligned prefetch of %d bytes", bytes);
}

template <class T>
void store_if(bool condition, T* address, T value) {
  if (condition) *address = value;
}

inline void sync_threads(int barrier, int threads) { emulator::wait_at_barrier(barrier, threads); }

inline void signal_threads(int barrier, int threads) {
  emulator::arrive_at_barrier(barrier, threads);
}

inline void copy_16_async(std::uint32_t to, const void* from) {
  emulator::copy_async(to, from, 16, 16);
}

inline void copy_up_to_16_async(std::uint32_t to, const void* from, int bytes) {
  emulator::copy_async(to, from, 16, bytes);
}

using emulator::commit_copies;

template <int kMost>
void await_copies(int pending) {
  emulator::finish_copies(min(max(pending, 0), kMost));
}

using emulator::load_matrices;

template <DType kType>
void mma(float* sums, const Fragment& weights, std::uint32_t x_low, std::uint32_t x_high) {
  emulator::mma(kType == DType::f16 ? emulator::Half::f16 : emulator::Half::bf16, sums,
                weights.regs, {x_low, x_high});
}

}  // namespace nybble::cuda
