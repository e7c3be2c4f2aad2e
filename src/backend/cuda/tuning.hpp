#pragma once

#include <vector>

#include "backend/cuda/gpu.hpp"
#include "nybble/tuning.hpp"

namespace nybble::cuda {

/// Finds the winners and adds them to the GPU's cache. The names in the result are the plans'.
std::vector<TuningResult> tune(const Gpu& gpu, const TuningRequest& request);

}  // namespace nybble::cuda
