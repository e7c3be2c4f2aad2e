#pragma once

// The three stages of an expert layer. Each is one launch, whose grid depends on no routing.

#include "backend/cuda/gpu.hpp"
#include "nybble/experts.hpp"

namespace nybble::cuda {

void launch_sorting(const Gpu& gpu, const Queue& queue, const Routing& routing,
                    const ExpertOrder& order);

Job expert_job(const ExpertProblem& problem, const Options& options);
/// For a count of the items taken. Without a workspace, blocks take them in a fixed order.
inline constexpr std::size_t kExpertWorkspaceBytes = sizeof(int);

void run_experts(const Gpu& gpu, const Plan& plan, const ExpertProblem& problem,
                 const Options& options);

void launch_combining(const Queue& queue, MatrixView outputs, const ExpertOrder& order,
                      MatrixView weights, MutableMatrixView y);

}  // namespace nybble::cuda
