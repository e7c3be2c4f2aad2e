#pragma once

// The tma loop's order of work, its ring of stages, and the thread that fills them.

#include "backend/cuda/kernels/epilogue.cuh"
#include "backend/cuda/kernels/hopper.cuh"

namespace nybble::cuda {

inline constexpr int kReadyBarrier = 1;
inline constexpr int kConsumerBarrier = 2;

NYBBLE_DEVICE int cluster_rank() { return static_cast<int>(blockIdx.y); }

/// A tile of D. Tiles go through the rows for one band of tokens at a time, which stays in L2.
class Item {
 public:
  /// The block's first.
  NYBBLE_DEVICE explicit Item(const Tiling& tiling) : index_(blockIdx.x) { locate(tiling); }

  [[nodiscard]] NYBBLE_DEVICE int first_token() const { return first_token_; }
  /// Its rows, in units of a team's.
  [[nodiscard]] NYBBLE_DEVICE Range teams() const { return teams_; }
  [[nodiscard]] NYBBLE_DEVICE bool is_last(const Tiling& tiling) const {
    return index_ + gridDim.x >= tiling.row_tiles.pieces() * tiling.token_tiles;
  }
  NYBBLE_DEVICE void advance(const Tiling& tiling) {
    index_ += gridDim.x;
    locate(tiling);
  }

 private:
  NYBBLE_DEVICE void locate(const Tiling& tiling) {
    unsigned row_tile = index_;
    first_token_ = 0;
    if (tiling.token_tiles > 1) {
      constexpr unsigned kBand = 8;
      const unsigned band = index_ / (kBand * tiling.row_tiles.pieces());
      const unsigned within = index_ % (kBand * tiling.row_tiles.pieces());
      const unsigned width = min(kBand, tiling.token_tiles - (band * kBand));
      row_tile = within / width;
      first_token_ = static_cast<int>((band * kBand) + (within % width)) * tiling.tokens;
    }
    teams_ = tiling.row_tiles[static_cast<int>(row_tile)];
  }

  unsigned index_;
  int first_token_;
  Range teams_;
};

/// A place in the ring, and the parity of the lap.
class Cursor {
 public:
  NYBBLE_DEVICE explicit Cursor(std::uint32_t barriers, int stage = 0)
      : barriers_(barriers), stage_(stage) {}

  [[nodiscard]] NYBBLE_DEVICE int stage() const { return stage_; }
  [[nodiscard]] NYBBLE_DEVICE Barrier filled() const { return {barriers_ + (16 * stage_)}; }
  [[nodiscard]] NYBBLE_DEVICE Barrier drained() const { return {barriers_ + (16 * stage_) + 8}; }
  /// The barrier after the ring's own, on which other blocks' sums arrive.
  [[nodiscard]] NYBBLE_DEVICE Barrier summed() const { return {barriers_ + (16 * kMaxTmaStages)}; }
  NYBBLE_DEVICE void await_filled() const { filled().await(lap_); }
  /// Passes at once in the first lap.
  NYBBLE_DEVICE void await_drained() const { drained().await(lap_ ^ 1); }

  NYBBLE_DEVICE void advance(int stages) {
    if (++stage_ == stages) {
      stage_ = 0;
      lap_ ^= 1;
    }
  }

 private:
  std::uint32_t barriers_;
  int stage_;
  int lap_ = 0;
};

/// What the producer thread does, from the block's start to its last load.
template <KernelShape kShape, int kTileBytes>
NYBBLE_DEVICE void produce(const Arguments& args, const TensorMaps& maps, std::uint32_t ring,
                           Cursor cursor) {
  const Tiling& tiling = args.tiling;
  const Range depth = tiling.depths[cluster_rank()];
  const int bytes =
      tiling.windows_at + (tiling.row_teams * kShape.team_panels() * tiling.window_bytes);
  const int lines = tiling.k_teams * kShape.token_lines();
  const bool ragged = args.a.row_bytes % kLineBytes != 0;
  const int whole_lines = static_cast<int>(args.a.row_bytes / kLineBytes);
  const std::uint64_t reused = cache_policy(false);
  const std::uint64_t weights = cache_policy(tiling.token_tiles == 1);
  const auto window_at = [&](int tile) { return static_cast<int>(args.b.window_at(tile) / 8); };

  Item item(tiling);
  prefetch_map(maps.activations);
  prefetch_map(maps.codes);
  prefetch_map(maps.records);
#pragma unroll 1
  for (int i = 0; i < min(tiling.prefetch_stages, depth.size); ++i) {
    const int tile = (depth.begin + i) * tiling.k_teams;
    prefetch_box(maps.codes, 0, 2 * tile, item.teams().begin * kShape.team_panels());
    prefetch_box(maps.records, window_at(tile), 0, item.teams().begin * kShape.team_panels());
  }
  await_previous_kernel();

  for (;; item.advance(tiling)) {
    const int panel = item.teams().begin * kShape.team_panels();
    const int release_at = item.is_last(tiling) ? max(depth.size - 1 - tiling.release_lead, 0) : -1;
#pragma unroll 1
    for (int i = 0; i < depth.size; ++i) {
      const int tile = (depth.begin + i) * tiling.k_teams;
      const int line = tile * kShape.token_lines();
      const int window = window_at(tile);
      const std::uint32_t stage = ring + (cursor.stage() * tiling.stage_bytes);
      const Barrier filled = cursor.filled();
      cursor.await_drained();
      filled.arrive_expecting(bytes);
      copy_box(stage + tiling.codes_at, maps.codes, 0, 2 * tile, panel, filled, weights);
      copy_box(stage + tiling.windows_at, maps.records, window, 0, panel, filled, weights);
      if (!ragged || line + lines <= whole_lines) {
        copy_box(stage, maps.activations, 0, item.first_token(), line, filled, reused);
      } else {
#pragma unroll 1
        for (int j = 0; j < lines; ++j) {
          copy_box(stage + (j * tiling.stage_tokens * kLineBytes), maps.last_activations,
                   (line + j) * (kLineBytes / 2), item.first_token(), 0, filled, reused);
        }
      }
      if (i == release_at) release_next_kernel();
      cursor.advance(tiling.stages);
    }
    if (item.is_last(tiling)) return;
  }
}

}  // namespace nybble::cuda
