// The part of the CUDA runtime that nybble calls, for one device. Work is done as it is queued,
// unless its stream is being captured.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "emulator/memory.hpp"
#include "emulator/threads.hpp"

// The names of types, functions and parameters are the toolkit's.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

struct CUgraphNode_st {
  cudaGraphNodeType type;
  std::function<void()> run;
};
struct CUgraph_st {
  std::vector<CUgraphNode_st> nodes;
  std::vector<std::shared_ptr<void>> allocations;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUevent_st {
  std::chrono::steady_clock::time_point time;
};
struct CUstream_st {
  std::unique_ptr<CUgraph_st> capture;
};

namespace nybble::emulator {
namespace {

constexpr int kMultiprocessors = 4;
constexpr std::size_t kMostParameterBytes = 4096;

struct LoadedKernel {
  Kernel kernel;
  std::size_t shared_limit = 48 << 10;
};

std::recursive_mutex device_in_use;
std::map<const void*, LoadedKernel> kernels;
thread_local cudaError_t last_error = cudaSuccess;

/// The device is the one that `NYBBLE_CUDA_ARCH` names.
int architecture() {
  const char* named = std::getenv("NYBBLE_CUDA_ARCH");
  return named != nullptr && *named != '\0' ? std::atoi(named) : 80;  // NOLINT(*-conversion)
}

std::size_t shared_capacity() {
  switch (architecture()) {
    case 75: return 64 << 10;
    case 80: return 163 << 10;
    case 90:
    case 100: return 227 << 10;
    default: return 99 << 10;
  }
}

cudaError_t refuse(cudaError_t error) { return last_error = error; }

CUgraph_st* capture_of(cudaStream_t stream) {
  return stream != nullptr ? stream->capture.get() : nullptr;
}

template <class Work>
cudaError_t enqueue(cudaStream_t stream, cudaGraphNodeType type, const Work& work) {
  const auto run = [work] {
    const std::scoped_lock lock(device_in_use);
    work();
    device_memory().set_open(false);
  };
  if (CUgraph_st* graph = capture_of(stream)) {
    graph->nodes.push_back({type, run});
  } else {
    run();
  }
  return cudaSuccess;
}

/// False if a range starts in an allocation and runs beyond it.
bool is_whole(const void* start, std::size_t size) {
  const std::scoped_lock lock(device_in_use);
  return device_memory().holds(start) == device_memory().holds(start, size);
}

bool fits(dim3 size, dim3 limit) {
  return size.x - 1 < limit.x && size.y - 1 < limit.y && size.z - 1 < limit.z;
}

/// A launch, with its own copy of the parameters.
class Launch {
 public:
  Launch(const cudaLaunchConfig_t& config, const Kernel& kernel, void* const* parameters)
      : grid_{config.gridDim, config.blockDim, config.dynamicSmemBytes}, kernel_(kernel) {
    for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs))
      starts_early_ |= attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization;
    std::size_t end = 0;
    for (std::size_t i = 0; i < kernel.parameter_sizes.size(); ++i) {
      const std::size_t size = kernel.parameter_sizes[i];
      if (end + size > kMostParameterBytes) fault("the parameters exceed 4 KiB");
      std::memcpy(&bytes_.at(end), parameters[i], size);
      starts_.at(i) = end;
      end += size;
    }
  }

  void operator()() const {
    std::array<void*, kMostParameters> parameters{};
    std::ranges::transform(starts_, parameters.begin(),
                           [&](std::size_t at) { return const_cast<std::byte*>(&bytes_[at]); });
    // A kernel that may start early has no memory until it awaits the one before it.
    device_memory().set_open(!starts_early_);
    run_grid(grid_, kernel_, parameters.data());
  }

 private:
  static constexpr int kMostParameters = 16;

  Grid grid_;
  Kernel kernel_;
  bool starts_early_ = false;
  std::array<std::size_t, kMostParameters> starts_{};
  std::array<std::byte, kMostParameterBytes> bytes_{};
};

CUresult get_context(CUcontext* context) {
  *context = nullptr;
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext /*context*/) { return CUDA_SUCCESS; }

}  // namespace

const void* register_kernel(const Kernel& kernel) {
  const std::scoped_lock lock(device_in_use);
  const auto* entry = reinterpret_cast<const void*>(kernel.function);
  kernels.try_emplace(entry, LoadedKernel{kernel});
  return entry;
}

}  // namespace nybble::emulator

using namespace nybble::emulator;  // NOLINT(google-build-using-namespace)

// Errors and the device.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDeviceFunction: return "invalid device function; use entry_of";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when capturing";
    case cudaErrorNotSupported: return "not emulated";
    default: return "invalid argument";
  }
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : refuse(cudaErrorInvalidDevice);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {};
  std::ranges::copy(std::string_view("emulated GPU"), properties->name);
  properties->major = architecture() / 10;
  properties->minor = architecture() % 10;
  properties->multiProcessorCount = kMultiprocessors;
  properties->sharedMemPerBlockOptin = shared_capacity();
  properties->memoryPoolsSupported = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  const std::string_view name = symbol;
  *function = nullptr;
  if (name == "cuCtxGetCurrent") *function = reinterpret_cast<void*>(&get_context);
  if (name == "cuCtxSetCurrent") *function = reinterpret_cast<void*>(&set_context);
  return *function != nullptr ? cudaSuccess : refuse(cudaErrorNotSupported);
}

// Memory.

cudaError_t cudaMalloc(void** memory, std::size_t size) {
  const std::scoped_lock lock(device_in_use);
  *memory = size != 0 ? device_memory().allocate(size) : nullptr;
  return *memory != nullptr || size == 0 ? cudaSuccess : refuse(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* memory) {
  const std::scoped_lock lock(device_in_use);
  return memory == nullptr || device_memory().free(memory) ? cudaSuccess
                                                           : refuse(cudaErrorInvalidValue);
}

cudaError_t cudaHostAlloc(void** memory, std::size_t size, unsigned /*flags*/) {
  *memory = std::malloc(size);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  const std::scoped_lock lock(device_in_use);
  *free = device_memory().free_bytes();
  *total = DeviceMemory::kCapacity;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::scoped_lock lock(device_in_use);
  *attributes = {};
  if (device_memory().holds(pointer)) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* /*properties*/) {
  *pool = reinterpret_cast<cudaMemPool_t>(&device_memory());
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*attribute*/,
                                    void* /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** memory, std::size_t size, cudaMemPool_t /*pool*/,
                                    cudaStream_t stream) {
  if (const cudaError_t status = cudaMalloc(memory, size); status != cudaSuccess) return status;
  if (CUgraph_st* graph = capture_of(stream)) graph->allocations.emplace_back(*memory, cudaFree);
  return enqueue(stream, cudaGraphNodeTypeMemAlloc, [] {});
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  return capture_of(stream) != nullptr ? enqueue(stream, cudaGraphNodeTypeMemFree, [] {})
                                       : cudaFree(memory);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (!is_whole(to, size) || !is_whole(from, size)) return refuse(cudaErrorInvalidValue);
  return enqueue(stream, cudaGraphNodeTypeMemcpy, [=] {
    device_memory().set_open(true);
    std::memcpy(to, from, size);
  });
}

cudaError_t cudaMemsetAsync(void* to, int byte, std::size_t size, cudaStream_t stream) {
  if (!is_whole(to, size)) return refuse(cudaErrorInvalidValue);
  return enqueue(stream, cudaGraphNodeTypeMemset, [=] {
    device_memory().set_open(true);
    std::memset(to, byte, size);
  });
}

// Kernels.

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* entry) {
  const std::scoped_lock lock(device_in_use);
  if (!kernels.contains(entry)) return refuse(cudaErrorInvalidDeviceFunction);
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = architecture();
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* entry, cudaFuncAttribute attribute, int value) {
  const std::scoped_lock lock(device_in_use);
  if (!kernels.contains(entry)) return refuse(cudaErrorInvalidDeviceFunction);
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (std::cmp_greater(value, shared_capacity())) return refuse(cudaErrorInvalidValue);
  kernels.at(entry).shared_limit = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* /*count*/, const void* /*entry*/,
                                           const cudaLaunchConfig_t* /*config*/) {
  return refuse(cudaErrorNotSupported);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* entry,
                                void** parameters) {
  const std::scoped_lock lock(device_in_use);
  if (!kernels.contains(entry)) return refuse(cudaErrorInvalidDeviceFunction);
  const LoadedKernel& loaded = kernels.at(entry);
  const dim3 threads = config->blockDim;
  if (!fits(config->gridDim, {0x7FFFFFFF, 65535, 65535}) || !fits(threads, {1024, 1024, 64}) ||
      threads.x * threads.y * threads.z > 1024)
    return refuse(cudaErrorInvalidConfiguration);
  if (config->dynamicSmemBytes > loaded.shared_limit) return refuse(cudaErrorInvalidValue);
  return enqueue(config->stream, cudaGraphNodeTypeKernel,
                 Launch(*config, loaded.kernel, parameters));
}

// Streams and graphs.

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return capture_of(stream) != nullptr ? refuse(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream == nullptr) return refuse(cudaErrorStreamCaptureUnsupported);
  stream->capture = std::make_unique<CUgraph_st>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = stream->capture.release();
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, std::size_t* count) {
  *count = nodes != nullptr ? std::min(*count, graph->nodes.size()) : graph->nodes.size();
  for (std::size_t i = 0; i < *count && nodes != nullptr; ++i) nodes[i] = &graph->nodes[i];
  return cudaSuccess;
}

cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  *type = node->type;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t /*stream*/) {
  for (const CUgraphNode_st& node : executable->nodes) node.run();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

// Events. They time the emulator.

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return enqueue(stream, cudaGraphNodeTypeEventRecord,
                 [event] { event->time = std::chrono::steady_clock::now(); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
