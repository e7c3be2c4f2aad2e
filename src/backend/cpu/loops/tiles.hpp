#pragma once

// A tile is the sums of a few rows of A with a few panels, which stay in registers.

#include "backend/cpu/loops/prefetch.hpp"
#include "backend/cpu/loops/terms.hpp"

namespace nybble::cpu::NYBBLE_PATH {

/// Where weights are decoded in registers, a slab's length is how far ahead they are prefetched.
inline constexpr int kFusedSlabCols = kCodeStreams == 1 ? std::min(640, 4096 / kLanes) : 640;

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
  CodePrefetcher* prefetcher;

  Tile(Rows all, CodePrefetcher& codes)
      : rows(reinterpret_cast<const Row*>(all.prepared)),
        sums(reinterpret_cast<StripSums*>(all.sums)),
        prefetcher(&codes) {}

  void move_down(unsigned count) {
    rows += count;
    sums += count;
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

/// Covers the rows with tiles of nearly equal height, within the limits, and calls
/// `kernel.run<rows, panels>(tile, first panel)` on each.
template <class Row, TileLimits kLimits, class Kernel>
void for_each_tile(Rows rows, CodePrefetcher prefetcher, const Kernel& kernel) {
  const unsigned tiles = ceil_div(rows.count, kLimits.rows);
  const unsigned height = rows.count / tiles;
  const unsigned taller = rows.count % tiles;
  Tile<Row> tile(rows, prefetcher);
  RowPrefetcher next_rows(rows.ahead, tiles);
  for (unsigned index = 0; index < tiles; ++index) {
    const unsigned count = index < taller ? height + 1 : height;
    next_rows.advance();
    run_tile<kLimits.rows, kLimits.accumulators>(count, tile, kernel);
    tile.move_down(count);
  }
}

/// Some chunks of a step that are multiplied in one go.
struct Run {
  const std::byte* codes;  ///< Of the slab.
  std::size_t chunk;
  bool opens_step;
  bool closes_step;
};

/// Calls `body(step, for_each_run)` for each step of the slab. `for_each_run(inner)` calls
/// `inner(run)` for each `kChunks` chunks of that step, and prefetches. A step has
/// `kStepChunks` chunks, unless that is 0.
template <int kPanels, int kChunks = 1, int kStepChunks = 0, class Row, class Body>
void for_each_step(const Weights& weights, const Slab& slab, const Tile<Row>& tile,
                   const Body& body) {
  const std::byte* codes = slab.codes;
  CodePrefetcher prefetcher = *tile.prefetcher;
  const std::size_t chunks = slab.chunks;
  const std::size_t step_mask = (static_cast<unsigned>(weights.step_cols) / kChunkCols) - 1;
  std::size_t step = 0;
  std::size_t chunk = 0;
  do {
    body(step++, [&](const auto& inner) {
      if constexpr (kStepChunks != 0) {
        prefetcher.advance(kPanels * kStepChunks);
        unroll<kStepChunks / kChunks>([&](int run) {
          inner(Run{codes, chunk, run == 0, (run + 1) * kChunks == kStepChunks});
          chunk += kChunks;
        });
        return;
      }
      bool closes_step = false;
      do {
        const std::size_t end = chunk + kChunks;
        closes_step = (end & step_mask) == 0 || end == chunks;
        prefetcher.advance(kPanels * kChunks);
        inner(Run{codes, chunk, (chunk & step_mask) == 0, closes_step});
        chunk = end;
      } while (!closes_step);
    });
  } while (chunk != chunks);
  *tile.prefetcher = prefetcher;
}

/// Storing 64 bytes takes as long as four multiplications, so wide sums are worth their registers.
constexpr bool holds_sums(int count) {
  return kLanes == 16 && 2 * count <= kDecodedTile.accumulators;
}

/// A tile's sums. If `kHeld` they stay in registers until `store`; if not, each step writes them.
template <int kRows, int kPanels, bool kHeld = holds_sums(kRows * kPanels)>
class TileSums {
 public:
  TileSums(StripSums* memory, int first) : memory_(memory), first_(first) {
    if constexpr (kHeld)
      unroll<kRows, kPanels>([&](int r, int p) { held_[r][p] = memory[r][first + p]; });
  }

  /// Adds a step's products times their scales, and its biases times the sum of each row's
  /// activations.
  template <class Row>
  void add(const Row* rows, const StepTerms& terms, std::size_t step, bool has_biases,
           F32 (&products)[kRows][kPanels]) {
    // Or the compiler tries to keep the sums in registers too, and copies them to the stack.
    StripSums* memory = kHeld ? memory_ : opaque(memory_);
    F32(&sums)[kRows][kPanels] = kHeld ? held_ : products;
    unroll<kRows, kPanels>([&](int r, int p) {
      const F32 scale = terms.scale[first_ + p];
      sums[r][p] = kHeld ? accumulate(products[r][p], scale, held_[r][p])
                         : mul_add(products[r][p], scale, memory[r][first_ + p]);
    });
    if (has_biases) {
      unroll<kRows, kPanels>([&](int r, int p) {
        const F32 bias = terms.bias[first_ + p];
        const F32 sum = splat(rows[r].steps[step].sum);
        sums[r][p] = kHeld ? accumulate(bias, sum, sums[r][p]) : mul_add(bias, sum, sums[r][p]);
      });
    }
    if constexpr (!kHeld)
      unroll<kRows, kPanels>([&](int r, int p) { memory[r][first_ + p] = sums[r][p]; });
  }

  void store() const {
    if constexpr (kHeld)
      unroll<kRows, kPanels>([&](int r, int p) { memory_[r][first_ + p] = held_[r][p]; });
  }

 private:
  StripSums* memory_;
  int first_;
  F32 held_[kRows][kPanels];
};

}  // namespace nybble::cpu::NYBBLE_PATH
