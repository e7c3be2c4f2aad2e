#pragma once

// Pure functions from a path and a problem to a loop, and to the way its work is cut up.

#include <cstdint>
#include <string>
#include <string_view>

#include "backend/cpu/paths.hpp"

namespace nybble::cpu {

struct Choice {
  const Loop* loop;
  std::string_view loop_name;
  std::string_view arithmetic;
};

Choice choose_loop(const Path& path, const Problem& problem, const Options& options);

/// "cpu/avx512/few_rows/int8": the path, the loop, and the type that is multiplied.
std::string kernel_name(const Path& path, const Choice& choice);

/// The most strips in a block. Their sums and one slab of the rows stay in L2.
inline constexpr int kMaxBlockStrips = 4;

/// A block of D is the unit of work. No output's bits depend on the blocking.
struct Blocking {
  int rows;
  int strips;
  int workers;
};

/// For `rows` rows of A against a B of this layout, on at most `threads` threads.
Blocking choose_blocking(const Loop& loop, const PackedLayout& layout, std::int64_t rows,
                         int threads);

}  // namespace nybble::cpu
