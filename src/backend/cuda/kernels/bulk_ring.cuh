#pragma once

// The bulk loop's two rings, of stages and of items, and the warps that fill them.

#include "backend/cuda/kernels/cursor.cuh"
#include "backend/cuda/kernels/items.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

namespace nybble::cuda {

// Named barriers. Row team i has `kRowTeamBarrier` + i.
inline constexpr int kLoaderBarrier = 1;
inline constexpr int kTableBarrier = 2;
inline constexpr int kRowTeamBarrier = 3;

/// A block's shared memory, and a warp's place in both rings.
class Rings {
 public:
  NYBBLE_DEVICE Rings(const GroupArguments& group, std::byte* shared, int table_bytes)
      : tiling_(group.tiling),
        stages_(shared + table_bytes),
        handover_(*array_at<Handover>(shared, group.item_at)),
        stage_(shared_address(&handover_.stage_barriers)),
        item_(shared_address(&handover_.item_barriers)) {}

  /// Called by a thread for each stage. A stage fills with the bulk copies' bytes, and when every
  /// loading thread's other copies are done. Every lane arrives, which orders its own accesses.
  NYBBLE_DEVICE void initialize(int index, int consumer_warps, int token_warps) const {
    const Cursor stage(shared_address(&handover_.stage_barriers), index);
    stage.filled().initialize(1 + ((1 + token_warps) * kLanes));
    stage.drained().initialize(consumer_warps * kLanes);
    if (index < Handover::kItems) {
      const Cursor item(shared_address(&handover_.item_barriers), index);
      item.filled().initialize(kLanes);
      item.drained().initialize((consumer_warps + token_warps) * kLanes);
    }
    publish_barriers();
  }

  [[nodiscard]] NYBBLE_DEVICE const Cursor& cursor() const { return stage_; }
  [[nodiscard]] NYBBLE_DEVICE std::byte* stage() const {
    return stages_ + (stage_.stage() * tiling_.stage_bytes);
  }
  NYBBLE_DEVICE void next_stage() { stage_.advance(tiling_.stages); }
  [[nodiscard]] NYBBLE_DEVICE float4* sums() const {
    return array_at<float4>(stages_, tiling_.sums_at);
  }

  /// A warp has `describe` fill the next item, once that is free.
  template <class Describe>
  NYBBLE_DEVICE Handover::Item& add_item(Describe describe) {
    Handover::Item& item = handover_.items[item_.stage()];
    item_.await_drained();
    describe(item);
    item_.filled().arrive();
    __syncwarp();  // This warp reads the item too.
    item_.advance(Handover::kItems);
    return item;
  }

  /// Calls `work` with each of the block's items.
  template <class Work>
  NYBBLE_DEVICE void for_each_item(Work work) {
#pragma unroll 1
    for (;; item_.advance(Handover::kItems)) {
      Handover::Item& item = handover_.items[item_.stage()];
      item_.await_filled();
      if (item.member < 0) return;
      work(item);
      item_.drained().arrive();
    }
  }

 private:
  const Tiling& tiling_;
  std::byte* stages_;
  Handover& handover_;
  Cursor stage_;
  Cursor item_;
};

/// Where a piece of 16 bytes lies in a stage. Lines are [64 columns][token].
NYBBLE_DEVICE int swizzled_piece(int stage_tokens, int token, int token_line, int piece) {
  return swizzled_at((token_line * stage_tokens) + token, piece);
}

/// The warp that finds the block's items, and copies their weights.
template <int kTileBytes>
class WeightLoader {
 public:
  NYBBLE_DEVICE WeightLoader(const GroupArguments& group, const Rings& rings)
      : group_(group), tiling_(group.tiling), rings_(rings) {}

  NYBBLE_DEVICE void run() {
    ItemFinder finder;
#pragma unroll 1
    for (int number = static_cast<int>(blockIdx.x);; number = number_after(number)) {
      const ItemPlace place = finder.find(number, group_);
      if (place.member < 0) break;
      load(rings_.add_item([&](GroupItem& item) { ItemDescriber(group_, place).describe(item); }));
    }
    rings_.add_item([](GroupItem& item) {
      if (lane_index() == 0) item.member = -1;
    });
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE int number_after(int number) const {
    if (group_.tickets != nullptr) {
      if (lane_index() == 0) number = atomicAdd(group_.tickets, 1);
      number = __shfl_sync(kAllLanes, number, 0);
    }
    return number + static_cast<int>(gridDim.x);
  }

  /// A bulk copy takes long to issue, so the small windows go by cp.async, four lanes to a panel.
  NYBBLE_DEVICE void load(Handover::Item& item) {
    const Weights& b = item.b;
    const int tiles = b.tiles;
    const std::int64_t first_panel = item.row_tile * (group_.item.rows / kTile.rows);
    const int panels = min(group_.item.rows / kTile.rows, b.panels - static_cast<int>(first_panel));
    const std::int64_t panel_bytes = std::int64_t{tiles} * kTileBytes;
    const std::byte* codes = b.codes + (first_panel * panel_bytes);
    const int own = lane_index() / 4;
    const std::byte* records = b.records + ((first_panel + own) * b.panel_record_bytes);
    const std::uint64_t policy = cache_policy(item.is_sole_reader);
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile += tiling_.k_teams, rings_.next_stage()) {
      const std::int64_t window = b.window_at(tile);
      const auto window_bytes =
          static_cast<int>(min(b.panel_record_bytes - window, std::int64_t{tiling_.window_bytes}));
      const int code_bytes = min(tiling_.k_teams, tiles - tile) * kTileBytes;
      const std::uint32_t stage = shared_address(rings_.stage());
      const Barrier filled = rings_.cursor().filled();
      rings_.cursor().await_drained();
      if (elect_one()) {
        // Consumers would otherwise start each item with a trip to memory.
        const int range_bytes = tile == 0 ? panels * kTile.rows * sizeof(RowRange) : 0;
        filled.arrive_expecting((panels * code_bytes) + range_bytes);
#pragma unroll 1
        for (int i = 0; i < panels; ++i) {
          copy_bulk(stage + tiling_.codes_at + (i * tiling_.k_teams * kTileBytes),
                    codes + (i * panel_bytes), code_bytes, filled, policy);
        }
        if (tile == 0) {
          copy_bulk(shared_address(&item.ranges), b.row_ranges + (first_panel * kTile.rows),
                    range_bytes, filled, policy);
        }
      }
      codes += code_bytes;
      const std::uint32_t to = stage + tiling_.windows_at + (own * tiling_.window_bytes);
#pragma unroll 1
      for (int at = lane_index() % 4 * 16; own < panels && at < window_bytes; at += 4 * 16)
        copy_16_async(to + at, records + window + at);
      filled.arrive_after_copies();
    }
  }

  const GroupArguments& group_;
  const Tiling& tiling_;
  Rings rings_;
};

/// One of `threads` asks L2 for its share of the C that the item's epilogue will read.
NYBBLE_DEVICE void prefetch_addend(const GroupItem& item, int rows, int thread, int threads) {
  const MatrixView& c = item.out.epilogue.c;
  if (item.out.epilogue.beta == 0) return;
  const int size = size_of(c.dtype);
  const int first = item.row_tile * rows;
  const int bytes = min(rows, item.out.rows - first) * size;
#pragma unroll 1
  for (int token = thread; token < item.tokens; token += threads) {
    const std::byte* row =
        static_cast<const std::byte*>(c.data) + (((token * c.stride) + first) * size);
#pragma unroll 1
    for (int at = 0; at < bytes; at += 128) prefetch_line(row + at);
  }
}

/// One of the warps that copy the items' tokens.
template <KernelShape kShape>
NYBBLE_DEVICE void load_tokens(const GroupArguments& group, Rings rings, int warp) {
  constexpr int kWarps = kShape.producer_warps() - 1;
  // Constants leave enough of the few registers that these warps keep beside wgmma's.
  const int k_teams = kShape.uses_wgmma() ? 1 : group.tiling.k_teams;
  const int stage_tokens = kShape.trims_stages() ? group.tiling.stage_tokens : kShape.tokens;
  rings.for_each_item([&](GroupItem& item) {
    look_up_tokens(group.experts, item.a.matrix, {item.first, item.tokens}, item,
                   (warp * kLanes) + lane_index(), kWarps * kLanes);
    prefetch_addend(item, group.item.rows, (warp * kLanes) + lane_index(), kWarps * kLanes);
    sync_threads(kLoaderBarrier, kWarps * kLanes);
    const TokenCopier copier(item, warp, kWarps);
    const int tiles = item.b.tiles;
#pragma unroll 1
    for (int first = 0; first < tiles; first += k_teams, rings.next_stage()) {
      rings.cursor().await_drained();
#pragma unroll 1
      for (int team = 0; team < k_teams && (team == 0 || first + team < tiles); ++team) {
        copier.copy(first + team, rings.stage(), [&](int token, int line, int piece) {
          return swizzled_piece(stage_tokens, token, (team * kShape.token_lines()) + line, piece);
        });
      }
      if (copier.is_asynchronous()) {
        rings.cursor().filled().arrive_after_copies();
      } else {
        publish_to_wgmma();
        rings.cursor().filled().arrive();
      }
    }
  });
}

}  // namespace nybble::cuda
