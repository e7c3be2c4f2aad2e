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

/// Workers claim blocks of D: some rows of some strips. No output's bits depend on the blocking.
struct Blocking {
  int rows;
  int workers;
  /// If not, a block has several strips, which share each slab of its rows while that is in L2.
  bool rows_stay_cached;
};

/// For `rows` rows of A against a B of this layout, on at most `threads` threads.
Blocking choose_blocking(const Loop& loop, const PackedLayout& layout, std::int64_t rows,
                         int threads);

}  // namespace nybble::cpu
