// Runs a plan.

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <memory>
#include <optional>

#include "backend/cuda/gpu.hpp"
#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/tensor_maps.hpp"

namespace nybble::cuda {
namespace {

constexpr std::int64_t kMaxGridHeight = 65535;

bool rows_aligned(MatrixView matrix, int bytes) {
  return reinterpret_cast<std::uintptr_t>(matrix.data) % bytes == 0 &&
         (matrix.rows == 1 || matrix.stride * size_of(matrix.dtype) % bytes == 0);
}

bool has_aligned_pairs(const Problem& problem) {
  const MatrixView d = problem.d;
  return d.dtype != DType::f32 && d.cols % 2 == 0 && !problem.epilogue.gated && rows_aligned(d, 4);
}

bool has_simple_output(const Problem& problem) {
  return has_aligned_pairs(problem) && problem.epilogue.beta == 0 &&
         problem.epilogue.activation == Activation::none;
}

/// False if the kernel cannot read A where and as it is.
bool is_usable(MatrixView a, const MatrixSpec& b, const Plan& plan) {
  if (b.permuted_cols != 0 || !rows_aligned(a, 16)) return false;
  if (plan.loop == Loop::plain) return a.dtype == DType::f32 && a.cols % kTile.cols == 0;
  return plan.kernel().uses_fp8() ? a.cols % kStepCols == 0 : a.rows == 1 || a.stride >= a.cols;
}

std::int64_t padded_cols(const Problem& problem) {
  return round_up(problem.b->spec().stored_cols(), kTile.cols);
}

/// The bytes that a call needs for each purpose. They lie in this order.
struct Scratch {
  std::size_t staged = 0;
  std::size_t quantized = 0;
  std::size_t scales = 0;
  std::size_t partials = 0;

  Scratch(const Problem& problem, std::optional<DType> stage_as, bool fp8,
          std::size_t partial_bytes)
      : partials(partial_bytes) {
    const std::size_t elements = problem.a.rows * padded_cols(problem);
    if (stage_as) staged = elements * size_of(*stage_as);
    if (!fp8) return;
    quantized = elements;
    scales = sizeof(float) * round_up(problem.a.rows, kFp8Tokens);
  }

  [[nodiscard]] std::size_t size() const { return staged + quantized + scales + partials; }
};

template <class T>
const T* section(const PackedMatrix& matrix, std::int64_t position) {
  return reinterpret_cast<const T*>(matrix.data() + position);
}

Weights weights_of(const PackedMatrix& b, const ImageLayout& image) {
  const PackedLayout& layout = image.packed;
  const Format& format = b.spec().format;
  return {.codes = b.data(),
          .records = b.data() + layout.records,
          .row_ranges = section<RowRange>(b, image.row_ranges),
          .unit_table = section<float>(b, image.unit_table),
          .nested_table = section<float>(b, layout.nested_table),
          .nested_offset = section<float>(b, layout.nested_offset),
          .nested_scales = section<float>(b, layout.nested_scales),
          .panel_record_bytes = layout.panel_record_bytes,
          .panels = static_cast<int>(layout.panels),
          .tiles = static_cast<int>(layout.tiles),
          .groups = static_cast<int>(b.spec().groups()),
          .group_steps = Divisor(layout.group_cols / kStepCols),
          .record = layout.record,
          .floats = FloatPair::of(format.scale),
          .scale = format.scale,
          .offset = format.offset};
}

/// Queues kernels on a stream.
struct Queue {
  cudaStream_t stream;
  bool dependent_launch;

  struct Geometry {
    std::int64_t width;
    std::int64_t height;
    int threads;
    int shared_bytes = 0;
    bool clustered = false;  ///< Each column of the grid is a cluster.
  };

  template <class... Parameters>
  void launch(const void* kernel, const Geometry& geometry, const Parameters&... parameters) const {
    const auto height = static_cast<unsigned>(std::min(geometry.height, kMaxGridHeight));
    std::array<cudaLaunchAttribute, 2> attributes{};
    unsigned count = 0;
    if (dependent_launch) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (geometry.clustered) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {1, height, 1};
    }
    const cudaLaunchConfig_t config{{static_cast<unsigned>(geometry.width), height, 1},
                                    {static_cast<unsigned>(geometry.threads), 1, 1},
                                    static_cast<std::size_t>(geometry.shared_bytes),
                                    stream,
                                    attributes.data(),
                                    count};
    std::array<void*, sizeof...(Parameters)> pointers = {const_cast<Parameters*>(&parameters)...};
    check(cudaLaunchKernelExC(&config, kernel, pointers.data()), "launching a kernel");
  }
};

Activations activations_of(MatrixView a) {
  // The stride of a single row means nothing, but a tensor map checks it.
  const std::int64_t stride = a.rows == 1 ? round_up(a.cols, kTile.cols) : a.stride;
  return {static_cast<const std::byte*>(a.data), stride * size_of(a.dtype),
          a.cols * size_of(a.dtype), static_cast<int>(a.rows), nullptr};
}

/// Queues the kernels that make A what the main loop needs.
Activations prepare_activations(const Queue& queue, const Problem& problem,
                                const PackedLayout& layout, DType type, const Scratch& scratch,
                                std::byte* workspace) {
  MatrixView a = problem.a;
  if (scratch.staged != 0) {
    const MutableMatrixView to{workspace, type, a.rows, layout.padded_cols()};
    const auto* permutation = layout.spec.permuted_cols != 0
                                  ? section<std::int32_t>(*problem.b, layout.permutation)
                                  : nullptr;
    queue.launch(staging_entry(),
                 {ceil_div(to.cols, kElementwiseThreads), ceil_div(a.rows, 4), kElementwiseThreads},
                 Staging{a, permutation, static_cast<int>(layout.spec.stored_cols()), to});
    a = to;
  }
  if (scratch.quantized == 0) return activations_of(a);
  std::byte* codes = workspace + scratch.staged;
  const Quantizing quantizing{activations_of(a), type, codes,
                              static_cast<int>(layout.padded_cols()),
                              reinterpret_cast<float*>(codes + scratch.quantized)};
  queue.launch(quantizing_entry(), {a.rows, 1, kElementwiseThreads}, quantizing);
  return {codes, layout.padded_cols(), layout.padded_cols(), quantizing.from.tokens,
          quantizing.scales};
}

struct FreeInStreamOrder {
  cudaStream_t stream;
  void operator()(void* memory) const { cudaFreeAsync(memory, stream); }
};

}  // namespace

Job job_of(const Problem& problem, const Options& options) {
  return {.b = problem.b->spec(),
          .type = problem.a.dtype,
          .tokens = static_cast<int>(problem.a.rows),
          .simple_output = has_simple_output(problem) && problem.d.dtype == problem.a.dtype,
          .batch_invariant = options.batch_invariant,
          .precision = options.precision};
}

std::size_t Gpu::workspace_size(const Problem& problem, const Options& options) const {
  const Job job = job_of(problem, options);
  if (!runs_on_tensor_cores(capabilities_, job))
    return Scratch(problem, DType::f32, false, 0).size();
  return Scratch(problem, job.type, may_use_fp8(capabilities_, job),
                 partials_limit(capabilities_, job.b, job.tokens))
      .size();
}

void Gpu::run(const Plan& plan, const Problem& problem, const Options& options) const {
  const CurrentDevice current(index_);
  const Queue queue{stream_of(options.context), capabilities_.has_dependent_launch()};
  const PackedMatrix& b = *problem.b;
  const ImageLayout image(b.spec());
  const Tiling& tiling = plan.tiling;
  const std::int64_t tokens = problem.a.rows;

  const DType type = plan.loop == Loop::plain ? DType::f32 : problem.a.dtype;
  const bool reduces = plan.loop == Loop::mma && tiling.splits > 1;
  const Scratch scratch(
      problem, is_usable(problem.a, b.spec(), plan) ? std::nullopt : std::optional(type),
      plan.kernel().uses_fp8(), reduces ? partial_bytes(b.spec(), tokens, tiling.splits) : 0);
  std::unique_ptr<void, FreeInStreamOrder> borrowed(nullptr, {queue.stream});
  if (options.workspace.empty() && scratch.size() != 0) {
    require(scratch_pool_ != nullptr, "this call needs a workspace, as the ", model_,
            " has no memory pools");
    void* memory = nullptr;
    check(cudaMallocFromPoolAsync(&memory, scratch.size(), scratch_pool_, queue.stream),
          "allocating a workspace");
    borrowed.reset(memory);
  }
  assert(borrowed || scratch.size() <= options.workspace.size());
  std::byte* workspace =
      borrowed ? static_cast<std::byte*>(borrowed.get()) : options.workspace.data();

  const Arguments args{
      .b = weights_of(b, image),
      .a = prepare_activations(queue, problem, image.packed, type, scratch, workspace),
      .out = {problem.d, problem.epilogue, problem.device_rows, static_cast<int>(b.rows()),
              has_simple_output(problem), has_aligned_pairs(problem)},
      .tiling = tiling,
      .partials = workspace + (scratch.size() - scratch.partials)};
  const void* kernel = prepared_kernel(plan, type);
  if (plan.loop == Loop::tma) {
    queue.launch(kernel,
                 {plan.blocks, tiling.splits, plan.threads, plan.shared_bytes, tiling.splits > 1},
                 args, tensor_maps(args, static_cast<int>(image.packed.tile_bytes)));
  } else {
    const int height = plan.loop == Loop::plain ? tiling.token_tiles : tiling.splits;
    queue.launch(kernel, {plan.blocks, height, plan.threads, plan.shared_bytes}, args);
  }
  if (reduces) {
    queue.launch(reduction_entry(),
                 {ceil_div(b.rows(), kElementwiseThreads / kLanes * kStripRows),
                  ceil_div(tokens, 8), kElementwiseThreads},
                 args);
  }
}

}  // namespace nybble::cuda
