#pragma once

#include <cstddef>

#include "backend/cpu/paths.hpp"

namespace nybble::cpu {

/// Enough for any loop of the path, on this many rows or fewer.
std::size_t scratch_size(const Path& path, const Problem& problem, int threads);

/// Computes the problem with one of the path's loops. `scratch` is aligned to a cache line.
void multiply(const Path& path, const Loop& loop, const Problem& problem, const Context& context,
              int threads, std::byte* scratch);

}  // namespace nybble::cpu
