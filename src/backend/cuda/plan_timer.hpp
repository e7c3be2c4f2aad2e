#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/cuda/gpu.hpp"

namespace nybble::cuda {

struct EstimatedPlan {
  Plan plan;
  double microseconds;
};

/// The job's candidates whose estimate is at most `slack` times the least.
std::vector<EstimatedPlan> promising_plans(const Capabilities& gpu, const Job& job, double slack);

/// Times plans on random operands, with the weight in more copies than L2 holds.
class PlanTimer {
 public:
  /// The GPU must be current for as long as this lives.
  PlanTimer(const Gpu& gpu, const MatrixSpec& b, DType type, Precision precision,
            std::int64_t most_tokens);

  [[nodiscard]] Job job(std::int64_t tokens) const;

  /// Microseconds a call, in the quicker of two replays of a graph that takes about `duration`
  /// of them. By default that is short, as there are many plans.
  [[nodiscard]] double time(const EstimatedPlan& candidate, std::int64_t tokens,
                            double duration = 400) const;

 private:
  [[nodiscard]] Problem problem(std::int64_t tokens, std::size_t call) const;

  const Gpu& gpu_;
  Device device_;
  DType type_;
  Buffer a_;
  Buffer d_;
  Buffer workspace_;
  Buffer copies_;
  std::vector<PackedMatrix> weights_;
  std::shared_ptr<CUstream_st> stream_;
  Options options_;
};

}  // namespace nybble::cuda
