// Runs a plan.

#include <algorithm>
#include <cstdint>
#include <memory>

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
bool is_usable(MatrixView a, const MatrixSpec& b, Loop loop) {
  const bool fits_loop = loop == Loop::plain ? a.dtype == DType::f32 && a.cols % kTile.cols == 0
                                             : a.rows == 1 || a.stride >= a.cols;
  return b.permuted_cols == 0 && rows_aligned(a, 16) && fits_loop;
}

std::size_t staged_bytes(const Problem& problem, DType type) {
  return round_up(
      problem.a.rows * round_up(problem.b->spec().stored_cols(), kTile.cols) * size_of(type),
      Buffer::kAlignment);
}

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
          .batch_invariant = options.batch_invariant};
}

std::size_t Gpu::workspace_size(const Problem& problem) const {
  const MatrixSpec& b = problem.b->spec();
  const bool plain = !runs_on_tensor_cores(capabilities_, b.format, problem.a.dtype);
  return plain ? staged_bytes(problem, DType::f32)
               : staged_bytes(problem, problem.a.dtype) +
                     partials_limit(capabilities_, b, problem.a.rows);
}

void Gpu::run(const Plan& plan, const Problem& problem, const Options& options) const {
  const CurrentDevice current(index_);
  const Queue queue{stream_of(options.context), capabilities_.has_dependent_launch()};
  const PackedMatrix& b = *problem.b;
  const ImageLayout image(b.spec());
  const Tiling& tiling = plan.tiling;
  const std::int64_t tokens = problem.a.rows;

  const DType type = plan.loop == Loop::plain ? DType::f32 : problem.a.dtype;
  const std::size_t staged =
      is_usable(problem.a, b.spec(), plan.loop) ? 0 : staged_bytes(problem, type);
  const bool reduces = plan.loop == Loop::mma && tiling.splits > 1;
  const std::size_t partials =
      reduces ? sizeof(float) * tiling.splits * round_up(tokens, 8) * image.packed.padded_rows()
              : 0;
  void* workspace = options.workspace.data();
  std::unique_ptr<void, FreeInStreamOrder> borrowed(nullptr, {queue.stream});
  if (options.workspace.empty() && staged + partials != 0) {
    check(cudaMallocFromPoolAsync(&workspace, staged + partials, scratch_pool_, queue.stream),
          "allocating a workspace");
    borrowed.reset(workspace);
  }

  MatrixView a = problem.a;
  if (staged != 0) {
    const MutableMatrixView to{workspace, type, tokens, image.packed.padded_cols()};
    const bool permuted = b.spec().permuted_cols != 0;
    queue.launch(staging_entry(),
                 {ceil_div(to.cols, kElementwiseThreads), ceil_div(tokens, 4), kElementwiseThreads},
                 Staging{a, permuted ? section<std::int32_t>(b, image.packed.permutation) : nullptr,
                         static_cast<int>(b.spec().stored_cols()), to});
    a = to;
  }

  const Arguments args{
      .b = weights_of(b, image),
      .a = {a.data, tokens == 1 ? image.packed.padded_cols() : a.stride, static_cast<int>(tokens),
            static_cast<int>(a.cols)},
      .out = {problem.d, problem.epilogue, problem.device_rows, static_cast<int>(b.rows()),
              has_simple_output(problem), has_aligned_pairs(problem)},
      .tiling = tiling,
      .partials = reduces ? static_cast<std::byte*>(workspace) + staged : nullptr};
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
