#pragma once

// Arithmetic on addresses, for the host and for kernels.

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define NYBBLE_ANYWHERE __host__ __device__ __forceinline__
#else
#define NYBBLE_ANYWHERE inline
#endif

namespace nybble::cuda {

template <class T>
NYBBLE_ANYWHERE const T* array_at(const std::byte* memory, std::int64_t position) {
  return reinterpret_cast<const T*>(memory + position);
}

template <class T>
NYBBLE_ANYWHERE T* array_at(std::byte* memory, std::int64_t position) {
  return reinterpret_cast<T*>(memory + position);
}

NYBBLE_ANYWHERE bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

}  // namespace nybble::cuda
