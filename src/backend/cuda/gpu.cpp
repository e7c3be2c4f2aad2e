// Finds out what a GPU can do.

#include "backend/cuda/gpu.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "backend/cuda/fp8_launch.hpp"
#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/scaled_launch.hpp"
#include "support/text.hpp"

namespace nybble::cuda {
namespace {

/// Limits the capabilities to those of the architecture that the environment names, if any.
void apply_forced_architecture(Capabilities& gpu, const std::string& model) {
  const char* forced = std::getenv("NYBBLE_CUDA_ARCH");
  if (forced == nullptr || *forced == '\0') return;
  struct Path {
    int architecture;
    int needs;  ///< The oldest GPU that has the instructions which this path uses.
    int shared_kilobytes;
  };
  constexpr std::array<Path, 7> kPaths = {{{75, 75, 64},
                                           {80, 80, 163},
                                           {86, 80, 99},
                                           {89, 80, 99},
                                           {90, 90, 227},
                                           {100, 90, 227},
                                           {120, 90, 99}}};
  const auto* path = std::ranges::find(kPaths, parse_int(forced).value_or(0), &Path::architecture);
  require(path != kPaths.end(), "NYBBLE_CUDA_ARCH is '", forced,
          "'; expected 75, 80, 86, 89, 90, 100 or 120");
  if (gpu.architecture < path->needs || (path->architecture == 90 && gpu.architecture != 90)) {
    fail(ErrorKind::no_device, "NYBBLE_CUDA_ARCH is ", forced, ", but the ", model,
         " runs code for sm_", gpu.architecture);
  }
  gpu.architecture = path->architecture;
  gpu.shared_bytes = std::min(gpu.shared_bytes, path->shared_kilobytes * 1024);
}

std::uint32_t built_schemes(Loop loop) {
  std::uint32_t schemes = 0;
  for (int i = 0; i < std::ssize(kSchemes); ++i) schemes |= is_built(loop, i) ? 1U << i : 0;
  return schemes;
}

/// Kernels can only share a multiprocessor if they divide its memory alike.
void prefer_shared_memory(const void* kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "loading a kernel");
}

cudaMemPool_t create_scratch_pool(int device) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "creating a memory pool");
  // By default a pool gives everything back at each synchronization, and the next call is slow.
  std::uint64_t kept_bytes = 64 << 20;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
        "configuring a memory pool");
  return pool;
}

}  // namespace

Gpu::Gpu(int index) : index_(index) {
  const CurrentDevice current(index);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading the device's properties");
  model_ = properties.name;
  const int hardware = (properties.major * 10) + properties.minor;

  // The code that runs may be older than the device, and then lacks the newer instructions.
  cudaFuncAttributes code{};
  if (const cudaError_t status = cudaFuncGetAttributes(&code, staging_entry());
      status != cudaSuccess) {
    cudaGetLastError();
    fail(ErrorKind::no_device, "this build cannot run on the ", model_, " (",
         cudaGetErrorString(status), "); build with CMAKE_CUDA_ARCHITECTURES=", hardware);
  }
  capabilities_ = {.architecture = code.ptxVersion,
                   .multiprocessors = properties.multiProcessorCount,
                   .shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin)};
  apply_forced_architecture(capabilities_, model_);
  const bool hopper = capabilities_.architecture == 90 && hardware == 90;
  if (hopper && built_schemes(Loop::tma) != 0) capabilities_.loop = Loop::tma;
  capabilities_.has_bulk_loop = hopper && built_schemes(Loop::bulk) != 0;
  if (capabilities_.has_bulk_loop) {
    prefer_shared_memory(sorting_entry());
    prefer_shared_memory(combining_entry());
  }
  if (capabilities_.architecture >= 80) capabilities_.schemes = built_schemes(capabilities_.loop);
  if (capabilities_.loop == Loop::tma) {
    count_clusters();
    for (const void* before_loop :
         {staging_entry(), preparing_entry(false), finishing_entry(false)})
      prefer_shared_memory(before_loop);
  }
  capabilities_.has_scaled_loop = capabilities_.architecture / 10 == 12 && load_scaled_loop();
  capabilities_.has_fp8_loop =
      capabilities_.loop == Loop::tma && load_fp8_loop(capabilities_.shared_bytes);
  if (properties.memoryPoolsSupported != 0) scratch_pool_ = create_scratch_pool(index);
  tuning_cache_ = std::make_unique<TuningCache>(tuning_cache_path(model_, capabilities_));
}

bool Gpu::holds(const void* memory) const {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, memory), "locating memory");
  if (attributes.type != cudaMemoryTypeDevice) return attributes.type == cudaMemoryTypeManaged;
  require(attributes.device == index_, "a tensor is on cuda:", attributes.device,
          "; expected it on cuda:", index_, " or on the host");
  return true;
}

std::shared_ptr<void> Gpu::scratch(std::size_t size, const Context& context) const {
  return scratch_pool_ != nullptr ? borrow(size, context) : allocate(size);
}

std::shared_ptr<void> Gpu::allocate(std::size_t size) const {
  const CurrentDevice current(index_);
  void* memory = nullptr;
  check(cudaMalloc(&memory, size), concat("allocating ", size, " bytes on the ", model_).c_str());
  return {memory, [index = index_](void* block) { release_on(index, [&] { cudaFree(block); }); }};
}

std::shared_ptr<void> Gpu::borrow(std::size_t size, const Context& context) const {
  require(scratch_pool_ != nullptr, "this call needs a workspace, as the ", model_,
          " has no memory pools");
  const CurrentDevice current(index_);
  void* memory = nullptr;
  check(cudaMallocFromPoolAsync(&memory, size, scratch_pool_, stream_of(context)),
        "allocating a workspace");
  return {memory, [index = index_, stream = stream_of(context)](void* block) {
            release_on(index, [&] { cudaFreeAsync(block, stream); });
          }};
}

Workspace Gpu::workspace(std::size_t size, const Options& options) const {
  if (size == 0 || !options.workspace.empty()) {
    require(size <= options.workspace.size(), "the workspace has ", options.workspace.size(),
            " bytes; this call's kernels need ", size);
    return {nullptr, options.workspace.data()};
  }
  std::shared_ptr<void> memory = borrow(size, options.context);
  auto* data = static_cast<std::byte*>(memory.get());
  return {std::move(memory), data};
}

// A cluster lies within one group of multiprocessors, and those differ in size from chip to chip.
void Gpu::count_clusters() {
  const Plan probe{.loop = Loop::tma,
                   .scheme = std::countr_zero(capabilities_.schemes),
                   .tiling = {.tokens = 128}};
  for (unsigned size = 1; size < capabilities_.clusters.size(); ++size) {
    cudaLaunchAttribute cluster{
        .id = cudaLaunchAttributeClusterDimension, .pad = {}, .val = {.clusterDim = {1, size, 1}}};
    const cudaLaunchConfig_t config{
        .gridDim = {1, size, 1},
        .blockDim = {8 * kLanes, 1, 1},
        .dynamicSmemBytes = static_cast<std::size_t>(capabilities_.shared_bytes),
        .stream = nullptr,
        .attrs = &cluster,
        .numAttrs = 1};
    check(cudaOccupancyMaxActiveClusters(&capabilities_.clusters.at(size),
                                         prepared_kernel(probe, DType::bf16), &config),
          "counting clusters");
  }
}

const void* Gpu::prepared_kernel(const Plan& plan, DType type) const {
  const int tokens = plan.tiling.tokens;
  const void* kernel = kernel_for(plan.loop, {plan.scheme, type, tokens, plan.grouped});
  if (plan.loop == Loop::plain) return kernel;
  const int variant =
      (plan.grouped ? 4 : 0) + (plan.loop != Loop::mma ? 2 : 0) + (type == DType::f16 ? 1 : 0);
  const auto tile = plan.tiling.f32 ? std::ssize(kTokenTiles)
                                    : std::ranges::find(kTokenTiles, tokens) - kTokenTiles.begin();
  const std::uint64_t bit = std::uint64_t{1} << (tile + (8 * variant));
  std::atomic<std::uint64_t>& prepared = prepared_.at(plan.scheme);
  if ((prepared & bit) == 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               capabilities_.shared_bytes),
          "loading a kernel");
    if (plan.kernel().has_producers()) prefer_shared_memory(kernel);
    prepared |= bit;
  }
  return kernel;
}

}  // namespace nybble::cuda
