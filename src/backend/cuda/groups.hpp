#pragma once

// Many products in one launch of a main loop.

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "backend/cuda/gpu.hpp"
#include "backend/cuda/group_arguments.hpp"
#include "nybble/device_group.hpp"

namespace nybble::cuda {

/// One for each launch of a main loop.
std::vector<std::string> group_loop_names(const Gpu& gpu, std::span<const Problem> problems,
                                          const Options& options);
std::size_t group_workspace_size(const Gpu& gpu, std::span<const Problem> problems,
                                 const Options& options);
void run_group(const Gpu& gpu, std::span<const Problem> problems, const Options& options);

std::string group_loop_name(const Gpu& gpu, const DeviceGroup& group, const Options& options);
std::size_t group_workspace_size(const Gpu& gpu, const DeviceGroup& group, const Options& options);
void run_group(const Gpu& gpu, const DeviceGroup& group, const Options& options);

/// Fills in what the plan decides. There are at most `items`, and may be fewer.
void launch_grouped_loop(const Gpu& gpu, const Queue& queue, const Plan& plan, DType type,
                         GroupArguments args, std::int64_t items);

}  // namespace nybble::cuda
