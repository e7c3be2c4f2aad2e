#pragma once

// A main loop's source is compiled once for each batch of schemes, which NYBBLE_BATCH numbers.

#include "backend/cuda/arguments.hpp"
#include "backend/cuda/built_schemes.hpp"
#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/kernels/ptx.cuh"

namespace nybble::cuda {

template <int kScheme, DType kType, KernelShape kShape>
struct Variant {};

/// Instantiates all of a scheme's kernels for a loop, and returns the one asked for.
/// `kernel_of` takes a `Variant` to its kernel.
template <Loop kLoop, int kScheme, int kNumber = 0, class KernelOf>
const void* find_in_scheme(const KernelKey& key, KernelOf kernel_of) {
  constexpr KernelShape kShape{kLoop, kTokenTiles[kNumber / 2], kNumber % 2 != 0};
  if constexpr (has_kernel(kLoop, kSchemes[kScheme].scheme, kShape.tokens, kShape.grouped)) {
    if constexpr (kNumber == 0 && kSchemes[kScheme].scheme.code != Code::table) {
      if (key.type == DType::f32)
        return entry_of(kernel_of(Variant<kScheme, DType::f32, kShape>{}));
    }
    // Weights reach fp8 by way of f16, whatever A was.
    constexpr DType kOther = kShape.uses_fp8() ? DType::f16 : DType::bf16;
    if (key.tokens == kShape.tokens && key.grouped == kShape.grouped) {
      return entry_of(key.type == DType::f16 ? kernel_of(Variant<kScheme, DType::f16, kShape>{})
                                             : kernel_of(Variant<kScheme, kOther, kShape>{}));
    }
  }
  if constexpr (kNumber + 1 < 2 * kTokenTiles.size())
    return find_in_scheme<kLoop, kScheme, kNumber + 1>(key, kernel_of);
  return nullptr;
}

/// The same for every scheme of this batch.
template <Loop kLoop, std::size_t kBuilt = NYBBLE_BATCH, class KernelOf>
const void* find_in_batch(const KernelKey& key, KernelOf kernel_of) {
  constexpr int kScheme = scheme_index(kBuiltSchemes[kBuilt]);
  if (key.scheme == kScheme) return find_in_scheme<kLoop, kScheme>(key, kernel_of);
  if constexpr (kBuilt + kBatches < kBuiltSchemes.size())
    return find_in_batch<kLoop, kBuilt + kBatches>(key, kernel_of);
  return nullptr;
}

}  // namespace nybble::cuda
