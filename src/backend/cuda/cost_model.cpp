#include "backend/cuda/cost_model.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <initializer_list>

namespace nybble::cuda {
namespace {

constexpr double kClocksPerMicrosecond = 1800;
constexpr double kMegabyte = 1e6;
constexpr int kSchedulers = 4;

/// Roughly the instructions with which a warp decodes a strip of a tile.
double decode_instructions(const Scheme& scheme) {
  double count = scheme.code == Code::integer || scheme.code == Code::table ? 100 : 130;
  if (scheme.code == Code::integer && scheme.offsets == kNoOffset) count = 72;
  if (!std::has_single_bit(static_cast<unsigned>(scheme.bits))) count += 60;
  const double a_scale = scheme.has_fixed_records() ? 20 : (scheme.offsets == kAnyKind ? 110 : 50);
  return count + (scheme.scale_steps == 1 ? 2 * a_scale : a_scale);
}

/// Limits overlap, but not perfectly: the time is the largest, and more when another is near it.
double combined(std::initializer_list<double> limits, double sharpness) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, sharpness);
  return std::pow(sum, 1 / sharpness);
}

/// The work of the multiprocessor that has the most.
struct Load {
  double items;     ///< Tiles of D, or shares of them.
  double together;  ///< Blocks that it works on at once.
  double teams;     ///< Row teams at work in an item, on average.
  bool starts_early;

  Load(const Capabilities& gpu, const Plan& plan) {
    const Tiling& tiling = plan.tiling;
    const double usable = plan.loop == Loop::tma ? gpu.clusters.at(tiling.splits) * tiling.splits
                                                 : gpu.multiprocessors;
    const int resident = resident_blocks(gpu, plan);
    const double blocks = std::ceil(static_cast<double>(plan.blocks) * tiling.splits / usable);
    items = std::ceil(static_cast<double>(tiling.row_tiles.pieces()) * tiling.token_tiles *
                      tiling.splits / usable);
    together = std::min<double>(blocks, resident);
    starts_early = resident >= 2 * blocks;
    const Range last = tiling.row_tiles[tiling.row_tiles.pieces() - 1];
    const double longer =
        std::ceil(static_cast<double>(last.begin - (last.size * (tiling.row_tiles.pieces() - 1))) *
                  tiling.token_tiles * tiling.splits / usable);
    teams = last.size + (longer / items);
  }
};

}  // namespace

const Costs& fitted_costs(Loop loop) {
  static constexpr Costs kTma = {1.3,   15,    1.5,   41.8, 0.958, 0.0265, 2.17, 62.6, 1850,
                                 0.256, 15.5,  1.54,  33.8, 0.316, 0.476,  11,   9.48, 0.584,
                                 0.12,  0.071, 0.351, 7.54, 18.3,  22.9,   1.86, 3.18};
  static constexpr Costs kMma = {1.24,  149,  5.07,  70.4, 1.66, 0.0258, 1.59,  305,  1080,
                                 0.27,  14.4, 1.37,  26.6, 1.52, 0.261,  3.36,  2.69, 0.174,
                                 0.207, 0.75, 0.155, 3.4,  61,   14.8,   0.528, 2.86};
  return loop == Loop::tma ? kTma : kMma;
}

double estimate_time(const Capabilities& gpu, const Job& job, const Plan& plan,
                     const Costs& costs) {
  const Tiling& tiling = plan.tiling;
  const KernelShape kernel = plan.kernel();
  const Scheme& scheme = kSchemes.at(plan.scheme).scheme;
  const Load load(gpu, plan);
  const double rings = plan.loop == Loop::mma ? tiling.k_teams : 1;
  const double strips = load.teams * tiling.k_teams * kernel.team_strips();

  // One stage of each of a block's rings.
  const double decoding = decode_instructions(scheme);
  const double multiplying = kernel.uses_wgmma() ? costs.wgmma : costs.mma * tiling.tokens;
  const double warp =
      costs.tile + (kernel.warp_strips() * ((costs.decode * decoding) + multiplying));
  const double warps = tiling.row_teams * tiling.k_teams * kernel.team_warps() * load.together;
  const double busiest_scheduler =
      std::ceil(warps / kSchedulers) * load.teams / tiling.row_teams / load.together;
  const double stage_bytes = rings * tiling.stage_bytes;
  const double stage = combined({busiest_scheduler * warp, costs.tensor * strips * tiling.tokens,
                                 costs.supply * stage_bytes,
                                 (costs.lone_tile + (costs.lone_warp * warp)) / load.together,
                                 costs.load_latency / (tiling.stages - 1) / load.together},
                                costs.sharpness) /
                       kClocksPerMicrosecond;

  const double stages = load.items * tiling.depths.longest();
  const double weights = static_cast<double>(job.b.rows) * static_cast<double>(job.b.stored_cols());
  const double weight_bytes =
      (scheme.bits / 8.0) + (static_cast<double>(tiling.window_bytes) * rings / tiling.k_teams /
                             (kTile.rows * kTile.cols));
  const double decoded = weights * tiling.token_tiles / 1e9;
  const double loop = combined(
      {stages * stage, costs.memory * weights * weight_bytes / kMegabyte,
       costs.lone_stream * stages * strips * kStripRows * kTile.cols * weight_bytes /
           tiling.token_tiles / kMegabyte,
       decoded * ((costs.multiply_power * tiling.tokens) + (costs.decode_power * decoding / 100))},
      costs.sharpness);

  const double start =
      costs.launch + (load.starts_early ? 0 : costs.late_start) +
      (costs.crowding * (load.together - 1)) +
      ((costs.first_stage + (costs.ring * std::min(tiling.stages, tiling.depths.longest()))) *
       stage_bytes / kMegabyte);
  const double sums = strips * (tiling.tokens / 8.0) * kUnitBytes / kMegabyte;
  double end = costs.output_size * sums / 2;
  if (!tiling.direct) {
    end = costs.exchange + (costs.split * std::log2(tiling.splits)) +
          (tiling.sums_at == 0 ? costs.shared_sums : 0) +
          (sums * (costs.exchange_size + (costs.split_size * (1 - (1.0 / tiling.splits)))));
  }
  // A block that takes one item pays for its start each time; one that takes many, only once.
  const double turns = load.items / load.together;
  return (start * (tiling.direct ? 1 : turns)) + loop + (costs.last_stage * stage) + (end * turns);
}

}  // namespace nybble::cuda
