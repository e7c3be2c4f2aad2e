#pragma once

// The tma loop's order of work, its ring of stages, and the thread that fills them.

#include "backend/cuda/kernels/cursor.cuh"
#include "backend/cuda/kernels/epilogue.cuh"

namespace nybble::cuda {

inline constexpr int kReadyBarrier = 1;
inline constexpr int kConsumerBarrier = 2;

// A cluster is `sharers` blocks wide and `splits` high, both powers of two.
NYBBLE_DEVICE int split_index() { return static_cast<int>(blockIdx.y); }
NYBBLE_DEVICE int sharer_index(const Tiling& tiling) {
  return static_cast<int>(blockIdx.x) & (tiling.sharers - 1);
}
NYBBLE_DEVICE int cluster_rank(const Tiling& tiling, int split, int sharer) {
  return (split * tiling.sharers) + sharer;
}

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
      const unsigned cluster = within / tiling.sharers;
      row_tile = (cluster / width * tiling.sharers) + sharer_index(tiling);
      first_token_ = static_cast<int>((band * kBand) + (cluster % width)) * tiling.stage_tokens;
    }
    teams_ = tiling.row_tiles[static_cast<int>(row_tile)];
  }

  unsigned index_;
  int first_token_;
  Range teams_;
};

/// The thread that fills the ring.
template <KernelShape kShape>
class Producer {
 public:
  NYBBLE_DEVICE Producer(const Arguments& args, const TensorMaps& maps)
      : args_(args),
        tiling_(args.tiling),
        maps_(maps),
        item_(tiling_),
        depth_(tiling_.depths[split_index()]) {}

  /// May run while the previous kernel does.
  NYBBLE_DEVICE void prefetch() const {
    prefetch_map(tokens() == tiling_.stage_tokens ? maps_.activations : maps_.short_line);
    prefetch_map(maps_.codes);
    prefetch_map(maps_.records);
#pragma unroll 1
    for (int i = 0; i < min(tiling_.prefetch_stages, depth_.size); ++i) {
      prefetch_box(maps_.codes, 0, 2 * first_tile(i), first_panel());
      prefetch_box(maps_.records, window_at(i), 0, first_panel());
    }
  }

  NYBBLE_DEVICE void run(std::uint32_t ring, Cursor cursor) {
    const std::uint64_t policy = cache_policy(tiling_.token_tiles == 1);
    const int weight_bytes = tiling_.windows_at - tiling_.codes_at +
                             (tiling_.row_teams * kShape.team_panels() * tiling_.window_bytes);
    const bool carries_a = !kShape.can_normalize() || !tiling_.normalizes();
    int turn = sharer_index(tiling_);
    await_previous_kernel();
    for (;; item_.advance(tiling_)) {
      const int release_at =
          item_.is_last(tiling_) ? max(depth_.size - 1 - tiling_.release_lead, 0) : -1;
#pragma unroll 1
      for (int i = 0; i < depth_.size; ++i) {
        const int window = window_at(i);
        const std::uint32_t stage = ring + (cursor.stage() * tiling_.stage_bytes);
        const Barrier filled = cursor.filled();
        cursor.await_drained();
        filled.arrive_expecting(weight_bytes + (carries_a ? tokens() * lines() * kLineBytes : 0));
        copy_box(stage + tiling_.codes_at, maps_.codes, 0, 2 * first_tile(i), first_panel(), filled,
                 policy);
        copy_box(stage + tiling_.windows_at, maps_.records, window, 0, first_panel(), filled,
                 policy);
        if (carries_a && (!shares() || (turn++ & (tiling_.sharers - 1)) == 0))
          copy_activations(stage, first_tile(i) * kShape.token_lines(), filled);
        if (i == release_at) release_next_kernel();
        cursor.advance(tiling_.stages);
      }
      if (item_.is_last(tiling_)) break;
    }
    // A block must outlive the other blocks' last arrivals at its barriers.
#pragma unroll 1
    for (int i = 0; shares() && i < tiling_.stages; ++i) {
      cursor.await_drained();
      cursor.advance(tiling_.stages);
    }
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE bool shares() const {
    return kShape.uses_wgmma() && tiling_.sharers > 1;
  }
  [[nodiscard]] NYBBLE_DEVICE int first_panel() const {
    return item_.teams().begin * kShape.team_panels();
  }
  [[nodiscard]] NYBBLE_DEVICE int first_tile(int stage) const {
    return (depth_.begin + stage) * tiling_.k_teams;
  }
  [[nodiscard]] NYBBLE_DEVICE int window_at(int stage) const {
    return static_cast<int>(args_.b.window_at(first_tile(stage)) / 8);
  }
  [[nodiscard]] NYBBLE_DEVICE int tokens() const {
    return min(tiling_.stage_tokens, args_.a.tokens - item_.first_token());
  }
  [[nodiscard]] NYBBLE_DEVICE int lines() const { return tiling_.k_teams * kShape.token_lines(); }

  /// The copy engine is slow to fill absent tokens with zeros. So their lines are left as they
  /// are, and their sums never written.
  NYBBLE_DEVICE void copy_activations(std::uint32_t stage, int first_line, Barrier filled) const {
    const auto copy = [&](std::uint32_t to, const TensorMap& map, int x, int line) {
      if (!shares())
        return copy_box(to, map, x, item_.first_token(), line, filled, cache_policy(false));
      const int blocks = ((1 << tiling_.sharers) - 1) << cluster_rank(tiling_, split_index(), 0);
      multicast_box(to, map, x, item_.first_token(), line, filled, blocks);
    };
    const std::int64_t row_bytes = args_.a.row_bytes;
    const bool all_tokens = tokens() == tiling_.stage_tokens;
    if (all_tokens && (row_bytes % kLineBytes == 0 ||
                       first_line + lines() <= static_cast<int>(row_bytes / kLineBytes))) {
      return copy(stage, maps_.activations, 0, first_line);
    }
#pragma unroll 1
    for (int i = 0; i < lines(); ++i) {
      copy(stage + (i * tiling_.stage_tokens * kLineBytes),
           all_tokens ? maps_.line : maps_.short_line, (first_line + i) * (kLineBytes / 2), 0);
    }
  }

  const Arguments& args_;
  const Tiling& tiling_;
  const TensorMaps& maps_;
  Item item_;
  Range depth_;
};

}  // namespace nybble::cuda
