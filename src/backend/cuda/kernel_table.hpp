#pragma once

// How host code finds kernels. Schemes are compiled in batches, and a build may leave some out.

#include "backend/cuda/schemes.hpp"
#include "nybble/view.hpp"

namespace nybble::cuda {

/// One of a loop's kernels.
struct KernelKey {
  int scheme;
  DType type;
  int tokens;
  bool grouped;
};

/// True if this build holds the scheme's kernels for the loop.
bool is_built(Loop loop, int scheme);

/// The kernel for a scheme that is built, and a tile for which `has_kernel` holds.
const void* kernel_for(Loop loop, const KernelKey& key);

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

/// Defined by the loop's source, once for each batch. Null if another batch has the scheme.
template <Loop kLoop, int kBatch>
const void* batch_kernel(const KernelKey& key);

}  // namespace nybble::cuda
