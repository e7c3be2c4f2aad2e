#pragma once

// A tile is the sums of a few rows of A with a few panels, which stay in registers.

#include "backend/cpu/loops/terms.hpp"

namespace nybble::cpu::NYBBLE_PATH {

/// One row's sums with a strip.
using StripSums = F32[kStripPanels];

/// The most panels that a tile of `rows` rows has room for.
constexpr int tile_panels(int rows, int accumulators) {
  return rows * kStripPanels <= accumulators ? kStripPanels : kStripPanels / 2;
}

/// Spreads the prefetching of the next slab evenly over the work on this one, so that memory is
/// busy while the multipliers are.
class Prefetcher {
 public:
  Prefetcher(const Weights& weights, const Slab& slab, int slab_cols, int tiles)
      : next_(slab.codes_ahead),
        due_(next_),
        pace_(ceil_div(slab_cols * kLanes * weights.format().bits / 8, tiles * slab.chunks)) {}

  /// To be called once for each chunk of each tile of rows.
  template <int kPanels>
  void advance(const std::byte* const* codes) {
    for (due_ += pace_; next_ < due_; next_ += kCacheLine) {
      unroll<kPanels>([&](int p) { prefetch(codes[p], next_); });
    }
  }

 private:
  std::ptrdiff_t next_;
  std::ptrdiff_t due_;
  int pace_;
};

/// What a tile works on.
template <class Row>
struct Tile {
  const Row* rows;
  StripSums* sums;
  int first_panel;
  Prefetcher prefetcher;
};

template <int kRows, int kBudget, class Row, class Kernel>
void run_tile(int rows, Tile<Row> tile, Prefetcher& prefetcher, const Kernel& kernel) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return run_tile<kRows - 1, kBudget>(rows, tile, prefetcher, kernel);
  }
  constexpr int kPanels = tile_panels(kRows, kBudget);
  for (; tile.first_panel < kStripPanels; tile.first_panel += kPanels) {
    prefetcher = kernel.template run<kRows, kPanels>(tile);
  }
}

/// Covers the rows with tiles of nearly equal height, at most `kMostRows`, and calls
/// `kernel.run<rows, panels>(tile)` on each, which returns the tile's advanced prefetcher.
template <class Row, int kMostRows, int kBudget, class Kernel>
void for_each_tile(const Weights& weights, const Slab& slab, Rows rows, const Kernel& kernel) {
  const int tiles = ceil_div(rows.count, kMostRows);
  const int height = rows.count / tiles;
  const int taller = rows.count % tiles;
  Prefetcher prefetcher(weights, slab, Row::kCols, tiles);
  const auto* prepared = reinterpret_cast<const Row*>(rows.prepared);
  auto* sums = reinterpret_cast<StripSums*>(rows.sums);
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    const int count = tile < taller ? height + 1 : height;
    run_tile<kMostRows, kBudget, Row>(count, {prepared + first, sums + first, 0, prefetcher},
                                      prefetcher, kernel);
    first += count;
  }
}

/// Adds each step's biases times the sum of its activations.
template <class Row>
void add_biases(const Weights& weights, const Slab& slab, const StepTerms* terms, Rows rows) {
  if (!weights.has_biases()) return;
  const int steps = step_count(weights, slab);
  const auto* prepared = reinterpret_cast<const Row*>(rows.prepared);
  auto* sums = reinterpret_cast<StripSums*>(rows.sums);
  for (int row = 0; row < rows.count; ++row) {
    F32 total[kStripPanels] = {};
    for (int step = 0; step < steps; ++step) {
      const F32 sum = splat(prepared[row].sum_of(step));
      unroll<kStripPanels>([&](int p) { total[p] = mul_add(terms[step].bias[p], sum, total[p]); });
    }
    unroll<kStripPanels>([&](int p) { sums[row][p] += total[p]; });
  }
}

}  // namespace nybble::cpu::NYBBLE_PATH
