#include "backend/cuda/fp8_launch.hpp"

#include <algorithm>

#include "backend/cuda/built_schemes.hpp"
#include "backend/cuda/fp8_arguments.hpp"
#include "backend/cuda/task_launch.hpp"
#include "backend/cuda/tensor_maps.hpp"
#include "backend/problem.hpp"

namespace nybble::cuda {
namespace {

const void* kernel() {
  if constexpr (kBuiltFp8Loop) {
    return fp8_loop_entry();
  } else {
    return nullptr;
  }
}

Tiling tiling_for(const PackedLayout& b, std::int64_t tokens) {
  constexpr KernelShape kShape{Loop::tma, kFp8Tokens};
  constexpr int kPanels = kFp8Teams * kShape.team_panels();
  const auto row_tiles = static_cast<int>(round_up(ceil_div(b.panels, kPanels), kFp8Sharers));
  Tiling tiling{.tokens = kFp8Tokens,
                .row_teams = kFp8Teams,
                .sharers = kFp8Sharers,
                .stages = kFp8Stages,
                .token_tiles = static_cast<int>(ceil_div(tokens, kFp8Tokens)),
                .row_tiles = Partition(row_tiles * kFp8Teams, row_tiles),
                .depths = Partition(static_cast<int>(b.tiles), 1),
                .direct = true,
                .prefetch_stages = 2,
                .stage_tokens = kFp8Tokens,
                .codes_at = kFp8Tokens * kLineBytes,
                .window_bytes = b.record.bytes};
  tiling.windows_at = tiling.codes_at + (kPanels * static_cast<int>(b.tile_bytes));
  tiling.stage_bytes =
      round_up(tiling.windows_at + (kPanels * tiling.window_bytes) + kFp8ScaleBytes, 1024);
  tiling.barriers_at = kFp8Stages * tiling.stage_bytes;
  return tiling;
}

}  // namespace

bool load_fp8_loop(int shared_bytes) {
  if (kernel() == nullptr) return false;
  check(cudaFuncSetAttribute(kernel(), cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "loading a kernel");
  return true;
}

bool takes_fp8_loop(const Capabilities& gpu, const Problem& problem, const Options& options) {
  if (!gpu.has_fp8_loop || !problem.scaled_a || options.batch_invariant) return false;
  constexpr ItemShape kItem{
      kFp8Tokens, kFp8Teams * KernelShape{Loop::tma, kFp8Tokens}.team_strips() * kStripRows};
  const ScaledView& a = *problem.scaled_a;
  const MatrixSpec b = spec_of_b(problem);
  const auto fits = [](const Format& format) {
    return format.code == Code::e4m3 && (kinds(format.scale) & kFloatScales) != 0 &&
           format.group % kTile.cols == 0;
  };
  const bool scales_fit = b.format.group == 0 || b.format.scale_rows % kItem.rows == 0;
  const bool is_usable = is_aligned(a.codes, 16) && a.stride % 16 == 0 && a.stride >= a.cols &&
                         a.cols % kStepCols == 0 && b.permuted_cols == 0;
  // Its tile has one height, and K is not split.
  const bool fills_gpu =
      2 * a.rows > kItem.tokens && 4 * kItem.count(a.rows, b.rows) >= gpu.multiprocessors;
  return fits(a.format) && fits(b.format) && scales_fit && is_usable && fills_gpu;
}

void run_fp8(const Gpu& gpu, const Problem& problem, const Options& options) {
  const CurrentDevice current(gpu.index());
  const Queue queue = gpu.queue(options.context);
  const Pattern pattern = Pattern::of(problem);
  const Route route{.packs = pattern.b.scaled, .rounds = pattern.d.scaled};
  const Extent extent{problem.m(), problem.n(), problem.k()};
  const ImageLayout image(spec_of_b(problem));
  const Workspace memory = gpu.workspace(TaskScratch(route, extent.m, image).size, options);
  const Tasks tasks = task_of(problem, route, memory.data);

  const ScaledView& a = tasks.only.preparing.scaled;
  const Tiling tiling = tiling_for(image.packed, extent.m);
  Fp8Arguments args{};
  args.b = tasks.only.loop.b;
  args.a = {static_cast<const std::byte*>(a.codes), a.stride, a.cols, static_cast<int>(a.rows),
            nullptr};
  args.out = tasks.only.loop.out;
  args.tiling = tiling;
  args.scaled_a = a;
  args.b_has_blocks = pattern.b.format.group != 0;
  // Their error grows with the run. It may be as large as that of rounding D, or else well below
  // 1e-3.
  args.run_tiles = pattern.d.type == DType::bf16 ? 32 : 4;
  const std::int64_t blocks =
      std::min(std::int64_t{tiling.token_tiles} * tiling.row_tiles.pieces(),
               std::int64_t{gpu.capabilities().clusters.at(kFp8Sharers)} * kFp8Sharers);
  launch_before_loop(gpu, queue, pattern, route, tasks, extent);
  queue.launch(kernel(),
               {blocks, 1, kFp8Threads, tiling.barriers_at + kTmaBarrierBytes, kFp8Sharers}, args,
               tensor_maps(args, static_cast<int>(image.packed.tile_bytes)));
  launch_after_loop(gpu, queue, pattern, route, tasks, extent);
}

}  // namespace nybble::cuda
