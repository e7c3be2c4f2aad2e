#pragma once

// A main loop's source is compiled once for each scheme, which NYBBLE_SCHEME names.

#include "backend/cuda/arguments.hpp"
#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/kernels/ptx.cuh"

namespace nybble::cuda {

constexpr int kCompiledScheme = scheme_index(NYBBLE_SCHEME);

template <DType kType, KernelShape kShape>
struct Variant {};

/// Instantiates all of the scheme's kernels for a loop, and returns the one asked for.
/// `kernel_of` takes a `Variant` to its kernel.
template <Loop kLoop, int kNumber = 0, class KernelOf>
const void* find_kernel(DType type, int tokens, bool grouped, KernelOf kernel_of) {
  constexpr KernelShape kShape{kLoop, kTokenTiles[kNumber / 2], kNumber % 2 != 0};
  if constexpr (has_kernel(kLoop, kSchemes[kCompiledScheme].scheme, kShape.tokens,
                           kShape.grouped)) {
    if constexpr (kNumber == 0 && kSchemes[kCompiledScheme].scheme.code != Code::table) {
      if (type == DType::f32) return entry_of(kernel_of(Variant<DType::f32, kShape>{}));
    }
    // Weights reach fp8 by way of f16, whatever A was.
    constexpr DType kOther = kShape.uses_fp8() ? DType::f16 : DType::bf16;
    if (tokens == kShape.tokens && grouped == kShape.grouped) {
      return entry_of(type == DType::f16 ? kernel_of(Variant<DType::f16, kShape>{})
                                         : kernel_of(Variant<kOther, kShape>{}));
    }
  }
  if constexpr (kNumber + 1 < 2 * kTokenTiles.size())
    return find_kernel<kLoop, kNumber + 1>(type, tokens, grouped, kernel_of);
  return nullptr;
}

}  // namespace nybble::cuda
