#pragma once

// Runs the fp8 loop.

#include <string_view>

#include "backend/cuda/gpu.hpp"

namespace nybble::cuda {

inline constexpr std::string_view kFp8LoopName = "fp8-wgmma/e4m3_e4m3";

/// Allows the loop its shared memory. False if the build leaves it out.
bool load_fp8_loop(int shared_bytes);

/// True for FP8 x FP8 that the loop can read in place, and that is large enough for it.
bool takes_fp8_loop(const Capabilities& gpu, const Problem& problem, const Options& options);

/// It needs no more workspace than the other loops would.
void run_fp8(const Gpu& gpu, const Problem& problem, const Options& options);

}  // namespace nybble::cuda
