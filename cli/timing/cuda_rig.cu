// Times calls as an inference engine makes them: captured in a graph, in the order of one stream.

#include <cuda_runtime.h>

#include <algorithm>
#include <memory>
#include <string>
#include <type_traits>

#include "timing/cublas.hpp"
#include "timing/device_matrix.hpp"
#include "timing/rig.hpp"

namespace nybble::cli {
namespace {

constexpr int kLeastCalls = 32;
constexpr int kThreads = 256;
constexpr std::int64_t kProbeBytes = std::int64_t{1} << 30;
constexpr int kLoadsPerThread = 8;
constexpr std::int64_t kBytesPerBlock = sizeof(uint4) * kLoadsPerThread * kThreads;
constexpr int kSmallKernelBlocks = 16;

__global__ void read_kernel(const uint4* memory, unsigned* sink) {
  const uint4* words = memory + std::int64_t{blockIdx.x} * kLoadsPerThread * kThreads + threadIdx.x;
  unsigned sum = 0;
#pragma unroll
  for (int i = 0; i < kLoadsPerThread; ++i) {
    const uint4 word = words[i * kThreads];
    sum ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (sum == 1) *sink = sum;  // Keeps the loads alive.
}

/// Stands for a norm or a residual sum over one token.
__global__ void small_kernel(unsigned* values) { ++values[blockIdx.x * kThreads + threadIdx.x]; }

void check(cudaError_t status) {
  if (status != cudaSuccess) throw Error(ErrorKind::device_failure, cudaGetErrorString(status));
}

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

template <class Handle, class Create>
Owned<Handle> own(const Create& create, cudaError_t (*destroy)(Handle)) {
  Handle handle = nullptr;
  check(create(&handle));
  return {handle, destroy};
}

Owned<cudaEvent_t> make_event() {
  return own([](cudaEvent_t* event) { return cudaEventCreate(event); }, cudaEventDestroy);
}

/// A ceiling is the best of a few samples, taken once: clocks sag later, the limit does not.
Trial best_of(const Trial& microseconds, double work) {
  double least = microseconds();
  for (int i = 0; i < 4; ++i) least = std::min(least, microseconds());
  return [rate = work / least] { return rate; };
}

class CudaRig final : public Rig {
 public:
  explicit CudaRig(Device device)
      : device_(device),
        probe_(DeviceMatrix::gaussian(device, DType::f32, 1, kProbeBytes / sizeof(float), 0)),
        scratch_(device, sizeof(unsigned) * kSmallKernelBlocks * kThreads) {
    int major = 0;
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.index));
    if (major >= 8) cublas_ = Cublas::load(device, stream_.get());  // Older GPUs have no bf16.
    bandwidth_ = best_of(replay([&](int) { read(kProbeBytes); }, 4), kProbeBytes);
    if (cublas_) {
      constexpr std::int64_t kSide = 8192;
      peak_ = best_of(replay(dense_call({kSide, kSide, kSide}, 1), 1), 2.0 * kSide * kSide * kSide);
    }
  }

  [[nodiscard]] Context context() const override { return {.stream = stream_.get()}; }

  Trial time(const Call& call, int copies) override {
    const int calls = (kLeastCalls + copies - 1) / copies * copies;
    return replay([&](int i) { call(i % copies); }, calls);
  }

  Trial time_unfused(const Call& call, int copies) override {
    return time(
        [&](int copy) {
          small_kernel<<<kSmallKernelBlocks, kThreads, 0, stream_.get()>>>(scratch());
          call(copy);
        },
        copies);
  }

  Trial time_peer(Shape shape, std::size_t rotation_bytes) override {
    if (!cublas_) return {};
    const int copies = copies_for(shape.n * shape.k * size_of(DType::bf16), rotation_bytes);
    return time(dense_call(shape, copies), copies);
  }

  [[nodiscard]] std::string peer_name() const override { return cublas_ ? "cuBLAS bf16" : ""; }
  Trial bandwidth() override { return bandwidth_; }
  Trial peak(DType /*activations*/, Precision /*precision*/) override { return peak_; }

 private:
  [[nodiscard]] unsigned* scratch() const { return static_cast<unsigned*>(scratch_.data()); }

  void read(std::int64_t bytes) const {
    read_kernel<<<bytes / kBytesPerBlock, kThreads, 0, stream_.get()>>>(
        static_cast<const uint4*>(probe_.view().data), scratch());
    check(cudaGetLastError());
  }

  /// The peer's product, valid until the next is made.
  Call dense_call(Shape shape, int copies) {
    const auto reserve = [&](DeviceMatrix& matrix, std::int64_t elements, std::uint64_t seed) {
      if (matrix.view().cols >= elements) return;
      matrix = {};
      matrix = DeviceMatrix::gaussian(device_, DType::bf16, 1, elements, seed);
    };
    reserve(dense_a_, shape.m * shape.k, 1);
    reserve(dense_b_, shape.n * shape.k * copies, 2);
    reserve(dense_d_, shape.m * shape.n, 3);
    Call call = [this, shape](int copy) {
      const auto* b = static_cast<const std::uint16_t*>(dense_b_.view().data);
      cublas_->multiply(shape, dense_a_.view().data, b + copy * shape.n * shape.k,
                        dense_d_.view().data);
    };
    call(0);  // cuBLAS sets itself up at a first call, which it cannot do under capture.
    return call;
  }

  /// Captures `call(0)` to `call(calls - 1)`. The trial replays them.
  Trial replay(const Call& call, int calls) {
    cudaStream_t stream = stream_.get();
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    for (int i = 0; i < calls; ++i) call(i);
    const auto graph = own([&](cudaGraph_t* made) { return cudaStreamEndCapture(stream, made); },
                           cudaGraphDestroy);
    const auto executable = own(
        [&](cudaGraphExec_t* made) { return cudaGraphInstantiateWithFlags(made, graph.get(), 0); },
        cudaGraphExecDestroy);
    check(cudaGraphUpload(executable.get(), stream));

    return [this, stream, executable, calls] {
      read(kProbeBytes / 4);  // Keeps the GPU busy while the host launches, so that is not timed.
      check(cudaEventRecord(start_.get(), stream));
      check(cudaGraphLaunch(executable.get(), stream));
      check(cudaEventRecord(stop_.get(), stream));
      check(cudaEventSynchronize(stop_.get()));
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()));
      return 1e3 * milliseconds / calls;
    };
  }

  Device device_;
  // A blocking stream: copies on the default stream stay in order with it.
  Owned<cudaStream_t> stream_ = own(cudaStreamCreate, cudaStreamDestroy);
  Owned<cudaEvent_t> start_ = make_event();
  Owned<cudaEvent_t> stop_ = make_event();
  DeviceMatrix probe_;
  Buffer scratch_;
  std::unique_ptr<Cublas> cublas_;
  DeviceMatrix dense_a_;
  DeviceMatrix dense_b_;
  DeviceMatrix dense_d_;
  Trial bandwidth_;
  Trial peak_;
};

}  // namespace

std::unique_ptr<Rig> make_cuda_rig(Device device) {
  check(cudaSetDevice(device.index));
  return std::make_unique<CudaRig>(device);
}

}  // namespace nybble::cli
