#pragma once

// What the host hands to the fp8 loop.

#include "backend/cuda/arguments.hpp"
#include "nybble/scaled_view.hpp"

namespace nybble::cuda {

inline constexpr int kFp8Teams = 2;
inline constexpr int kFp8Threads = (kFp8Teams + 1) * 4 * kLanes;
inline constexpr int kFp8Sharers = 2;
inline constexpr int kFp8Stages = 4;
/// A stage ends in a float for each token.
inline constexpr int kFp8ScaleBytes = kFp8Tokens * sizeof(float);

struct Fp8Arguments : Arguments {
  ScaledView scaled_a;
  bool b_has_blocks;  ///< If not, each of its rows has one scale.
  int run_tiles;  ///< With a scale for each row on both sides, the most that tensor cores add up.
};

/// Defined by the loop's source, if that is built.
const void* fp8_loop_entry();

}  // namespace nybble::cuda
