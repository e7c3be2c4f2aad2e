#pragma once

#include <string>

#include "backend/cuda/built_schemes.hpp"
#include "nybble/matmul.hpp"
#include "support/environment.hpp"

namespace nybble::test {

/// Whether the device under test is due to run the block-scaled loop, or its model.
inline bool has_scaled_loop() {
  return cuda::kBuiltScaledLoop && device_info(test_device()).path.starts_with("sm_12");
}

inline bool takes_scaled_loop(const Problem& problem, const Options& options = {}) {
  return kernel_name(problem, options).contains("/scaled-mma/");
}

}  // namespace nybble::test
