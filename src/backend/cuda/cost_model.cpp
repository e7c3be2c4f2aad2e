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
/// The microseconds in which a block finds a group's item: three trips to L2. Not fitted.
constexpr double kItemLookup = 1.2;

/// Roughly the instructions with which a warp decodes a strip of a tile.
double decode_instructions(const Scheme& scheme) {
  double count = scheme.code == Code::integer || scheme.code == Code::table ? 100 : 130;
  if (scheme.code == Code::integer && scheme.offsets == kNoOffset) count = 72;
  if (!std::has_single_bit(static_cast<unsigned>(scheme.bits))) count += 60;
  double a_scale = scheme.offsets == kAnyKind ? 110 : 50;
  if (scheme.has_fixed_records()) a_scale = 20;
  return count + (scheme.scale_steps == 1 ? 2 * a_scale : a_scale);
}

/// Limits overlap, but not perfectly: the time is the largest, and more when another is near it.
double combined(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += limit * limit * limit;
  return std::cbrt(sum);
}

double weight_count(const Job& job) {
  return static_cast<double>(job.b.rows) * static_cast<double>(job.b.stored_cols()) *
         std::max(job.members, 1);
}

/// The work of the multiprocessor that has the most.
struct Load {
  double items;     ///< Tiles of D, or shares of them.
  double together;  ///< Blocks that it works on at once.
  double teams;     ///< Row teams at work in an item, on average.
  bool starts_early;

  Load(const Capabilities& gpu, const Plan& plan) {
    const Tiling& tiling = plan.tiling;
    const double usable = plan.loop == Loop::tma
                              ? gpu.clusters.at(tiling.cluster_size()) * tiling.cluster_size()
                              : gpu.multiprocessors;
    const int resident = resident_blocks(gpu, plan);
    const double blocks = std::ceil(static_cast<double>(plan.blocks) * tiling.splits / usable);
    items = std::ceil(static_cast<double>(tiling.row_tiles.pieces()) * tiling.token_tiles *
                      tiling.splits / usable);
    together = std::min<double>(blocks, resident);
    starts_early = resident >= 2 * blocks;

    const double longer = std::ceil(static_cast<double>(tiling.row_tiles.longer()) *
                                    tiling.token_tiles * tiling.splits / usable);
    teams = tiling.row_tiles.shortest() + (longer / items);
  }
};

/// The bulk loop's blocks take many short items. Its constants were fitted to products of experts.
double estimate_bulk_time(const Capabilities& gpu, const Job& job, const Plan& plan) {
  constexpr double kLaunch = 3.8;  // Microseconds, as the next three.
  constexpr double kItem = 1.3;
  constexpr double kRingMegabyte = 4.3;  // The first items' loads queue behind each other's.
  constexpr double kWeightMegabyte = 0.40;
  constexpr double kStripClocks = 22;   // Clocks, beside those that decode.
  constexpr double kWgmmaClocks = 5.9;  // For each token.
  constexpr double kLoadClocks = 1000;
  constexpr double kBusyScheduler = 0.92;  // For each clock of a warp's own.
  constexpr double kLoneWarp = 1.5;

  const Tiling& tiling = plan.tiling;
  const KernelShape kernel = plan.kernel();
  const Scheme& scheme = kSchemes.at(plan.scheme).scheme;
  const int height = kernel.height_for(ceil_div(job.tokens, tiling.token_tiles));
  const double warp = (kernel.warp_strips() * (decode_instructions(scheme) + kStripClocks)) +
                      (kernel.uses_wgmma() ? kWgmmaClocks * height : 0);
  const int warps = tiling.row_teams * tiling.k_teams * kernel.team_warps();
  const double stage = combined({kBusyScheduler * ceil_div(warps, kSchedulers) * warp,
                                 kLoneWarp * warp, kLoadClocks / (tiling.stages - 1)}) /
                       kClocksPerMicrosecond;
  const double rounds = std::ceil(static_cast<double>(tiling.row_tiles.pieces()) *
                                  tiling.token_tiles / gpu.multiprocessors);
  return kLaunch + (kRingMegabyte * tiling.stages * tiling.stage_bytes / kMegabyte) +
         combined({rounds * ((tiling.depths.longest() * stage) + kItem),
                   kWeightMegabyte * weight_count(job) * scheme.bits / 8 / kMegabyte});
}

}  // namespace

const Costs& fitted_costs(Loop loop) {
  static constexpr Costs kTma = {1.06,   12.2,   6.39,   50.4, 0.937, 0.0231, 1.72, 29.7, 1810,
                                 0.239,  11,     1.7,    26.5, 0.104, 0.893,  3.08, 10.9, 1.18,
                                 0.0964, 0.0197, 0.302,  8.13, 10.8,  34.2,   2.71, 2.46, 0.513,
                                 1.99,   0.397,  0.0387, 1.79, 0.411, 1.51,   30};
  static constexpr Costs kMma = {1.21,  121,  6.8,   76.4, 1.09, 0.0271, 1.23,  416,  1190,
                                 0.298, 9.75, 0.899, 19.7, 1.62, 0.151,  1.23,  2.74, 0.0919,
                                 0.261, 1.1,  0.19,  1.23, 30.6, 15.1,   0.651, 1.2,  0.493,
                                 3,     0.6,  0.1,   0.01, 0.2,  1.2,    20};
  return loop == Loop::tma ? kTma : kMma;
}

double estimate_time(const Capabilities& gpu, const Job& job, const Plan& plan,
                     const Costs& costs) {
  if (plan.loop == Loop::bulk) return estimate_bulk_time(gpu, job, plan);
  const Tiling& tiling = plan.tiling;
  const KernelShape kernel = plan.kernel();
  const Scheme& scheme = kSchemes.at(plan.scheme).scheme;
  const Load load(gpu, plan);
  const double rings = plan.loop == Loop::mma ? tiling.k_teams : 1;
  const double strips = load.teams * tiling.k_teams * kernel.team_strips();

  // One stage of each of a block's rings.
  const double decoding = decode_instructions(scheme) + (kernel.uses_fp8() ? 64 : 0);
  const double lowered = kernel.uses_wgmma() ? tiling.tokens - tiling.stage_tokens : 0;
  const double products =
      (tiling.tokens - ((1 - costs.lowered) * lowered)) * (kernel.uses_fp8() ? costs.fp8 : 1);
  const double multiplying =
      kernel.uses_wgmma() ? costs.wgmma
                          : (costs.mma * tiling.tokens) + (costs.f32_part * (kernel.parts() - 1));
  const double warp =
      costs.tile + (kernel.warp_strips() * ((costs.decode * decoding) + multiplying));
  const double warps = tiling.row_teams * tiling.k_teams * kernel.team_warps() * load.together;
  const double busiest_scheduler =
      std::ceil(warps / kSchedulers) * load.teams / tiling.row_teams / load.together;
  const double stage_bytes = rings * tiling.stage_bytes;
  const double supplied =
      stage_bytes - (tiling.sharers > 1 ? (1 - costs.multicast) * tiling.codes_at : 0);
  const double waiting = kernel.uses_wgmma() ? costs.lone_team * products : 0;
  const double stage =
      combined(
          {busiest_scheduler * warp, costs.tensor * strips * products, costs.supply * supplied,
           (costs.lone_tile +
            (costs.lone_warp * warp * (tiling.tokens == 128 ? costs.unbuffered : 1)) + waiting) /
               load.together,
           costs.load_latency / (tiling.stages - 1) / load.together}) /
      kClocksPerMicrosecond;

  const double stages = load.items * tiling.depths.longest();
  const double weights = weight_count(job);
  const double weight_bytes =
      (scheme.bits / 8.0) + (static_cast<double>(tiling.window_bytes) * rings / tiling.k_teams /
                             (kTile.rows * kTile.cols));
  const double decoded = weights * tiling.token_tiles / 1e9;
  const double loop = combined(
      {stages * stage, costs.memory * weights * weight_bytes / kMegabyte,
       costs.lone_stream * stages * strips * kStripRows * kTile.cols * weight_bytes /
           tiling.token_tiles / kMegabyte,
       decoded * ((costs.multiply_power * products) + (costs.decode_power * decoding / 100)) +
           (costs.supply_power * stages * supplied *
            std::min(plan.blocks * tiling.splits, gpu.multiprocessors) / 1e9)});

  const double start =
      costs.launch + (plan.grouped ? kItemLookup : 0) + (load.starts_early ? 0 : costs.late_start) +
      (costs.crowding * (load.together - 1)) + (tiling.sharers > 1 ? costs.sharing : 0) +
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
  const double activations =
      static_cast<double>(job.tokens) * static_cast<double>(job.b.cols) / 1e6;
  const double quantizing = kernel.uses_fp8() ? 2 + (costs.quantizing * activations) : 0;
  return quantizing + (start * (tiling.direct ? 1 : turns)) + loop + (costs.last_stage * stage) +
         (end * turns);
}

}  // namespace nybble::cuda
