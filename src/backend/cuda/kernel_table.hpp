#pragma once

// How host code finds kernels. Each scheme's kernels are compiled apart, and a build may leave
// some out.

#include "backend/cuda/schemes.hpp"
#include "nybble/view.hpp"

namespace nybble::cuda {

/// True if this build holds the scheme's kernels for the loop.
bool is_built(Loop loop, int scheme);

/// The kernel for a scheme that is built, and a tile for which `has_kernel` holds.
const void* kernel_for(Loop loop, int scheme, DType type, int tokens, bool grouped);

const void* plain_entry(int scheme, bool grouped);
const void* staging_entry();
const void* quantizing_entry();
const void* reduction_entry();
const void* packing_entry(bool table);
const void* preparing_entry(bool table);
const void* decoding_entry(bool table);
const void* finishing_entry(bool table);
const void* rounding_entry(bool table);
const void* global_scale_entry();
const void* tabulating_entry();
const void* clearing_entry();
const void* sorting_entry();
const void* combining_entry();

/// Defined by the loop's source, once for each scheme.
template <Loop kLoop, int kScheme>
const void* scheme_kernel(DType type, int tokens, bool grouped);

}  // namespace nybble::cuda
