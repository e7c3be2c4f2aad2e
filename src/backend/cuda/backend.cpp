#include "backend/backend.hpp"

#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

#include <memory>
#include <mutex>
#include <vector>

#include "backend/cuda/experts.hpp"
#include "backend/cuda/gpu.hpp"
#include "backend/cuda/groups.hpp"
#include "backend/cuda/image_packing.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/task_launch.hpp"
#include "backend/cuda/tuning.hpp"
#include "backend/cuda/weight_image.hpp"
#include "layout/packing.hpp"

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

class CudaBackend final : public Backend, public TensorPacker, public Tuner {
 public:
  explicit CudaBackend(int index) : gpu_(index) {}

  [[nodiscard]] DeviceInfo info() const override {
    return {{DeviceKind::cuda, gpu_.index()},
            gpu_.model(),
            path(),
            gpu_.capabilities().multiprocessors};
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t size) const override {
    return gpu_.allocate(size);
  }

  [[nodiscard]] std::shared_ptr<void> borrow(std::size_t size,
                                             const Context& context) const override {
    return gpu_.borrow(size, context);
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
    pack_any(matrix, memory, context);
  }

  [[nodiscard]] const TensorPacker* tensor_packer() const override { return this; }
  [[nodiscard]] bool holds(const void* memory) const override {
    const CurrentDevice current(gpu_.index());
    return gpu_.holds(memory);
  }
  void pack(const FieldMatrix& matrix, std::span<std::byte> memory,
            const Context& context) const override {
    pack_any(matrix, memory, context);
  }

  [[nodiscard]] QuantizedMatrix unpack(const PackedMatrix& matrix,
                                       const Context& context) const override {
    const Buffer image(Device{}, matrix.size());
    copy(image.data(), matrix.data(), image.size(), context);
    const Format& format = matrix.spec().format;
    return unpack_matrix(matrix.spec(), TileOrder(FragmentMap{format.code, format.bits}),
                         {static_cast<std::byte*>(image.data()), image.size()}, context);
  }

  [[nodiscard]] std::vector<std::string> kernel_names(std::span<const Problem> problems,
                                                      const Options& options) const override {
    std::vector<std::string> names = group_loop_names(gpu_, problems, options);
    for (std::string& name : names) name = name_of(name);
    return names;
  }
  [[nodiscard]] std::size_t workspace_size(std::span<const Problem> problems,
                                           const Options& options) const override {
    return group_workspace_size(gpu_, problems, options);
  }
  void matmul(std::span<const Problem> problems, const Options& options) const override {
    const TraceRange range("nybble::matmul");
    run_group(gpu_, problems, options);
  }

  [[nodiscard]] std::string kernel_name(const DeviceGroup& group,
                                        const Options& options) const override {
    return name_of(group_loop_name(gpu_, group, options));
  }
  [[nodiscard]] std::size_t workspace_size(const DeviceGroup& group,
                                           const Options& options) const override {
    return group_workspace_size(gpu_, group, options);
  }
  void matmul(const DeviceGroup& group, const Options& options) const override {
    const TraceRange range("nybble::matmul");
    run_group(gpu_, group, options);
  }

  [[nodiscard]] std::string kernel_name(const ExpertProblem& problem,
                                        const Options& options) const override {
    return name_of(plan_for(problem, options).name());
  }
  [[nodiscard]] std::size_t workspace_size(const ExpertProblem& /*problem*/,
                                           const Options& /*options*/) const override {
    return kExpertWorkspaceBytes;
  }
  void matmul(const ExpertProblem& problem, const Options& options) const override {
    const TraceRange range("nybble::matmul");
    run_experts(gpu_, plan_for(problem, options), problem, options);
  }

  void sort_by_expert(const Routing& routing, const ExpertOrder& order,
                      const Context& context) const override {
    const CurrentDevice current(gpu_.index());
    launch_sorting(gpu_, gpu_.queue(context), routing, order);
  }
  void combine_experts(MatrixView outputs, const ExpertOrder& order, MatrixView weights,
                       MutableMatrixView y, const Context& context) const override {
    const CurrentDevice current(gpu_.index());
    launch_combining(gpu_.queue(context), outputs, order, weights, y);
  }
  void quantize_into(MatrixView from, const MutableScaledView& to, ScaleRule rule,
                     const Context& context) const override {
    const CurrentDevice current(gpu_.index());
    launch_rounding(gpu_, gpu_.queue(context), from, to, rule);
  }
  void find_global_scale(MatrixView matrix, const Format& format, float* to,
                         const Context& context) const override {
    const CurrentDevice current(gpu_.index());
    launch_global_scale(gpu_, gpu_.queue(context), matrix, format, to);
  }

  [[nodiscard]] const Tuner* tuner() const override { return this; }
  [[nodiscard]] std::filesystem::path cache() const override { return gpu_.tuning_cache().path(); }
  [[nodiscard]] std::vector<TuningResult> tune(const TuningRequest& request) const override {
    std::vector<TuningResult> results = cuda::tune(gpu_, request);
    for (TuningResult& result : results) {
      result.untuned.name = name_of(result.untuned.name);
      result.winner.name = name_of(result.winner.name);
    }
    return results;
  }

 private:
  template <class Matrix>
  void pack_any(const Matrix& matrix, std::span<std::byte> memory, const Context& context) const {
    const TraceRange range("nybble::pack");
    const CurrentDevice current(gpu_.index());
    pack_image(gpu_, matrix, memory, context);
  }

  [[nodiscard]] std::string path() const { return concat("sm_", gpu_.capabilities().architecture); }
  [[nodiscard]] Plan plan_for(const ExpertProblem& problem, const Options& options) const {
    return remembered_choice(gpu_.capabilities(), expert_job(problem, options));
  }
  [[nodiscard]] std::string name_of(const std::string& kernel) const {
    return concat("cuda/", path(), '/', kernel);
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
