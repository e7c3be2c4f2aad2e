// Hopper's main loop. One thread feeds a ring of stages through the tensor copy engine, and teams
// of consumers decode weights into registers, as the tensor cores' A operand. Up to 16 tokens a
// team is a warp on mma.sync. Beyond, it is a warpgroup on wgmma, whose flexible dimension the
// tokens are, and which reads them straight from the stage.
//
// In `fast` precision the highest tile takes fp8 activations, and narrows the weights to match.
//
// With few tiles of D, the blocks of a cluster split K and add up their sums through shared memory.
// With many, each block takes tile after tile, and the producer runs ahead into the next. Blocks of
// a cluster that have the same tokens read them from L2 once for all.

#include "backend/cuda/kernels/batch.cuh"
#include "backend/cuda/kernels/decoder.cuh"
#include "backend/cuda/kernels/exchange.cuh"
#include "backend/cuda/kernels/mma_tile.cuh"
#include "backend/cuda/kernels/normalizing.cuh"
#include "backend/cuda/kernels/tma_ring.cuh"
#include "backend/cuda/kernels/wgmma_tile.cuh"

namespace nybble::cuda {
namespace {

/// A consumer warp.
template <Scheme kScheme, DType kType, KernelShape kShape>
class Consumer {
  using Decoder = StripDecoder<kScheme, kType, kShape.uses_fp8()>;
  static constexpr int kStrips = kShape.warp_strips();
  static constexpr int kTileBytes = kScheme.map().tile_bytes();
  using Decoders = Decoder[kStrips];
  using Sums = float[kStrips][kShape.tokens / 2];

 public:
  NYBBLE_DEVICE Consumer(const Arguments& args, std::byte* shared, Cursor cursor, int warp)
      : args_(args),
        tiling_(args.tiling),
        pair_table_(shared),
        ring_(shared + Decoder::kTableBytes),
        cursor_(cursor),
        warp_(warp),
        k_team_(tiling_.k_team_of.divide(warp)),
        strip_((warp - (k_team_ * tiling_.row_teams * kShape.team_warps())) * kStrips),
        places_(find_places()) {}

  NYBBLE_DEVICE void run() {
    if (tiling_.cluster_size() > 1) cluster_arrive();
    Item item(tiling_);
    prefetch_line(args_.b.row_ranges + row_of(item, 0) + (lane_index() % (kStrips * kStripRows)));
    touch(args_);
    if (normalizes()) Normalizer<kType>(args_, warp_, warps()).prefetch();
    sync_threads(kReadyBarrier, (warps() + 1) * kLanes);
    await_previous_kernel();
    if constexpr (Decoder::kTableBytes != 0) {
      fill_pair_table<kType>(args_.b, pair_table_, warps() * kLanes);
      sync_threads(kConsumerBarrier, warps() * kLanes);
    }
    if (normalizes()) {
      std::byte* to = ring_ + tiling_.normalized.at;
      Normalizer<kType>(args_, warp_, warps())
          .run(tiling_.depths[split_index()], to, reinterpret_cast<float*>(to - kLineBytes));
    }
    // Once this passes, the other blocks' barriers are ready.
    if (tiling_.cluster_size() > 1) cluster_await();

    for (;; item.advance(tiling_)) {
      Decoders decoders;
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
        decoders[i] = Decoder(args_.b, row_of(item, i), pair_table_);
      Sums sums = {};
      multiply(item, decoders, sums);
      if constexpr (kShape.uses_fp8()) scale_tokens(item, sums[0]);
      if (!tiling_.direct) {
        exchange(item, decoders, sums);
        break;
      }
      if (has_rows(item)) write_directly(item, decoders, sums);
      if (item.is_last(tiling_)) break;
    }
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE int warps() const {
    return tiling_.row_teams * tiling_.k_teams * kShape.team_warps();
  }
  [[nodiscard]] NYBBLE_DEVICE bool normalizes() const {
    return kShape.can_normalize() && tiling_.normalizes();
  }
  /// Some items are a team short.
  [[nodiscard]] NYBBLE_DEVICE bool has_rows(const Item& item) const {
    return strip_ < item.teams().size * kShape.team_strips();
  }
  [[nodiscard]] NYBBLE_DEVICE int strip_of(const Item& item, int index) const {
    return (item.teams().begin * kShape.team_strips()) + strip_ + index;
  }
  /// Strips past the last panel read its constants, and nobody reads their sums.
  [[nodiscard]] NYBBLE_DEVICE int row_of(const Item& item, int index) const {
    return min(strip_of(item, index), (args_.b.panels * kTileStrips) - kStrips + index) *
           kStripRows;
  }

  /// Takes the item's stages from the ring. Each holds one tile for each k team.
  NYBBLE_DEVICE void multiply(const Item& item, Decoders& decoders, Sums& sums) {
    const Range depth = tiling_.depths[split_index()];
    // The last stage may lack this team's tile.
    const bool lacks_last =
        ((depth.begin + depth.size - 1) * tiling_.k_teams) + k_team_ >= args_.b.tiles;
    const int busy = has_rows(item) ? depth.size - (lacks_last ? 1 : 0) : 0;
    const int height =
        kept(kShape.height_for(min(tiling_.stage_tokens, args_.a.tokens - item.first_token())));

    int first = depth.begin * tiling_.k_teams;
    int normalized = tiling_.normalized.at;
    Barrier held = {};  // wgmmas go on reading a stage after they are queued.
#pragma unroll 1
    for (int left = kept(busy); left > 0; --left, first += tiling_.k_teams) {
      const int stage = cursor_.stage() * tiling_.stage_bytes;
      const int tile = first + k_team_;
      const Window window{shared_pointer(places_.window + stage),
                          kScheme.has_fixed_records() ? tile : first};
      const std::byte* codes = shared_pointer(places_.codes + stage);
      cursor_.await_filled();
      if constexpr (kShape.uses_wgmma()) {
        decoders[0].begin_tile(window, tile);
        multiply_with_wgmma<kType, kShape>(
            decoders[0], codes, 0,
            {places_.activations + stage, tiling_.stage_tokens * kLineBytes, height}, sums[0],
            [&] { release(held); });
        held = drained();
      } else {
        const std::uint32_t activations = places_.activations + (normalizes() ? normalized : stage);
        normalized += tiling_.normalized.stage_bytes;
        multiply_with_mma<kType>(
            decoders, window, tiling_.window_bytes, tile, codes, sums,
            [&](int octet, int step) { return activations + swizzled(octet, step); });
        __syncwarp();
        release(drained());
      }
      cursor_.advance(tiling_.stages);
    }
    if constexpr (kShape.uses_wgmma()) {
      wgmma_await<0>();
      pin(sums[0]);
      release(held);
    }
#pragma unroll 1
    for (int left = depth.size - busy; left > 0; --left) {
      cursor_.await_filled();
      release(drained());
      cursor_.advance(tiling_.stages);
    }
  }

  /// Any of the blocks that share a stage's activations may be the next to fill it, so a lane tells
  /// each. The other lanes have no barrier.
  [[nodiscard]] NYBBLE_DEVICE Barrier drained() const {
    return {lane_index() < tiling_.sharers ? cursor_.drained().address + places_.to_sharer : 0};
  }
  static NYBBLE_DEVICE void release(Barrier barrier) {
    if (barrier.address != 0) barrier.arrive_in_cluster();
  }

  /// Where this warp finds its share of the ring's first stage.
  struct Places {
    std::uint32_t activations;
    std::uint32_t codes;
    std::uint32_t window;
    std::uint32_t to_sharer;  ///< From an address in this block to the same in the lane's sharer.
  };

  [[nodiscard]] NYBBLE_DEVICE Places find_places() const {
    const std::uint32_t ring = shared_address(ring_);
    const int panel = strip_ / kTileStrips;
    const int tile = (panel * tiling_.k_teams) + k_team_;
    const int line =
        kShape.uses_wgmma() ? k_team_ * kShape.token_lines() * tiling_.stage_tokens : 0;
    const int record =
        kScheme.has_fixed_records() ? static_cast<int>(args_.b.window_at(k_team_)) : 0;
    const int sharer = cluster_rank(tiling_, split_index(), lane_index() & (tiling_.sharers - 1));
    return {kept(ring + (line * kLineBytes)),
            kept(ring + tiling_.codes_at + (tile * kTileBytes) +
                 (strip_ % kTileStrips * (kTileBytes / kTileStrips))),
            kept(ring + tiling_.windows_at + (panel * tiling_.window_bytes) + record),
            __shfl_sync(kAllLanes, address_in_block(sharer, ring) - ring, lane_index())};
  }

  /// Sums beyond the tile's height belong to no token.
  [[nodiscard]] NYBBLE_DEVICE Writer writer_for(const Item& item) const {
    Writer writer(args_.out);
    if constexpr (kShape.lowest_height() < kShape.tokens)
      writer.stop_at(item.first_token() + tiling_.stage_tokens);
    return writer;
  }

  NYBBLE_DEVICE void scale_tokens(const Item& item, float (&sums)[kShape.tokens / 2]) const {
    const auto* scales =
        reinterpret_cast<const float2*>(args_.a.scales + item.first_token()) + (lane_index() % 4);
#pragma unroll
    for (int i = 0; i < kShape.tokens / 2; i += 2) {
      const float2 pair = scales[i / 4 * 4];
      sums[i] *= pair.x;
      sums[i + 1] *= pair.y;
    }
  }

  /// The lane's place in a stage's activations, which are [64 columns][token], with the 16-byte
  /// pieces of each line permuted by the line's number.
  [[nodiscard]] NYBBLE_DEVICE int swizzled(int octet, int step) const {
    const int token = min((8 * octet) + (lane_index() % 8), tiling_.stage_tokens - 1);
    const int line =
        (((k_team_ * kShape.token_lines()) + (step / kRunSteps)) * tiling_.stage_tokens) + token;
    return swizzled_at(line, (step % kRunSteps * 2) + (lane_index() / 8));
  }

  NYBBLE_DEVICE void write_directly(const Item& item, const Decoders& decoders, Sums& sums) const {
    const Writer writer = writer_for(item);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      writer.write_sums(item.first_token(), strip_of(item, i), sums[i], Decoder::kSumScale,
                        decoders[i].factors());
    }
  }

  NYBBLE_DEVICE void exchange(const Item& item, const Decoders& decoders, const Sums& sums) const {
    // Where the sums take the ring's place, all who get some must be done with theirs.
    if (tiling_.sums_at == 0) {
      if (tiling_.splits > 1) {
        cluster_arrive();
        cluster_await();
      } else {
        sync_threads(kConsumerBarrier, warps() * kLanes);
      }
    }
    const Exchange<kShape> exchange(args_, item, ring_, cursor_.summed());
    if (has_rows(item)) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
        exchange.send(k_team_, strip_ + i, sums[i], Decoder::kSumScale, decoders[i].factors());
    }
    exchange.receive_and_write(writer_for(item), warp_, warps());
  }

  const Arguments& args_;
  const Tiling& tiling_;
  std::byte* pair_table_;
  std::byte* ring_;
  Cursor cursor_;
  int warp_;
  int k_team_;
  int strip_;  ///< The warp's first, among the item's.
  Places places_;
};

template <int kIndex, DType kType, int kTokens>
__global__ __launch_bounds__(KernelShape(Loop::tma, kTokens, false, kType == DType::f32)
                                     .resident_warps(kSchemes[kIndex].scheme) *
                                 kLanes,
                             1) void tma_kernel(const __grid_constant__ Arguments args,
                                                const __grid_constant__ TensorMaps maps) {
  constexpr Scheme kScheme = kSchemes[kIndex].scheme;
  constexpr KernelShape kShape{Loop::tma, kTokens, false, kType == DType::f32};
  constexpr bool kTradesRegisters = kShape.producer_warps() > 1;
  NYBBLE_DYNAMIC_SHARED(shared, 1024);
  const Tiling& tiling = args.tiling;
  const std::uint32_t ring = shared_address(shared) + StripDecoder<kScheme, kType>::kTableBytes;
  const std::uint32_t barriers = ring + tiling.barriers_at;
  const int consumers = tiling.row_teams * tiling.k_teams * kShape.team_warps();
  const int warp = warp_index();

  if (warp < consumers) {
    if constexpr (kTradesRegisters) grow_registers<kShape.consumer_registers()>();
    Consumer<kScheme, kType, kShape>(args, shared, Cursor(kept(barriers)), warp).run();
  } else {
    if constexpr (kTradesRegisters) shrink_registers<32>();
    if (warp == consumers) {
      if (lane_index() < tiling.stages) {
        const Cursor cursor(barriers, lane_index());
        cursor.filled().initialize(1);
        cursor.drained().initialize(consumers * tiling.sharers);
        if (lane_index() == 0) cursor.summed().initialize(1);
        publish_barriers();
      }
      __syncwarp();
      signal_threads(kReadyBarrier, (consumers + 1) * kLanes);
      if (tiling.cluster_size() > 1) cluster_arrive();
      Producer<kShape> producer(args, maps);
      if (elect_one()) producer.prefetch();
      __syncwarp();
      if (tiling.cluster_size() > 1) cluster_await();
      if (elect_one()) producer.run(ring, Cursor(barriers));
    }
  }
}

}  // namespace

template <>
const void* batch_kernel<Loop::tma, NYBBLE_BATCH>(const KernelKey& key) {
  return find_in_batch<Loop::tma>(
      key, []<int kScheme, DType kType, KernelShape kShape>(Variant<kScheme, kType, kShape>) {
        return &tma_kernel<kScheme, kType, kShape.tokens>;
      });
}

}  // namespace nybble::cuda
