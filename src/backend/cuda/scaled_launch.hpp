#pragma once

// Runs the block-scaled loop.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "backend/cuda/gpu.hpp"
#include "backend/cuda/scaled_arguments.hpp"

namespace nybble::cuda {

/// Null if the build leaves the kernels out.
ScaledEntries scaled_entries();

/// Allows the loop its shared memory. False if the build has no code of it for the current device.
bool load_scaled_loop();

/// The `scaled_route` of one problem.
std::optional<Route> scaled_route_of(const Gpu& gpu, const Problem& problem,
                                     const Options& options);

/// "scaled-mma/e2m1_e2m1_ue4m3": the instruction's types of A, B and the scales.
std::string scaled_loop_name(const Pattern& pattern);

/// `items` belongs to a table of tasks. There are at most `most_items`, and may be fewer.
void launch_scaled_loop(const Gpu& gpu, const Queue& queue, const Pattern& pattern,
                        const Route& route, const Tasks& tasks, const int* items,
                        std::int64_t most_items);

/// One product.
void run_scaled(const Gpu& gpu, Route route, const Problem& problem, const Options& options);

}  // namespace nybble::cuda
