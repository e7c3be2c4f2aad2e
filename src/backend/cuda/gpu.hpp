#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <string>

#include "backend/cuda/plan.hpp"
#include "nybble/matmul.hpp"

namespace nybble::cuda {

Job job_of(const Problem& problem, const Options& options);

/// A GPU that is present: what it can do, and how to run a plan on it.
class Gpu {
 public:
  /// Honours `NYBBLE_CUDA_ARCH`. Throws `ErrorKind::no_device` if no kernel can run there.
  explicit Gpu(int index);

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] const std::string& model() const { return model_; }
  [[nodiscard]] const Capabilities& capabilities() const { return capabilities_; }

  [[nodiscard]] std::size_t workspace_size(const Problem& problem, const Options& options) const;
  void run(const Plan& plan, const Problem& problem, const Options& options) const;

 private:
  [[nodiscard]] const void* prepared_kernel(const Plan& plan, DType type) const;
  void count_clusters();

  int index_;
  std::string model_;
  Capabilities capabilities_;
  cudaMemPool_t scratch_pool_ = nullptr;  ///< For calls without a workspace.
  /// For each scheme, a bit for each kernel that has been allowed its shared memory.
  mutable std::array<std::atomic<std::uint32_t>, kSchemes.size()> prepared_{};
};

}  // namespace nybble::cuda
