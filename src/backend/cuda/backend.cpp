#include "backend/backend.hpp"

#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

#include <array>
#include <memory>
#include <mutex>
#include <vector>

#include "backend/cuda/gpu.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/weight_image.hpp"

namespace nybble::cuda {
namespace {

/// Shows a call on a profiler's timeline.
struct TraceRange {
  explicit TraceRange(const char* name) { nvtxRangePushA(name); }
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange() { nvtxRangePop(); }
};

bool is_on_device(const void* pointer) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "locating memory");
  return attributes.type == cudaMemoryTypeDevice;
}

/// Ranking all candidates takes longer than a launch, and a model repeats a few jobs.
const Plan& remembered_choice(const Capabilities& gpu, const Job& job) {
  struct Entry {
    const Capabilities* gpu = nullptr;
    Job job;
    Plan plan;
  };
  struct Bucket {
    std::array<Entry, 4> entries;
    std::size_t oldest = 0;
  };
  thread_local std::array<Bucket, 31> buckets;
  Bucket& bucket =
      buckets[static_cast<std::size_t>(job.tokens + (3 * job.b.rows) + (5 * job.b.cols)) %
              buckets.size()];
  for (const Entry& entry : bucket.entries) {
    if (entry.gpu == &gpu && entry.job == job) return entry.plan;
  }
  Entry& entry = bucket.entries[bucket.oldest++ % bucket.entries.size()];
  entry = {&gpu, job, choose(gpu, job)};
  return entry.plan;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : gpu_(index) {}

  [[nodiscard]] DeviceInfo info() const override {
    return {{DeviceKind::cuda, gpu_.index()},
            gpu_.model(),
            path(),
            gpu_.capabilities().multiprocessors};
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t size) const override {
    const CurrentDevice current(gpu_.index());
    void* memory = nullptr;
    check(cudaMalloc(&memory, size),
          concat("allocating ", size, " bytes on the ", gpu_.model()).c_str());
    return {memory, [index = gpu_.index()](void* block) {
              try {
                const CurrentDevice owner(index);
                cudaFree(block);
              } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the driver has shut down.
              }
            }};
  }

  void copy(void* to, const void* from, std::size_t size, const Context& context) const override {
    const CurrentDevice current(gpu_.index());
    check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream_of(context)), "copying");
    if (!is_on_device(to) || !is_on_device(from)) synchronize(context);
  }

  void synchronize(const Context& context) const override {
    const CurrentDevice current(gpu_.index());
    check(cudaStreamSynchronize(stream_of(context)), "waiting for the stream");
  }

  [[nodiscard]] std::size_t packed_size(const MatrixSpec& spec) const override {
    return ImageLayout(spec).size;
  }

  void pack(const QuantizedMatrix& matrix, std::span<std::byte> memory,
            const Context& context) const override {
    const TraceRange range("nybble::pack");
    const Buffer image(Device{}, memory.size());
    write_image(matrix, {static_cast<std::byte*>(image.data()), image.size()}, context);
    copy(memory.data(), image.data(), image.size(), context);
  }

  [[nodiscard]] QuantizedMatrix unpack(const PackedMatrix& matrix,
                                       const Context& context) const override {
    const Buffer image(Device{}, matrix.size());
    copy(image.data(), matrix.data(), image.size(), context);
    return read_image(matrix.spec(), {static_cast<std::byte*>(image.data()), image.size()},
                      context);
  }

  [[nodiscard]] std::string kernel_name(const Problem& problem,
                                        const Options& options) const override {
    return concat("cuda/", path(), '/', plan_for(problem, options).name());
  }

  [[nodiscard]] std::size_t workspace_size(std::span<const Problem> problems,
                                           const Options& options) const override {
    std::size_t size = 0;
    for (const Problem& problem : problems) {
      if (!is_dense(problem)) refuse();
      size = std::max(size, gpu_.workspace_size(problem, options));
    }
    return size;
  }

  void matmul(std::span<const Problem> problems, const Options& options) const override {
    const TraceRange range("nybble::matmul");
    for (const Problem& problem : problems) {
      if (problem.m() != 0) gpu_.run(plan_for(problem, options), problem, options);
    }
  }

  std::shared_ptr<void> borrow(std::size_t, const Context&) const override { refuse(); }
  std::size_t workspace_size(const DeviceGroup&, const Options&) const override { refuse(); }
  void matmul(const DeviceGroup&, const Options&) const override { refuse(); }
  std::string kernel_name(const ExpertProblem&, const Options&) const override { refuse(); }
  std::size_t workspace_size(const ExpertProblem&, const Options&) const override { refuse(); }
  void matmul(const ExpertProblem&, const Options&) const override { refuse(); }
  void sort_by_expert(const Routing&, const ExpertOrder&, const Context&) const override {
    refuse();
  }
  void combine_experts(MatrixView, const ExpertOrder&, MatrixView, MutableMatrixView,
                       const Context&) const override {
    refuse();
  }
  void quantize_into(MatrixView, const MutableScaledView&, ScaleRule,
                     const Context&) const override {
    refuse();
  }
  void find_global_scale(MatrixView, const Format&, float*, const Context&) const override {
    refuse();
  }

 private:
  [[noreturn]] static void refuse() {
    fail(ErrorKind::unsupported, "on CUDA, only products of floats and packed weights are built");
  }
  static bool is_dense(const Problem& problem) {
    return !problem.scaled_a && !problem.scaled_b && !problem.scaled_d && !problem.norm &&
           problem.epilogue.activation != Activation::clamped_swiglu;
  }
  [[nodiscard]] std::string path() const { return concat("sm_", gpu_.capabilities().architecture); }
  [[nodiscard]] const Plan& plan_for(const Problem& problem, const Options& options) const {
    if (!is_dense(problem)) refuse();
    return remembered_choice(gpu_.capabilities(), job_of(problem, options));
  }

  Gpu gpu_;
};

struct Census {
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
};

const Census& census() {
  static const Census kCensus;
  return kCensus;
}

}  // namespace

int device_count() { return census().status == cudaSuccess ? census().count : 0; }

const Backend& backend(int index) {
  if (census().status != cudaSuccess) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    fail(ErrorKind::no_device, "no device cuda:", index, ": ",
         driver == 0 ? "no NVIDIA driver is installed" : cudaGetErrorString(census().status));
  }
  if (index < 0 || index >= device_count()) {
    fail(ErrorKind::no_device, "no device cuda:", index, ": the driver shows ", device_count(),
         " GPU(s)");
  }
  struct Slot {
    std::mutex creating;
    std::unique_ptr<CudaBackend> backend;
  };
  static std::vector<Slot> slots(device_count());
  Slot& slot = slots[index];
  const std::scoped_lock lock(slot.creating);
  if (!slot.backend) slot.backend = std::make_unique<CudaBackend>(index);
  return *slot.backend;
}

}  // namespace nybble::cuda
