#pragma once

// AMX in int8, with the same bits as int8.hpp. Every step's products must leave the tiles to be
// scaled, and beside AMX a core starts only one float instruction a cycle. So this is for the
// longest steps alone: with shorter ones bf16 is quicker.

#include "backend/cpu/loops/amx_blocks.hpp"
#include "backend/cpu/loops/int8_operands.hpp"

namespace nybble::cpu::NYBBLE_PATH {

using Int8Row = QuantizedRow<512, kMaxStepCols>;

/// Takes a constant off another decoder's bytes, and leaves them signed.
template <class Decoder>
struct SignedDecoder {
  using Bytes [[gnu::vector_size(kVectorBytes)]] = std::uint8_t;
  Decoder decoder;
  std::uint8_t shift;

  [[nodiscard]] U32 quad(Chunk chunk, int quad) const {
    return as<U32>(as<Bytes>(decoder.quad(chunk, quad)) - shift);
  }
};

/// Scales a block's products of one step and adds them to its sums, some rows at each call.
template <bool kHasOffsets>
struct StepAdder {
  /// A step is two slices, so it has one multiplication for this many rows.
  static constexpr int kRows = kTileRows / (2 * kPair);
  const Weights* weights;
  const StepTerms* terms;
  const I32 (*dots)[kPair];
  Tile<Int8Row> tile;
  std::size_t step;
  int first;

  void operator()() {
    const StepTerms& w = terms[step];
    const auto x = [rows = tile.rows, at = step](int r) { return &rows[r].steps[at]; };
    F32 products[kRows][kPair];
    unroll<kRows, kPair>([&](int r, int p) { products[r][p] = to_float(dots[r][p]); });
    if (kHasOffsets && weights->has_zeros) {
      unroll<kRows, kPair>([&](int r, int p) {
        products[r][p] = mul_add(w.zero[first + p], splat(x(r)->negated_code_sum), products[r][p]);
      });
    }
    unroll<kRows, kPair>([&](int r, int p) { products[r][p] *= x(r)->scale; });
    TileSums<kRows, kPair, false>(tile.sums, first)
        .add(tile.rows, w, step, kHasOffsets && weights->has_biases, products);
    // Opaque, or the compiler works out every call's addresses ahead, and spills them.
    dots = opaque(dots + kRows);
    tile.rows = opaque(tile.rows + kRows);
    tile.sums += kRows;
  }
};

template <bool kHasOffsets>
struct LongStepKernel {
  using Adder = StepAdder<kHasOffsets>;
  const Weights& weights;
  const Slab& slab;
  const StepTerms* terms;
  const U32 (*decoded)[kPair];
  int first;

  /// A step's products are taken during the next step, and added during the one after.
  template <int kRows>
  [[gnu::flatten, gnu::noinline]] void run(Tile<Int8Row> tile, int blocks,
                                           RowPrefetcher& ahead) const {
    const std::size_t steps = slab.steps;
    CodePrefetcher prefetcher = *tile.prefetcher;
    RowPrefetcher next_rows = ahead;
    Products<I32> products[2];
    Adder last = {&weights, terms, nullptr, tile, 0, first};
    Adder due = last;
    unsigned done = 0;
    for (int block = 0; block < blocks; ++block, tile.rows += kRows, tile.sums += kRows) {
      for (std::size_t step = 0; step < steps; ++step, ++done) {
        const std::size_t at = step * kMaxStepCols / kQuadCols;
        Products<I32>& earlier = products[(done + 1) % 2];
        if (done < 2) {
          multiply_step<kRows>(tile.rows->quads + at, decoded + at, earlier, [] {});
        } else {
          multiply_step<kRows>(tile.rows->quads + at, decoded + at, earlier, due);
        }
        due = last;
        last = {&weights, terms, products[done % 2].rows, tile, step, first};
        prefetcher.advance(kPair * kMaxStepCols / kChunkCols);
        next_rows.advance();
      }
    }
    products[(done + 1) % 2].take_all<kRows>();
    for (int row = 0; done > 1 && row < kRows; row += Adder::kRows) due();
    for (int row = 0; row < kRows; row += Adder::kRows) last();
    *tile.prefetcher = prefetcher;
    ahead = next_rows;
  }

  template <int kRows, class Between>
  static void multiply_step(const std::int32_t* a, const U32 (*b)[kPair], Products<I32>& earlier,
                            Between between) {
    multiply_slice<kRows, Int8Row>(a, b, &earlier, between);
    multiply_slice<kRows, Int8Row, I32>(a + kLanes, b + kLanes, nullptr, between);
  }
};

inline void multiply_long_steps(const Weights& weights, const Slab& slab, Rows rows) {
  StepTerms terms[Int8Row::kCols / kMaxStepCols];
  read_terms(weights, slab, terms);
  // A zero common to all groups comes off the codes. The others may be too far from them for int8.
  const auto shift = static_cast<std::uint8_t>(weights.has_zeros ? 128 : weights.zero);
  for (StepTerms& step : std::span(terms, weights.has_zeros ? slab.steps : 0))
    unroll<kStripPanels>([&](int p) { step.zero[p] -= static_cast<float>(shift); });

  const int blocks = ceil_div(rows.count, kBlockRows);
  RowPrefetcher next_rows(rows.ahead, blocks * slab.steps * kStripPanels / kPair);
  CodePrefetcher prefetcher = prefetch_in_turns(slab, 1 + blocks);
  const TileScope scope;
  for (int first = 0; first < kStripPanels; first += kPair) {
    // What a short last step leaves unwritten meets zeros in A.
    alignas(kCacheLine) U32 decoded[Int8Row::kCols / kQuadCols][kPair];
    with_byte_decoder(weights, [&]<class Decoder>(const Decoder& decoder) {
      decode_quads(slab, SignedDecoder<Decoder>{decoder, shift}, first, prefetcher, decoded);
    });
    const auto run = [&]<bool kHasOffsets>() {
      const LongStepKernel<kHasOffsets> kernel = {weights, slab, terms, decoded, first};
      for_each_block<Int8Row>(rows, prefetcher, next_rows, kernel);
    };
    weights.has_zeros || weights.has_biases ? run.operator()<true>() : run.operator()<false>();
  }
}

}  // namespace nybble::cpu::NYBBLE_PATH
