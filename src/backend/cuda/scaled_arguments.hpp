#pragma once

// What the host hands to the block-scaled loop.

#include <optional>

#include "backend/cuda/task.hpp"
#include "format/block_quantizer.hpp"

namespace nybble::cuda {

struct Rounder {
  BlockQuantizer quantizer;
  float top;  ///< The largest value of a code.
};

struct ScaledArguments {
  Tasks tasks;
  const int* items;  ///< How many each task of a table has.
  int most_items;
  int instruction;                 ///< In `kScaledInstructions`.
  std::optional<Rounder> rounder;  ///< If the loop writes codes and scales.
};

struct ScaledEntries {
  const void* loop;
  const void* restaging;
};

/// Defined by the kernels' source, if that is built.
ScaledEntries built_scaled_entries();

}  // namespace nybble::cuda
