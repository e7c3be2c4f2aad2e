#pragma once

// AMX in bf16. The weights are scaled as they are decoded, so a block's products span the slab.

#include "backend/cpu/loops/amx_blocks.hpp"
#include "backend/cpu/loops/decoded_floats.hpp"

namespace nybble::cpu::NYBBLE_PATH {

/// A line longer than its values, so that the rows of a tile fall into different sets of L1.
struct Bf16Row : PlainRow<Bf16Math, 512> {
  std::byte gap[kCacheLine];
};

struct Bf16Kernel {
  static constexpr int kSliceChunks = 2;
  const Slab& slab;
  const F32 (*decoded)[kPair];
  int first;

  /// Adds a block's products to its sums, a row at each call.
  struct Adder {
    const F32 (*products)[kPair];
    F32* sums;
    int rows_left;

    void operator()() {
      unroll<kPair>([this](int p) { sums[p] += products[0][p]; });
      ++products;
      sums += kStripPanels;
      --rows_left;
    }
  };

  template <int kRows>
  [[gnu::flatten, gnu::noinline]] void run(Tile<Bf16Row> tile, int blocks,
                                           RowPrefetcher& ahead) const {
    const std::size_t slices = slab.chunks / kSliceChunks;
    CodePrefetcher prefetcher = *tile.prefetcher;
    RowPrefetcher next_rows = ahead;
    Products<F32> products;
    Adder earlier = {};
    for (int block = 0; block < blocks; ++block, tile.rows += kRows, tile.sums += kRows) {
      const float* a = tile.rows->lanes;
      const auto* b = decoded;
      for (std::size_t slice = 0; slice < slices; ++slice, a += kLanes, b += kLanes) {
        // During the second slice the products are still on their way to L1.
        if (slice >= 2 && earlier.rows_left != 0) {
          multiply_slice<kRows, Bf16Row, F32>(a, b, nullptr, earlier);
        } else {
          multiply_slice<kRows, Bf16Row>(a, b, slice == 0 && block != 0 ? &products : nullptr,
                                         [] {});
        }
        prefetcher.advance(kPair * kSliceChunks);
        next_rows.advance();
      }
      while (earlier.rows_left != 0) earlier();
      earlier = {products.rows, &tile.sums[0][first], kRows};
    }
    products.take_all<kRows>();
    while (earlier.rows_left != 0) earlier();
    *tile.prefetcher = prefetcher;
    ahead = next_rows;
  }
};

inline void multiply_bf16(const Weights& weights, const Slab& slab, Rows rows) {
  // Decoding takes about as long as this many blocks.
  constexpr int kDecodingTurns = 2;
  StepTerms terms[Bf16Row::kCols / kChunkCols];
  read_float_terms(weights, slab, terms);
  const int blocks = ceil_div(rows.count, kBlockRows);
  RowPrefetcher next_rows(rows.ahead, blocks * slab.chunks);
  CodePrefetcher prefetcher = prefetch_in_turns(slab, kDecodingTurns + blocks);
  const TileScope scope;
  for (int first = 0; first < kStripPanels; first += kPair) {
    alignas(kCacheLine) F32 decoded[Bf16Row::kCols / Bf16Math::kLaneCols][kPair];
    decode_panels<Bf16Math>(weights, slab, terms, first, prefetcher, kDecodingTurns, decoded);
    for_each_block<Bf16Row>(rows, prefetcher, next_rows, Bf16Kernel{slab, decoded, first});
  }
}

}  // namespace nybble::cpu::NYBBLE_PATH
