// Hopper's main loop for groups with many tokens. It multiplies as the tma loop does, from stages
// of the same layout. But a tensor copy can neither gather tokens nor follow pointers that only the
// device knows, so here all warps fill the ring with cp.async. Each warp has one strip.

#include "backend/cuda/kernels/compiled_scheme.cuh"
#include "backend/cuda/kernels/epilogue.cuh"
#include "backend/cuda/kernels/items.cuh"
#include "backend/cuda/kernels/wgmma_tile.cuh"

namespace nybble::cuda {
namespace {

template <Scheme kScheme, DType kType, KernelShape kShape>
class Warp {
  using Decoder = StripDecoder<kScheme, kType>;
  static constexpr int kTileBytes = kScheme.map().tile_bytes();
  using Sums = float[kShape.tokens / 2];

 public:
  NYBBLE_DEVICE Warp(const GroupItem& item, const Tiling& tiling, std::byte* shared, int warp)
      : item_(item),
        tiling_(tiling),
        pair_table_(shared),
        ring_(shared + Decoder::kTableBytes),
        warp_(warp) {}

  NYBBLE_DEVICE void run() const {
    Decoder decoder(item_.b, (panel() * kTile.rows) + (half() * kStripRows), pair_table_);
    Sums sums = {};
    multiply(decoder, sums);
    Writer(item_.out).write_sums(0, strip(), sums, Decoder::kSumScale, decoder.factors());
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE int warps() const { return tiling_.row_teams * kShape.team_warps(); }
  [[nodiscard]] NYBBLE_DEVICE int strip() const { return (item_.row_tile * warps()) + warp_; }
  /// Which of its panel's strips the warp has.
  [[nodiscard]] NYBBLE_DEVICE int half() const { return warp_ % kTileStrips; }
  /// Past the last panel, warps repeat it, and nobody reads their sums.
  [[nodiscard]] NYBBLE_DEVICE int panel() const {
    return min(strip() / kTileStrips, item_.b.panels - 1);
  }
  [[nodiscard]] NYBBLE_DEVICE int codes_at() const {
    return tiling_.codes_at + (warp_ / kTileStrips * kTileBytes);
  }
  [[nodiscard]] NYBBLE_DEVICE int window_at() const {
    return tiling_.windows_at + (warp_ / kTileStrips * tiling_.window_bytes);
  }

  /// Copies this warp's part of a stage. A panel's two warps take turns at its bytes.
  NYBBLE_DEVICE void fetch(std::byte* stage, int tile) const {
    constexpr int kTurnBytes = kTileStrips * kLanes * 16;
    const int lane_at = ((half() * kLanes) + lane_index()) * 16;
    const Weights& b = item_.b;
    const std::byte* codes =
        b.codes + (((std::int64_t{panel()} * b.tiles) + tile) * kTileBytes) + lane_at;
    const std::byte* window = b.records + (panel() * b.panel_record_bytes) + b.window_at(tile);
#pragma unroll
    for (int at = 0; at < kTileBytes; at += kTurnBytes) {
      if (kTileBytes % kTurnBytes == 0 || lane_at + at < kTileBytes)
        copy_16_async(shared_address(stage) + codes_at() + lane_at + at, codes + at);
    }
#pragma unroll 1
    for (int at = lane_at; at < tiling_.window_bytes; at += kTurnBytes)
      copy_16_async(shared_address(stage) + window_at() + at, window + at);

    // A token's tile is two lines, whose pieces are permuted by the token's number.
    copy_tokens(item_, tile, stage, warp_, warps(), [](int token, int piece) {
      return (((piece / 8 * kShape.tokens) + token) * kLineBytes) + (((piece ^ token) & 7) * 16);
    });
  }

  NYBBLE_DEVICE void multiply(Decoder& decoder, Sums& sums) const {
    const auto after = [&](int stage) { return stage + 1 < tiling_.stages ? stage + 1 : 0; };
    // A group of copies is committed for every tile, also past the last, to keep the count simple.
    int next_stage = 0;
    const auto fetch_next = [&](int tile) {
      if (tile < item_.b.tiles) fetch(ring_ + (next_stage * tiling_.stage_bytes), tile);
      commit_copies();
      next_stage = after(next_stage);
    };
#pragma unroll 1
    for (int tile = 0; tile < tiling_.stages - 1; ++tile) fetch_next(tile);
    if constexpr (Decoder::kTableBytes != 0)
      fill_pair_table<kType>(item_.b, pair_table_, block_threads());

#pragma unroll 1
    for (int tile = 0; tile < item_.b.tiles; ++tile) {
      await_copies<kMaxMmaStages - 2>(tiling_.stages - 2);
      publish_to_wgmma();
      __syncthreads();
      const std::byte* stage = ring_ + (after(next_stage) * tiling_.stage_bytes);
      decoder.begin_tile({stage + window_at(), tile}, tile);
      // The tensor cores get their first work before the next copies are queued.
      multiply_with_wgmma<kType, kShape>(
          decoder, stage + codes_at(), half(),
          {shared_address(stage), kShape.tokens * kLineBytes, kShape.tokens}, sums,
          [&] { fetch_next(tile + tiling_.stages - 1); });
      wgmma_await<0>();
    }
    pin(sums);
  }

  const GroupItem& item_;
  const Tiling& tiling_;
  std::byte* pair_table_;
  std::byte* ring_;
  int warp_;
};

template <int kIndex, DType kType, int kTokens>
__global__ __launch_bounds__(
    KernelShape(Loop::wgmma, kTokens).resident_warps(kSchemes[kIndex].scheme) * kLanes,
    1) void wgmma_kernel(const __grid_constant__ GroupArguments group) {
  NYBBLE_DYNAMIC_SHARED(shared, 1024);
  for_each_item(group, shared, [&](const GroupItem& item) {
    Warp<kSchemes[kIndex].scheme, kType, KernelShape{Loop::wgmma, kTokens}>(item, group.tiling,
                                                                            shared, warp_index())
        .run();
  });
}

}  // namespace

template <>
const void* scheme_kernel<Loop::wgmma, kCompiledScheme>(DType type, int tokens, bool grouped) {
  return find_kernel<Loop::wgmma>(type, tokens, grouped,
                                  []<DType kType, KernelShape kShape>(Variant<kType, kShape>) {
                                    return &wgmma_kernel<kCompiledScheme, kType, kShape.tokens>;
                                  });
}

}  // namespace nybble::cuda
