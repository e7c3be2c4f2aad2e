#pragma once

// Choosing a kernel by what was measured. Like the rest of choosing, it needs no GPU.

#include <string>

#include "backend/cuda/plan.hpp"

namespace nybble::cuda {

/// The quickest of a single product's candidates.
struct Winner {
  Job job;
  std::string plan;  ///< Its name.
  int row_tiles = 0;
};

/// As far as the speed of a plan goes.
bool differ_only_in_tokens(const Job& a, const Job& b);

/// The winner for the job's M, or for the next above it if both that plan and the cost model's
/// would compute as many rows anyway. Otherwise the cost model's choice. It allocates nothing.
Plan choose(const Capabilities& gpu, const Job& job, const Winners& winners);

}  // namespace nybble::cuda
