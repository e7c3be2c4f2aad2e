// The main loop for every GPU with tensor cores, on mma.sync and cp.async: for one product, and for
// the items of a group.
//
// A warp multiplies a panel or two by one tile of tokens, over its share of K. The warps that have
// the same share form a ring: they copy the activations together, and wait for no other warp. With
// few tokens a ring is a single warp, and a block is many of them along K.

#include "backend/cuda/kernels/batch.cuh"
#include "backend/cuda/kernels/decoder.cuh"
#include "backend/cuda/kernels/epilogue.cuh"
#include "backend/cuda/kernels/items.cuh"
#include "backend/cuda/kernels/mma_tile.cuh"

namespace nybble::cuda {
namespace {

template <Scheme kScheme, DType kType, KernelShape kShape>
class Warp {
  static constexpr bool kGrouped = kShape.grouped;
  using Work = std::conditional_t<kGrouped, GroupItem, Arguments>;
  using Decoder = StripDecoder<kScheme, kType>;
  static constexpr int kPanels = kShape.team_panels();
  static constexpr int kStrips = kShape.warp_strips();
  static constexpr int kTileBytes = kScheme.map().tile_bytes();
  using Decoders = Decoder[kStrips];
  using Sums = float[kStrips][kShape.tokens / 2];

 public:
  NYBBLE_DEVICE Warp(const Work& args, const Tiling& tiling, std::byte* shared, int warp)
      : args_(args),
        tiling_(tiling),
        pair_table_(shared),
        rings_(shared + Decoder::kTableBytes),
        k_team_(tiling_.k_team_of.divide(warp)),
        row_team_(warp - (k_team_ * tiling_.row_teams)),
        first_panel_(((row_tile() * tiling_.row_teams) + row_team_) * kPanels),
        first_token_(kGrouped ? 0
                              : static_cast<int>(blockIdx.x % tiling_.token_tiles) * kShape.tokens),
        tokens_(tokens_from(first_token_)),
        tiles_(depths()[(static_cast<int>(blockIdx.y) * tiling_.k_teams) + k_team_]) {}

  NYBBLE_DEVICE void run() const {
    if constexpr (!kGrouped) {
      prefetch();
      touch(args_);
      await_previous_kernel();
      release_next_kernel();
    }

    Decoders decoders;
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      decoders[i] =
          Decoder(args_.b, (panel(i / kTileStrips) * kTile.rows) + (i % kTileStrips * kStripRows),
                  pair_table_);
    }
    Sums sums = {};
    multiply(decoders, sums);
    finish(decoders, sums);
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE int row_tile() const {
    if constexpr (kGrouped) {
      return args_.row_tile;
    } else {
      return static_cast<int>(blockIdx.x / tiling_.token_tiles);
    }
  }
  [[nodiscard]] NYBBLE_DEVICE int tokens_from(int first) const {
    if constexpr (kGrouped) {
      return args_.tokens;
    } else {
      return min(kShape.tokens, args_.a.tokens - first);
    }
  }
  [[nodiscard]] NYBBLE_DEVICE const Partition& depths() const {
    if constexpr (kGrouped) {
      return args_.depths;
    } else {
      return tiling_.depths;
    }
  }
  /// Past the last panel, warps repeat it, and nobody reads their sums.
  [[nodiscard]] NYBBLE_DEVICE int panel(int index) const {
    return min(first_panel_ + index, args_.b.panels - 1);
  }
  [[nodiscard]] NYBBLE_DEVICE const std::byte* codes_of(int index, int tile) const {
    return args_.b.codes + (((std::int64_t{panel(index)} * args_.b.tiles) + tile) * kTileBytes);
  }
  [[nodiscard]] NYBBLE_DEVICE const std::byte* window_of(int index, int tile) const {
    return args_.b.records + (panel(index) * args_.b.panel_record_bytes) + args_.b.window_at(tile);
  }
  [[nodiscard]] NYBBLE_DEVICE int codes_at() const {
    return tiling_.codes_at + (row_team_ * kPanels * kTileBytes);
  }
  [[nodiscard]] NYBBLE_DEVICE int windows_at() const {
    return tiling_.windows_at + (row_team_ * kPanels * tiling_.window_bytes);
  }

  NYBBLE_DEVICE void prefetch() const {
    const int count = min(tiling_.prefetch_stages, tiles_.size);
    for (int i = 0; i < kPanels && count > 0; ++i) {
      const std::byte* window = window_of(i, tiles_.begin);
      prefetch_range(codes_of(i, tiles_.begin), count * kTileBytes);
      prefetch_range(window, static_cast<int>(window_of(i, tiles_.begin + count - 1) - window) +
                                 tiling_.window_bytes);
      prefetch_line(args_.b.row_ranges + (panel(i) * kTile.rows) + lane_index());
    }
  }

  /// Copies this warp's part of the stage that is `position` bytes into a ring.
  NYBBLE_DEVICE void fetch(std::byte* ring, int position, int tile) const {
    const std::uint32_t stage = shared_address(ring) + position;
    constexpr int kWarpBytes = kLanes * 16;
    const int lane_at = lane_index() * 16;
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      const std::byte* codes = codes_of(i, tile) + lane_at;
#pragma unroll
      for (int at = 0; at < kTileBytes; at += kWarpBytes) {
        copy_16_async(stage + codes_at() + (i * kTileBytes) + lane_at + at, codes + at);
      }
      const std::byte* window = window_of(i, tile);
#pragma unroll 1
      for (int at = lane_at; at < tiling_.window_bytes; at += kWarpBytes) {
        copy_16_async(stage + windows_at() + (i * tiling_.window_bytes) + at, window + at);
      }
    }
    if constexpr (kGrouped) {
      TokenCopier(args_, row_team_, tiling_.row_teams)
          .copy(tile, ring + position, [](int token, int line, int piece) {
            return (token * kShape.token_pitch()) + (line * kLineBytes) + (piece * 16);
          });
    } else {
#pragma unroll
      for (int part = 0; part < kShape.parts(); ++part)
        fetch_tokens(stage + (part * kTile.cols * 2), (tile * kShape.parts()) + part);
    }
  }

  /// Half a warp takes one token.
  NYBBLE_DEVICE void fetch_tokens(std::uint32_t stage, int tile) const {
    const Activations& a = args_.a;
    const int at = (tile * kTile.cols * 2) + (lane_index() % 16 * 16);
    const int bytes =
        static_cast<int>(max(min(a.row_bytes - at, std::int64_t{16}), std::int64_t{0}));
    const int first = (2 * row_team_) + (lane_index() / 16);
    const std::byte* from = a.data + ((first_token_ + first) * a.pitch) + (bytes > 0 ? at : 0);
#pragma unroll(kShape.tokens > 16 ? 4 : 1)
    for (int token = first; token < tokens_; token += 2 * tiling_.row_teams) {
      copy_up_to_16_async(stage + (token * kShape.token_pitch()) + (lane_index() % 16 * 16), from,
                          bytes);
      from += 2 * tiling_.row_teams * a.pitch;
    }
  }

  NYBBLE_DEVICE void sync_ring() const { sync_threads(1 + k_team_, tiling_.row_teams * kLanes); }

  NYBBLE_DEVICE void multiply(Decoders& decoders, Sums& sums) const {
    std::byte* ring = rings_ + (k_team_ * tiling_.stages * tiling_.stage_bytes);
    // A group of copies is committed for every tile, also past the last, to keep the count simple.
    int next_stage = 0;
    const auto fetch_next = [&](int index) {
      if (index < tiles_.size) fetch(ring, next_stage * tiling_.stage_bytes, tiles_.begin + index);
      commit_copies();
      next_stage = next_stage + 1 < tiling_.stages ? next_stage + 1 : 0;
    };
#pragma unroll 1
    for (int index = 0; index < tiling_.stages - 1; ++index) fetch_next(index);
    if constexpr (Decoder::kTableBytes != 0) {
      fill_pair_table<kType>(args_.b, pair_table_, block_threads());
      __syncthreads();
    }

#pragma unroll 1
    for (int index = 0; index < tiles_.size; ++index) {
      await_copies<kMaxMmaStages - 2>(tiling_.stages - 2);
      sync_ring();
      fetch_next(index + tiling_.stages - 1);
      // The ring is now full, so the stage to be filled next is the oldest.
      const std::byte* stage = ring + (next_stage * tiling_.stage_bytes);
      const int tile = tiles_.begin + index;
      const std::uint32_t activations = shared_address(stage) + (lane_index() / 8 * 16);
      multiply_with_mma<kType>(decoders, {stage + windows_at(), tile}, tiling_.window_bytes, tile,
                               stage + codes_at(), sums, [&](int octet, int step) {
                                 int token = (8 * octet) + (lane_index() % 8);
                                 if constexpr (kShape.trims_stages())
                                   token = min(token, tokens_ - 1);
                                 return activations + (token * kShape.token_pitch()) +
                                        (step * kStepCols * 2);
                               });
    }
    // compute-sanitizer takes warps that passed unequal numbers of barriers for unordered.
    if (tiles_.size < depths().longest()) sync_ring();
  }

  /// Adds up the k teams' sums, and writes them to D or, where K is split further, to the
  /// workspace.
  NYBBLE_DEVICE void finish(const Decoders& decoders, const Sums& sums) const {
    const auto write = [&](int index, int first_octet, auto& totals) {
      const int strip = (first_panel_ * kTileStrips) + index;
      const int octet = (first_token_ / 8) + first_octet;
      if (kGrouped || tiling_.splits == 1) {
        const Writer writer(args_.out);
        return writer.write_units(writer.target(8 * octet, strip), totals);
      }
      if constexpr (!kGrouped) {
#pragma unroll
        for (int i = 0; i < kShape.units_at_once(); ++i) {
          if (strip * kStripRows >= args_.out.rows || 8 * (octet + i) >= args_.a.tokens) break;
          split_sums(args_, strip, octet + i)[(blockIdx.y * kLanes) + lane_index()] = totals[i];
        }
      }
    };
    // The sums take the rings' place, so the whole block waits.
    join_k_teams<kShape>(
        decoders, sums, array_at<float4>(rings_, 0), row_team_, k_team_, tiling_.k_teams,
        [] { __syncthreads(); }, write);
  }

  const Work& args_;
  const Tiling& tiling_;
  std::byte* pair_table_;
  std::byte* rings_;
  int k_team_;
  int row_team_;
  int first_panel_;
  int first_token_;
  int tokens_;
  Range tiles_;
};

template <int kIndex, DType kType, int kTokens>
__global__ __launch_bounds__(KernelShape(Loop::mma, kTokens, false, kType == DType::f32)
                                     .resident_warps(kSchemes[kIndex].scheme) *
                                 kLanes,
                             1) void mma_kernel(const __grid_constant__ Arguments args) {
  constexpr KernelShape kShape{Loop::mma, kTokens, false, kType == DType::f32};
  NYBBLE_DYNAMIC_SHARED(shared, 16);
  Warp<kSchemes[kIndex].scheme, kType, kShape>(args, args.tiling, shared, warp_index()).run();
}

template <int kIndex, DType kType, int kTokens>
__global__ __launch_bounds__(
    KernelShape(Loop::mma, kTokens, true).resident_warps(kSchemes[kIndex].scheme) * kLanes,
    1) void grouped_mma_kernel(const __grid_constant__ GroupArguments group) {
  NYBBLE_DYNAMIC_SHARED(shared, 16);
  for_each_item(group, shared, [&](const GroupItem& item) {
    Warp<kSchemes[kIndex].scheme, kType, KernelShape{Loop::mma, kTokens, true}>(
        item, group.tiling, shared, warp_index())
        .run();
  });
}

}  // namespace

template <>
const void* batch_kernel<Loop::mma, NYBBLE_BATCH>(const KernelKey& key) {
  return find_in_batch<Loop::mma>(
      key, []<int kScheme, DType kType, KernelShape kShape>(Variant<kScheme, kType, kShape>) {
        if constexpr (kShape.grouped) {
          return &grouped_mma_kernel<kScheme, kType, kShape.tokens>;
        } else {
          return &mma_kernel<kScheme, kType, kShape.tokens>;
        }
      });
}

}  // namespace nybble::cuda
