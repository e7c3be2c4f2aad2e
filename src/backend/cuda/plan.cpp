// Lists the plans that fit a job.

#include "backend/cuda/plan.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "backend/cuda/group_arguments.hpp"
#include "backend/cuda/route.hpp"
#include "support/fail.hpp"

namespace nybble::cuda {
namespace {

std::optional<int> first_scheme(const Format& format, std::uint32_t allowed) {
  for (int i = 0; i < std::ssize(kSchemes); ++i) {
    if ((allowed >> i & 1) != 0 && kSchemes[i].scheme.serves(format)) return i;
  }
  return std::nullopt;
}

/// The most of a panel's records that a stage of `tiles` tiles needs.
int window_bytes(const PackedLayout& layout, int tiles) {
  const RecordShape& record = layout.record;
  const std::int64_t span = record.header_bytes != 0 ? kBlockCols : layout.group_cols;
  const std::int64_t cols = std::int64_t{tiles} * kTile.cols;
  // Stages start at multiples of the divisor within a span; the latest start reaches the most.
  const std::int64_t spans = ceil_div(span - std::gcd(span, cols) + cols, span);
  return static_cast<int>(
      std::min(record.header_at(spans << record.block_shift), layout.panel_record_bytes));
}

std::int64_t items_of(const Tiling& tiling) {
  return std::int64_t{tiling.row_tiles.pieces()} * tiling.token_tiles;
}

/// Makes the plans of one kernel.
class Planner {
 public:
  Planner(const Capabilities& gpu, const Job& job, KernelShape kernel, int scheme,
          const std::function<void(const Plan&)>& visit)
      : gpu_(gpu),
        job_(job),
        layout_(job.b, kTile),
        kernel_(kernel),
        scheme_(scheme),
        visit_(visit),
        teams_(static_cast<int>(ceil_div(layout_.panels, kernel.team_panels()))) {}

  void run() const {
    constexpr int kMaxRowTeams = 8;
    const int most_warps =
        std::min(16, kernel_.resident_warps(kSchemes[scheme_].scheme) - kernel_.producer_warps());
    for (int row_teams = 1; row_teams <= std::min(kMaxRowTeams, teams_); ++row_teams) {
      for (const int k_teams : {1, 2, 3, 4, 6, 8, kMaxKTeams}) {
        const int warps = row_teams * k_teams * kernel_.team_warps();
        if (warps > most_warps || k_teams > layout_.tiles) break;
        if (kernel_.grouped && kernel_.uses_wgmma() && k_teams > 1) break;
        if (job_.normalizes && warps < job_.tokens) continue;
        // Every scheduler should have a warp, unless the matrix is too small for that.
        if (warps < 4 && row_teams < teams_ && k_teams < layout_.tiles && !job_.batch_invariant)
          continue;
        plans_with(row_teams, k_teams);
      }
    }
  }

 private:
  void plans_with(int row_teams, int k_teams) const {
    for (int splits = 1; splits <= kMaxSplits; splits *= 2) {
      const Plan plan = start(row_teams, k_teams, splits);
      if (splits > 1 && !may_split(plan.tiling)) break;
      if (kernel_.loop == Loop::tma) {
        for (int sharers = 1; sharers <= most_sharers(plan.tiling); sharers *= 2)
          tma_plans(plan, sharers);
      } else if (kernel_.loop == Loop::bulk) {
        bulk_plans(plan);
      } else {
        mma_plans(plan);
      }
    }
  }

  /// A group's members may have more tokens than the typical one.
  [[nodiscard]] int stage_tokens(int token_tiles) const {
    if (kernel_.trims_stages()) return std::min(kernel_.tokens, job_.tokens);
    return kernel_.grouped ? kernel_.tokens
                           : kernel_.height_for(ceil_div(job_.tokens, token_tiles));
  }

  /// A plan with all but its ring and its grid.
  [[nodiscard]] Plan start(int row_teams, int k_teams, int splits) const {
    const bool swizzled = kernel_.loop != Loop::mma;
    const int stage_tiles = kernel_.has_producers() ? k_teams : 1;
    const int panels = row_teams * kernel_.team_panels();
    const int copies = std::max(job_.members, 1);
    Tiling tiling{.tokens = kernel_.tokens,
                  .f32 = kernel_.f32,
                  .row_teams = row_teams,
                  .k_teams = k_teams,
                  .splits = splits,
                  .k_team_of = Divisor(row_teams * kernel_.team_warps()),
                  .token_tiles = ceil_div(job_.tokens, kernel_.tokens),
                  .row_tiles = Partition(teams_ * copies, ceil_div(teams_, row_teams) * copies),
                  .depths = Partition(static_cast<int>(ceil_div(layout_.tiles, stage_tiles)),
                                      splits * k_teams / stage_tiles)};
    tiling.stage_tokens = stage_tokens(tiling.token_tiles);
    tiling.codes_at =
        tiling.stage_tokens *
        (swizzled ? stage_tiles * kernel_.token_lines() * kLineBytes : kernel_.token_pitch());
    if (job_.normalizes) {
      tiling.normalized = {.stage_bytes = std::exchange(tiling.codes_at, 0),
                           .stage_of = Divisor(k_teams * kTile.cols / 8)};
    }
    tiling.windows_at =
        tiling.codes_at + (panels * stage_tiles * static_cast<int>(layout_.tile_bytes));
    tiling.window_bytes = window_bytes(layout_, stage_tiles);
    constexpr int kSwizzlePeriod = 1024;
    tiling.stage_bytes = round_up(tiling.windows_at + (panels * tiling.window_bytes),
                                  swizzled ? kSwizzlePeriod : 16);
    if (gpu_.has_dependent_launch()) bridge_launches(tiling);
    const int warps = (row_teams * k_teams * kernel_.team_warps()) + kernel_.producer_warps();
    return {.loop = kernel_.loop,
            .scheme = scheme_,
            .tiling = tiling,
            .threads = warps * kLanes,
            .grouped = kernel_.grouped};
  }

  /// Memory would idle for about 2 microseconds between two kernels. Fetching much more than it
  /// delivers in that time, or earlier, only takes bandwidth from the kernel that is still running.
  void bridge_launches(Tiling& tiling) const {
    constexpr std::int64_t kGapBytes = 6 << 20;
    const std::int64_t all = layout_.panels * layout_.tiles * layout_.tile_bytes;
    const std::int64_t a_stage =
        layout_.panels * tiling.splits * tiling.k_teams * layout_.tile_bytes;
    tiling.prefetch_stages = all <= kGapBytes * 3 / 2
                                 ? tiling.depths.longest()
                                 : static_cast<int>(ceil_div(kGapBytes, a_stage));
    // Loads queue behind the next kernel's prefetch, so it is let in late; but before any of our
    // blocks has left, whose place would go to a second of its blocks. Blocks drift apart as they
    // run.
    tiling.release_lead = std::max(tiling.depths.longest() - 4, 0) / 5;
    if (job_.tokens > 32) tiling.prefetch_stages = 2;  // Memory is no longer the limit.
  }

  [[nodiscard]] bool may_split(const Tiling& tiling) const {
    if (job_.members != 0) return false;
    if (layout_.tiles < std::int64_t{tiling.splits} * tiling.k_teams) return false;
    // A split that is to hold for every M must need no workspace.
    if (job_.batch_invariant) return kernel_.loop == Loop::tma;
    const std::size_t partials = partial_bytes(job_.b, job_.tokens, tiling.splits);
    return items_of(tiling) * tiling.splits <= std::int64_t{2} * gpu_.multiprocessors &&
           (kernel_.loop == Loop::tma || partials <= partials_limit(gpu_, job_.b, job_.tokens));
  }

  [[nodiscard]] int most_sharers(const Tiling& tiling) const {
    if (!kernel_.uses_wgmma()) return 1;
    return std::min({kMaxSharers, kMaxSplits / tiling.splits, tiling.row_tiles.pieces()});
  }

  [[nodiscard]] int table_bytes() const {
    return job_.b.format.has_code_table() ? kPairTableBytes : 0;
  }

  [[nodiscard]] int sums_bytes(int strips, int parts) const {
    return strips * (kernel_.tokens / 8) * parts * kUnitBytes;
  }

  void offer(Plan plan) const {
    if (plan.shared_bytes > gpu_.shared_bytes) return;
    const int sharers = plan.tiling.sharers;
    const std::int64_t resident =
        std::int64_t{resident_blocks(gpu_, plan)} *
        (sharers > 1 ? gpu_.clusters.at(sharers) * sharers : gpu_.multiprocessors);
    plan.blocks = static_cast<int>(plan.tiling.direct ? std::min(items_of(plan.tiling), resident)
                                                      : items_of(plan.tiling));
    if (kernel_.loop == Loop::tma) {
      // Room for this kernel's blocks and the next one's, but no more: given the chance, the GPU
      // puts two blocks on one multiprocessor while another stays idle. An f32 call starts with a
      // small kernel, which needs no room.
      const int kernels = kernel_.f32 ? 1 : 2;
      const auto each = static_cast<int>(
          ceil_div(std::int64_t{plan.blocks} * plan.tiling.splits, gpu_.multiprocessors));
      plan.shared_bytes =
          std::max(plan.shared_bytes, (gpu_.shared_bytes / ((kernels * each) + 1)) + 1);
    }
    visit_(plan);
  }

  void mma_plans(Plan plan) const {
    Tiling& tiling = plan.tiling;
    const int sums = sums_bytes(tiling.row_teams * kernel_.team_strips(), tiling.k_teams);
    const int item = plan.grouped ? item_bytes(Loop::mma) : 0;
    for (const int stages : {2, 3, 4, kMaxMmaStages}) {
      tiling.stages = stages;
      plan.shared_bytes =
          table_bytes() + std::max(tiling.k_teams * stages * tiling.stage_bytes, sums) + item;
      offer(plan);
    }
  }

  void bulk_plans(Plan plan) const {
    Tiling& tiling = plan.tiling;
    if (!kSchemes[scheme_].scheme.fits(job_.b.format, tiling.k_teams * kTile.cols)) return;
    tiling.direct = true;
    const int sums = kernel_.uses_wgmma()
                         ? 0
                         : sums_bytes(tiling.row_teams * kernel_.team_strips(), tiling.k_teams);
    for (const int stages : {2, 3, 4, 6, kMaxTmaStages}) {
      tiling.stages = stages;
      tiling.sums_at = stages * tiling.stage_bytes;
      plan.shared_bytes = table_bytes() + tiling.sums_at + sums + item_bytes(Loop::bulk);
      offer(plan);
    }
  }

  void tma_plans(Plan plan, int sharers) const {
    constexpr int kLongestBoxBytes = 2048;
    Tiling& tiling = plan.tiling;
    if (tiling.window_bytes > kLongestBoxBytes ||
        !kSchemes[scheme_].scheme.fits(job_.b.format, tiling.k_teams * kTile.cols))
      return;
    tiling.direct = tiling.splits == 1 && tiling.k_teams == 1;
    tiling.sharers = sharers;
    const int wave = gpu_.clusters.at(tiling.cluster_size()) * sharers;
    if (wave == 0 || round_up(tiling.row_tiles.pieces(), sharers) > teams_) return;
    tiling.row_tiles = Partition(teams_, round_up(tiling.row_tiles.pieces(), sharers));
    // More and smaller tiles, so that the last wave is full. It is no gain for a single wave.
    const std::int64_t filled =
        round_up(items_of(tiling), wave) / tiling.token_tiles / sharers * sharers;
    tma_rings(plan);
    if (tiling.row_teams > 1 && filled > tiling.row_tiles.pieces() &&
        filled * (tiling.row_teams - 1) < teams_ && items_of(tiling) > wave) {
      tiling.row_tiles = Partition(teams_, static_cast<int>(filled));
      tma_rings(plan);
    }
  }

  void tma_rings(Plan plan) const {
    Tiling& tiling = plan.tiling;
    const int strips = ceil_div(tiling.row_teams * kernel_.team_strips(), tiling.splits);
    const int sums = tiling.direct ? 0 : sums_bytes(strips, tiling.splits * tiling.k_teams);
    const auto place_sums = [&](int position) {
      tiling.sums_at = position;
      tiling.barriers_at = std::max(tiling.stages * tiling.stage_bytes, position + sums);
      int end = tiling.barriers_at + kTmaBarrierBytes;
      if (tiling.normalizes()) {
        tiling.normalized.at = round_up(end, kLineBytes) + kLineBytes;
        end = tiling.normalized.at + (tiling.depths.longest() * tiling.normalized.stage_bytes);
      }
      plan.shared_bytes = table_bytes() + end;
      return resident_blocks(gpu_, plan);
    };
    for (const int stages : {2, 3, 4, 5, 6, kMaxTmaStages}) {
      tiling.stages = stages;
      // With memory of their own, a warp can send its sums as soon as it is done.
      const int wanted = std::clamp(place_sums(0), 1, 2);
      if (place_sums(stages * tiling.stage_bytes) < wanted) place_sums(0);
      offer(plan);
      if (stages >= tiling.depths.longest() && items_of(tiling) <= gpu_.multiprocessors) break;
    }
  }

  const Capabilities& gpu_;
  const Job& job_;
  PackedLayout layout_;
  KernelShape kernel_;
  int scheme_;
  const std::function<void(const Plan&)>& visit_;
  int teams_;  ///< That the rows make.
};

Loop loop_for(const Capabilities& gpu, const Job& job, const Scheme& scheme) {
  if (job.members == 0) return gpu.loop;
  // Nothing promises that the bulk loop's two instructions round alike.
  const bool has_tile = has_kernel(Loop::bulk, scheme, job.tokens <= 8 ? 8 : 128, true);
  return gpu.has_bulk_loop && has_tile && !job.batch_invariant ? Loop::bulk : Loop::mma;
}

}  // namespace

Job group_job(const MatrixSpec& b, DType type, std::int64_t tokens, std::int64_t most_tokens,
              std::int64_t members, bool batch_invariant) {
  // Beyond these limits the best plan no longer changes. Stages are cut to the job's tokens, and
  // below eight that saves less than a busier member would lose.
  const auto at_most = [](std::int64_t size, std::int64_t limit) {
    return static_cast<int>(std::min(size, limit));
  };
  return {.b = {b.format, at_most(b.rows, 1 << 16), b.cols, RowFactor::none, b.permuted_cols},
          .type = type,
          .tokens = at_most(std::clamp<std::int64_t>(tokens, 8, 4096), most_tokens),
          .batch_invariant = batch_invariant,
          .members = at_most(members, 256)};
}

ItemShape Plan::item() const {
  if (loop == Loop::plain) return {kPlainTokens, kStripRows};
  return {tiling.stage_tokens, tiling.row_teams * kernel().team_strips() * kStripRows};
}

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  const auto loop_name = [&] {
    if (plan.loop == Loop::plain) return "plain";
    if (plan.tiling.f32) return plan.loop == Loop::tma ? "tma-f32" : "mma-f32";
    if (plan.loop == Loop::mma) return "mma";
    if (plan.loop == Loop::bulk) return plan.kernel().uses_wgmma() ? "bulk-wgmma" : "bulk-mma";
    if (!plan.kernel().uses_wgmma()) return "tma-mma";
    return plan.kernel().uses_fp8() ? "tma-fp8" : "tma-wgmma";
  };
  out << loop_name() << (plan.grouped ? "-grouped/" : "/") << kSchemes.at(plan.scheme).name;
  if (plan.loop == Loop::plain) return out;
  const Tiling& tiling = plan.tiling;
  out << "/m" << tiling.tokens << 'n' << plan.item().rows << 'k' << tiling.k_teams << 's'
      << tiling.splits << 'x' << tiling.stages;
  return tiling.sharers > 1 ? out << 'c' << tiling.sharers : out;
}

std::string Plan::name() const { return concat(*this); }

int resident_blocks(const Capabilities& gpu, const Plan& plan) {
  constexpr int kReserved = 1024;  // The driver's shared memory, in each block.
  return std::min(
      plan.kernel().resident_warps(kSchemes[plan.scheme].scheme) * kLanes / plan.threads,
      (gpu.shared_bytes + kReserved) / (plan.shared_bytes + kReserved));
}

bool runs_on_tensor_cores(const Capabilities& gpu, const Job& job) {
  const bool f32_fits = job.members == 0 && !job.b.format.has_code_table() &&
                        job.b.stored_cols() <= kMaxDimension / kF32Parts;
  return (job.type != DType::f32 || f32_fits) && !is_tiny(job.b.rows, job.b.cols) &&
         first_scheme(job.b.format, gpu.schemes).has_value();
}

bool may_normalize(const Capabilities& gpu, const Job& job) {
  // Every block reads all of A, and must leave room for the next kernel's. A token needs a warp.
  constexpr std::int64_t kMostElements = 24 << 10;
  return gpu.loop == Loop::tma && job.type != DType::f32 && !job.batch_invariant &&
         job.tokens <= 4 && job.tokens * job.b.cols <= kMostElements &&
         job.tokens * kTile.cols <= job.b.cols && job.b.permuted_cols == 0 &&
         runs_on_tensor_cores(gpu, job);
}

bool may_use_fp8(const Capabilities& gpu, const Job& job) {
  // Sums of fp8 products keep fewer bits than f32, and lose some at every step.
  constexpr std::int64_t kLongestSum = 32768;
  return gpu.loop == Loop::tma && job.precision == Precision::fast && job.type != DType::f32 &&
         !job.batch_invariant && job.b.stored_cols() <= kLongestSum;
}

std::size_t partial_bytes(const MatrixSpec& b, std::int64_t tokens, int splits) {
  return sizeof(float) * splits * round_up(tokens, 8) * round_up(b.rows, kTile.rows);
}

std::size_t partials_limit(const Capabilities& gpu, const MatrixSpec& b, std::int64_t tokens) {
  constexpr std::int64_t kLimit = 16 << 20;
  if (gpu.loop == Loop::tma) return 0;  // Clusters split K without a workspace.
  return std::min<std::size_t>(kLimit, partial_bytes(b, std::min(tokens, kLimit), kMaxSplits));
}

void for_each_candidate(const Capabilities& gpu, const Job& job,
                        const std::function<void(const Plan&)>& visit) {
  if (!runs_on_tensor_cores(gpu, job)) return;
  const int scheme = first_scheme(job.b.format, gpu.schemes).value();
  const Loop loop = loop_for(gpu, job, kSchemes[scheme].scheme);
  if (job.type == DType::f32)
    return Planner(gpu, job, {loop, kTokenTiles[0], false, true}, scheme, visit).run();
  for (const int tokens : kTokenTiles) {
    const KernelShape kernel{loop, tokens, job.members != 0};
    if (!has_kernel(loop, kSchemes[scheme].scheme, tokens, kernel.grouped)) continue;
    if (kernel.uses_fp8() && !may_use_fp8(gpu, job)) continue;
    // Nothing promises that the two instructions round alike.
    if (job.batch_invariant && loop == Loop::tma && !kernel.uses_wgmma()) continue;
    // Many low tiles would decode each weight too often.
    if (tokens >= 32 || 2 * tokens >= job.tokens) Planner(gpu, job, kernel, scheme, visit).run();
    if (tokens >= job.tokens) break;
  }
}

Plan plain_plan(const Job& job) {
  std::uint32_t general = 0;
  for (int i = 0; i < std::ssize(kSchemes); ++i)
    general |= kSchemes[i].scheme.is_general() ? 1U << i : 0;
  return {.loop = Loop::plain,
          .scheme = first_scheme(job.b.format, general).value(),
          .tiling = {.tokens = kPlainTokens, .token_tiles = ceil_div(job.tokens, kPlainTokens)},
          .blocks = static_cast<int>(ceil_div(job.b.rows, kStripRows)),
          .threads = kPlainWarps * kLanes,
          .shared_bytes = job.members != 0 ? static_cast<int>(sizeof(GroupItem)) : 0,
          .grouped = job.members != 0};
}

}  // namespace nybble::cuda
