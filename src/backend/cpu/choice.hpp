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

/// True if each step of A is FP4 codes under one scale of moderate size, which int8 holds exactly.
bool a_fits_bytes(const Problem& problem, const MatrixSpec& b);

Choice choose_loop(const Path& path, const Problem& problem, const Options& options);

/// "cpu/avx512/few_rows/int8": the path, the loop, and the type that is multiplied.
std::string kernel_name(const Path& path, const Choice& choice);

/// Workers claim blocks of D: some rows of some strips. No output's bits depend on the blocking.
struct Blocking {
  int rows;
  int workers;
  /// If not, a block has several strips, which share each slab of its rows while that is in L2.
  bool rows_stay_cached;
  /// How many blocks of one strip a worker may claim at once. They are one stream of weights, and
  /// passing the counter between cores takes as long as a short strip.
  int most_claimed;
};

/// For `rows` rows of A against a B of this layout, on at most `threads` threads.
Blocking choose_blocking(const Loop& loop, const PackedLayout& layout, std::int64_t rows,
                         int threads);

}  // namespace nybble::cpu
