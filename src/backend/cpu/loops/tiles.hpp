#pragma once

// A tile is the sums of a few rows of A with a few panels, which stay in registers.

#include "backend/cpu/loops/prefetch.hpp"
#include "backend/cpu/loops/terms.hpp"

namespace nybble::cpu::NYBBLE_PATH {

/// Where weights are decoded in registers, a slab need only be long enough to pay for its set-up.
inline constexpr int kFusedSlabCols = 640;

/// One row's sums with a strip.
using StripSums = F32[kStripPanels];

/// The most panels that a tile of `rows` rows has room for.
constexpr int tile_panels(int rows, int accumulators) {
  return rows * kStripPanels <= accumulators ? kStripPanels : kStripPanels / 2;
}

/// What a tile works on.
template <class Row>
struct Tile {
  const Row* rows;
  StripSums* sums;
  Prefetcher prefetcher;

  Tile(Rows all, Prefetcher start)
      : rows(reinterpret_cast<const Row*>(all.prepared)),
        sums(reinterpret_cast<StripSums*>(all.sums)),
        prefetcher(start) {}

  void move_down(const Slab& slab, unsigned count) {
    rows += count;
    sums += count;
    prefetcher.skip(slab.chunks);
  }
};

template <int kRows, int kBudget, class Row, class Kernel>
void run_tile(int rows, const Tile<Row>& tile, const Kernel& kernel) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return run_tile<kRows - 1, kBudget>(rows, tile, kernel);
  }
  constexpr int kPanels = tile_panels(kRows, kBudget);
  for (int first = 0; first < kStripPanels; first += kPanels) {
    kernel.template run<kRows, kPanels>(tile, first);
  }
}

/// Covers the rows with tiles of nearly equal height, at most `kMostRows`, and calls
/// `kernel.run<rows, panels>(tile, first panel)` on each.
template <class Row, int kMostRows, int kBudget, class Kernel>
void for_each_tile(const Slab& slab, Rows rows, Prefetcher prefetcher, const Kernel& kernel) {
  const unsigned tiles = ceil_div(rows.count, kMostRows);
  const unsigned height = rows.count / tiles;
  const unsigned taller = rows.count % tiles;
  Tile<Row> tile(rows, prefetcher);
  RangePrefetcher next_rows(rows.ahead, tiles);
  for (unsigned index = 0; index < tiles; ++index) {
    const unsigned count = index < taller ? height + 1 : height;
    next_rows.advance();
    run_tile<kMostRows, kBudget>(count, tile, kernel);
    tile.move_down(slab, count);
  }
}

/// Some chunks of a step that are multiplied in one go.
struct Run {
  const std::byte* const* codes;  ///< Of the tile's panels.
  std::size_t chunk;
  bool opens_step;
  bool closes_step;
};

/// Calls `body(step, for_each_run)` for each step of the slab. `for_each_run(inner)` calls
/// `inner(run)` for each `kChunks` chunks of that step, and prefetches.
template <int kPanels, int kChunks = 1, class Row, class Body>
void for_each_step(const Weights& weights, const Slab& slab, const Tile<Row>& tile, int first,
                   const Body& body) {
  const std::byte* codes[kPanels];
  unroll<kPanels>([&](int p) { codes[p] = slab.codes[first + p]; });
  Prefetcher prefetcher = tile.prefetcher;
  const std::size_t chunks = slab.chunks;
  const std::size_t step_chunks = static_cast<unsigned>(weights.step_cols) / kChunkCols;
  std::size_t step = 0;
  std::size_t chunk = 0;
  while (chunk != chunks) {
    body(step++, [&](const auto& inner) {
      const std::size_t begin = chunk;
      const std::size_t end = std::min(chunk + step_chunks, chunks);
      do {
        prefetcher.advance<kPanels>(codes, kChunks);
        inner(Run{codes, chunk, chunk == begin, chunk + kChunks == end});
        chunk += kChunks;
      } while (chunk != end);
    });
  }
}

/// Adds one step to a tile's sums: its products times their scales, and its biases times the sum
/// of each row's activations.
template <class Row, int kRows, int kPanels>
void add_step(const Tile<Row>& tile, int first, const StepTerms& terms, std::size_t step,
              bool has_biases, F32 (&products)[kRows][kPanels]) {
  // Or the compiler tries to keep the sums in registers too, and copies them to the stack.
  StripSums* sums = opaque(tile.sums);
  unroll<kRows, kPanels>([&](int r, int p) {
    products[r][p] = mul_add(products[r][p], terms.scale[first + p], sums[r][first + p]);
  });
  if (has_biases) {
    unroll<kRows, kPanels>([&](int r, int p) {
      const F32 sum = splat(tile.rows[r].steps[step].sum);
      products[r][p] = mul_add(terms.bias[first + p], sum, products[r][p]);
    });
  }
  unroll<kRows, kPanels>([&](int r, int p) { sums[r][first + p] = products[r][p]; });
}

}  // namespace nybble::cpu::NYBBLE_PATH
