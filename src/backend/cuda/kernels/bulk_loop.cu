// Hopper's main loop for groups. It multiplies as the tma loop does, from stages of the same
// layout. But a tensor copy can neither gather tokens nor follow pointers that only the device
// knows. So here one warp looks up each item and fetches its weights by plain bulk copies, and
// others gather its tokens with cp.async.
//
// A block takes item after item, and those warps run ahead into the next.

#include "backend/cuda/kernels/batch.cuh"
#include "backend/cuda/kernels/bulk_ring.cuh"
#include "backend/cuda/kernels/mma_tile.cuh"
#include "backend/cuda/kernels/wgmma_tile.cuh"

namespace nybble::cuda {
namespace {

/// A consumer warp.
template <Scheme kScheme, DType kType, KernelShape kShape>
class Consumer {
  using Decoder = StripDecoder<kScheme, kType>;
  static constexpr int kStrips = kShape.warp_strips();
  using Decoders = Decoder[kStrips];
  using Sums = float[kStrips][kShape.tokens / 2];

 public:
  NYBBLE_DEVICE Consumer(const Tiling& tiling, const Rings& rings, std::byte* pair_table, int warp)
      : tiling_(tiling),
        rings_(rings),
        pair_table_(pair_table),
        k_team_(kShape.uses_wgmma() ? 0 : tiling.k_team_of.divide(warp)),
        strip_((warp - (k_team_ * tiling.row_teams)) * kStrips) {}

  NYBBLE_DEVICE void run() {
    rings_.for_each_item([&](const Handover::Item& item) {
      if constexpr (Decoder::kTableBytes != 0) {
        const int threads = tiling_.row_teams * k_teams() * kShape.team_warps() * kLanes;
        sync_threads(kTableBarrier, threads);
        fill_pair_table<kType>(item.b, pair_table_, threads);
        sync_threads(kTableBarrier, threads);
      }
      const int first_strip = item.row_tile * tiling_.row_teams * kShape.team_strips();
      const int strips = (item.b.panels * kTileStrips) - first_strip;
      if (row_team() * kShape.team_strips() >= strips) return pass_stages(0, item.b.tiles);

      rings_.cursor().await_filled();  // The first stage brings the ranges.
      Decoders decoders;
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        // A strip past the last panel takes its constants, and nobody reads the sums.
        const int row = min(strip_ + i, strips - 1) * kStripRows;
        decoders[i] =
            Decoder(item.b, (first_strip * kStripRows) + row, &item.ranges[row], pair_table_);
      }
      Sums sums = {};
      const int height = kShape.height_for(kept(item.tokens));
      // The lowest height has the least time to choose a wgmma, so it gets a loop of its own.
      if (kShape.uses_wgmma() && !kScheme.is_general() && height == kShape.lowest_height()) {
        multiply(item, kShape.lowest_height(), decoders, sums);
      } else {
        multiply(item, height, decoders, sums);
      }
      write(Writer(item.out), first_strip + strip_, decoders, sums);
    });
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE int row_team() const { return strip_ / kShape.team_strips(); }
  [[nodiscard]] NYBBLE_DEVICE int k_teams() const {
    return kShape.uses_wgmma() ? 1 : tiling_.k_teams;
  }

  /// Takes the item's stages from the ring. Each holds one tile for each k team.
  NYBBLE_DEVICE void multiply(const GroupItem& item, int height, Decoders& decoders, Sums& sums) {
    const int panel = strip_ / kTileStrips;
    const int codes_at =
        tiling_.codes_at + (((panel * k_teams()) + k_team_) * kScheme.map().tile_bytes());
    const int window_at = tiling_.windows_at + (panel * tiling_.window_bytes);
    const int tiles = kept(item.b.tiles);
    Barrier held = {};  // wgmmas go on reading a stage after they are queued.
    int first = 0;
#pragma unroll 1
    for (; first + k_team_ < tiles; first += k_teams(), rings_.next_stage()) {
      const std::byte* stage = rings_.stage();
      const Window window{stage + window_at, first};
      rings_.cursor().await_filled();
      if constexpr (kShape.uses_wgmma()) {
        decoders[0].begin_tile(window, first);
        multiply_with_wgmma<kType, kShape>(
            decoders[0], stage + codes_at, strip_ % kTileStrips,
            {shared_address(stage), kShape.tokens * kLineBytes, height}, sums[0], [&] {
              if (first != 0) held.arrive();
            });
        held = rings_.cursor().drained();
      } else {
        multiply_with_mma<kType>(
            decoders, window, tiling_.window_bytes, first + k_team_, stage + codes_at, sums,
            [&](int octet, int step) {
              const int token = min((8 * octet) + (lane_index() % 8), tiling_.stage_tokens - 1);
              return shared_address(stage) +
                     swizzled_piece(tiling_.stage_tokens, token,
                                    (k_team_ * kShape.token_lines()) + (step / kRunSteps),
                                    (step % kRunSteps * 2) + (lane_index() / 8));
            });
        rings_.cursor().drained().arrive();
      }
    }
    if constexpr (kShape.uses_wgmma()) {
      wgmma_await<0>();
      pin(sums[0]);
      held.arrive();
    } else {
      pass_stages(first, tiles);
    }
  }

  /// For those that hold nothing for this warp.
  NYBBLE_DEVICE void pass_stages(int first, int tiles) {
#pragma unroll 1
    for (; first < tiles; first += k_teams(), rings_.next_stage()) {
      rings_.cursor().await_filled();
      rings_.cursor().drained().arrive();
    }
  }

  NYBBLE_DEVICE void write(const Writer& writer, int strip, const Decoders& decoders,
                           Sums& sums) const {
    if constexpr (kShape.uses_wgmma()) {
      writer.write_sums(0, strip, sums[0], Decoder::kSumScale, decoders[0].factors());
    } else {
      join_k_teams<kShape>(
          decoders, sums, rings_.sums(), row_team(), k_team_, k_teams(),
          [&] { sync_threads(kRowTeamBarrier + row_team(), k_teams() * kLanes); },
          [&](int index, int octet, auto& totals) {
            writer.write_units(writer.target(8 * octet, strip + index), totals);
          });
    }
  }

  const Tiling& tiling_;
  Rings rings_;
  std::byte* pair_table_;
  int k_team_;
  int strip_;  ///< The warp's first, among the item's.
};

template <int kIndex, DType kType, int kTokens>
__global__ __launch_bounds__(
    KernelShape(Loop::bulk, kTokens).resident_warps(kSchemes[kIndex].scheme) * kLanes,
    1) void bulk_kernel(const __grid_constant__ GroupArguments group) {
  constexpr Scheme kScheme = kSchemes[kIndex].scheme;
  constexpr KernelShape kShape{Loop::bulk, kTokens, true};
  constexpr int kTokenWarps = kShape.producer_warps() - 1;
  constexpr bool kTradesRegisters = kShape.producer_warps() == 4;
  NYBBLE_DYNAMIC_SHARED(shared, 1024);
  const Tiling& tiling = group.tiling;
  const Rings rings(group, shared, StripDecoder<kScheme, kType>::kTableBytes);
  const int consumers = tiling.row_teams * tiling.k_teams * kShape.team_warps();
  if (thread_index() < tiling.stages) rings.initialize(thread_index(), consumers, kTokenWarps);
  prefetch_routing(group);
  touch(group);
  __syncthreads();
  await_previous_kernel();
  release_next_kernel();

  if (const int warp = warp_index(); warp < consumers) {
    if constexpr (kTradesRegisters) grow_registers<kShape.consumer_registers()>();
    Consumer<kScheme, kType, kShape>(tiling, rings, shared, warp).run();
  } else {
    if constexpr (kTradesRegisters) shrink_registers<32>();
    if (warp == consumers) {
      WeightLoader<kScheme.map().tile_bytes()>(group, rings).run();
    } else {
      load_tokens<kShape>(group, rings, warp - consumers - 1);
    }
    // No thread leaves with copies under way.
    commit_copies();
    await_copies<0>(0);
  }
}

}  // namespace

template <>
const void* batch_kernel<Loop::bulk, NYBBLE_BATCH>(const KernelKey& key) {
  return find_in_batch<Loop::bulk>(
      key, []<int kScheme, DType kType, KernelShape kShape>(Variant<kScheme, kType, kShape>) {
        return &bulk_kernel<kScheme, kType, kShape.tokens>;
      });
}

}  // namespace nybble::cuda
