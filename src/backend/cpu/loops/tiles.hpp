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
  Prefetcher(const Weights& weights, const Slab& slab, unsigned slab_cols, unsigned tiles)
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

  /// Moves on as far as a copy of this did over a tile's `chunks`.
  void skip(unsigned chunks) {
    due_ += pace_ * chunks;
    next_ += (due_ - next_ + kCacheLine - 1) & -kCacheLine;
  }

 private:
  std::ptrdiff_t next_;
  std::ptrdiff_t due_;
  std::ptrdiff_t pace_;
};

/// What a tile works on.
template <class Row>
struct Tile {
  const Row* rows;
  StripSums* sums;
  Prefetcher prefetcher;

  Tile(const Weights& weights, const Slab& slab, Rows all, unsigned tiles)
      : rows(reinterpret_cast<const Row*>(all.prepared)),
        sums(reinterpret_cast<StripSums*>(all.sums)),
        prefetcher(weights, slab, Row::kCols, tiles) {}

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
void for_each_tile(const Weights& weights, const Slab& slab, Rows rows, const Kernel& kernel) {
  const unsigned tiles = ceil_div(rows.count, kMostRows);
  const unsigned height = rows.count / tiles;
  const unsigned taller = rows.count % tiles;
  Tile<Row> tile(weights, slab, rows, tiles);
  for (unsigned index = 0; index < tiles; ++index) {
    const unsigned count = index < taller ? height + 1 : height;
    run_tile<kMostRows, kBudget>(count, tile, kernel);
    tile.move_down(slab, count);
  }
}

/// Calls `body(step, for_each_chunk)` for each step of the slab. `for_each_chunk(inner)` calls
/// `inner(the tile's panels' codes, chunk)` for each chunk of that step, and prefetches.
template <int kPanels, class Row, class Body>
void for_each_step(const Weights& weights, const Slab& slab, const Tile<Row>& tile, int first,
                   const Body& body) {
  const std::byte* codes[kPanels];
  unroll<kPanels>([&](int p) { codes[p] = slab.codes[first + p]; });
  Prefetcher prefetcher = tile.prefetcher;
  const std::size_t chunks = slab.chunks;
  const std::size_t step_chunks = static_cast<unsigned>(weights.step_cols) / kChunkCols;
  for (std::size_t chunk = 0, step = 0; chunk < chunks; ++step) {
    body(step, [&](const auto& inner) {
      const std::size_t end = std::min(chunk + step_chunks, chunks);
      do {
        prefetcher.advance<kPanels>(codes);
        inner(codes, chunk);
      } while (++chunk != end);
    });
  }
}

/// Adds one step to a tile's sums: its products times their scales, and its biases times the sum
/// of each row's activations.
template <class Row, int kRows, int kPanels>
void add_step(const Tile<Row>& tile, int first, const StepTerms& terms, std::size_t step,
              bool has_biases, F32 (&products)[kRows][kPanels]) {
  StripSums* sums = tile.sums;
  // Or the compiler tries to keep the sums in registers too, and copies them to the stack.
  asm volatile("" : "+r"(sums));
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
