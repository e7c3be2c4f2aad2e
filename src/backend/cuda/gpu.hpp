#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "backend/cuda/plan.hpp"
#include "backend/cuda/queue.hpp"
#include "backend/cuda/tuning_cache.hpp"
#include "backend/cuda/uploader.hpp"
#include "nybble/matmul.hpp"

namespace nybble::cuda {

/// Memory for the length of a call: the caller's, or borrowed.
struct Workspace {
  std::shared_ptr<void> borrowed;
  std::byte* data;
};

/// A GPU that is present: what it can do, and how to run a plan on it.
class Gpu {
 public:
  /// Honours `NYBBLE_CUDA_ARCH`. Throws `ErrorKind::no_device` if no kernel can run there.
  explicit Gpu(int index);

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] const std::string& model() const { return model_; }
  [[nodiscard]] const Capabilities& capabilities() const { return capabilities_; }
  [[nodiscard]] TuningCache& tuning_cache() const { return *tuning_cache_; }

  // These need the device to be current.
  [[nodiscard]] Queue queue(const Context& context) const {
    return {stream_of(context), capabilities_.has_dependent_launch()};
  }
  [[nodiscard]] const void* prepared_kernel(const Plan& plan, DType type) const;
  /// False for host memory. Throws for another GPU's.
  [[nodiscard]] bool holds(const void* memory) const;
  [[nodiscard]] Uploader& uploader() const { return uploader_; }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t size) const;
  /// Goes back to a pool in the stream's order.
  [[nodiscard]] std::shared_ptr<void> borrow(std::size_t size, const Context& context) const;
  /// Borrowed if the GPU has pools. If not, freeing it waits for the GPU.
  [[nodiscard]] std::shared_ptr<void> scratch(std::size_t size, const Context& context) const;
  [[nodiscard]] Workspace workspace(std::size_t size, const Options& options) const;

  // One product.
  [[nodiscard]] Job job_of(const Problem& problem, const Options& options) const;
  [[nodiscard]] Plan plan_for(const Problem& problem, const Options& options) const;
  [[nodiscard]] std::size_t workspace_size(const Problem& problem, const Options& options) const;
  void run(const Plan& plan, const Problem& problem, const Options& options) const;
  void run(const Problem& problem, const Options& options) const;

 private:
  void count_clusters();

  int index_;
  std::string model_;
  Capabilities capabilities_;
  std::unique_ptr<TuningCache> tuning_cache_;
  mutable Uploader uploader_;
  cudaMemPool_t scratch_pool_ = nullptr;  ///< For calls without a workspace.
  /// For each scheme, a bit for each kernel that has been allowed its shared memory.
  mutable std::array<std::atomic<std::uint64_t>, kSchemes.size()> prepared_{};
};

}  // namespace nybble::cuda
