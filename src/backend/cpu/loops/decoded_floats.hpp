#pragma once

// The loop for many rows in f32 or bf16: a slab is decoded and scaled once, and then multiplied by
// a kernel that knows no format.

#include "backend/cpu/loops/tiles.hpp"

namespace nybble::cpu::NYBBLE_PATH {

// A `Math` says how floats are multiplied:
//
//     kLaneCols                     columns in a 32-bit lane
//     kGain                         multiplies every weight before `join`
//     F32 join(const F32* columns)  puts that many into one
//     F32 mul_add(w, x, sum)

template <class Math, int kSlabCols>
struct alignas(kCacheLine) PlainRow {
  static constexpr int kCols = kSlabCols;
  float lanes[kCols / Math::kLaneCols];
};

/// Decodes `kPanels` of the strip from `first` on, into [column / kLaneCols][panel].
template <class Math, int kPanels, class Decoder>
[[gnu::flatten, gnu::noinline]] void decode_floats(const Weights& weights, const Slab& slab,
                                                   const Decoder& shared, const StepTerms* terms,
                                                   int first, CodePrefetcher& shared_prefetcher,
                                                   int turns, F32 (*__restrict decoded)[kPanels]) {
  constexpr int kChunkLanes = kChunkCols / Math::kLaneCols;
  const Decoder decoder = shared;  // Which no store can then alias.
  CodePrefetcher prefetcher = shared_prefetcher;
  const unsigned chunks = slab.chunks;
  const int step_shift = __builtin_ctz(weights.step_cols / kChunkCols);
  for (unsigned chunk = 0; chunk < chunks; ++chunk, decoded += kChunkLanes) {
    prefetcher.advance(kPanels * turns);
    const StepTerms& step = terms[chunk >> step_shift];
    for (int p = first; p < first + kPanels; ++p) {
      const Chunk codes = {slab.codes, p, chunk};
      const typename Decoder::Zero zero(zero_of(weights, step, p));
      const F32 scale = step.scale[p] * Math::kGain;
      const F32 bias = weights.has_biases ? step.bias[p] * Math::kGain : F32{};
      F32 columns[kChunkCols];
      unroll<kChunkCols>([&](int i) {
        const int k = Decoder::column(i);
        F32 value = decoder.value(codes, k, zero);
        if constexpr (Decoder::kUnit != 1) value *= Decoder::kUnit;
        columns[k] = mul_add(value, scale, bias);
        // A lane's last column also comes last in the decoder's order.
        if ((k + 1) % Math::kLaneCols == 0)
          decoded[k / Math::kLaneCols][p - first] = Math::join(&columns[k + 1 - Math::kLaneCols]);
      });
    }
  }
  shared_prefetcher = prefetcher;
}

/// Also takes `turns` of the prefetcher's turns.
template <class Math, int kPanels>
void decode_panels(const Weights& weights, const Slab& slab, const StepTerms* terms, int first,
                   CodePrefetcher& prefetcher, int turns, F32 (*decoded)[kPanels]) {
  with_float_decoder(weights, [&](const auto& decoder) {
    decode_floats<Math>(weights, slab, decoder, terms, first, prefetcher, turns, decoded);
  });
}

template <class Math, class Row>
struct DecodedKernel {
  const Slab& slab;
  const F32 (*decoded)[kStripPanels];

  template <int kRows, int kPanels>
  [[gnu::flatten, gnu::noinline]] void run(const Tile<Row>& tile, int first) const {
    if constexpr (kPanels == kStripPanels) first = 0;
    constexpr int kChunkLanes = kChunkCols / Math::kLaneCols;
    constexpr int kUnrolled = 4;
    CodePrefetcher prefetcher = *tile.prefetcher;
    const Row* rows = tile.rows;
    const F32* w = &decoded[0][first];
    F32 sums[kRows][kPanels];
    unroll<kRows, kPanels>([&](int r, int p) { sums[r][p] = F32{}; });
    for (std::ptrdiff_t at = 0, end = slab.chunks * kChunkLanes; at < end; at += kUnrolled) {
      if (at % kChunkLanes == 0) prefetcher.advance(kPanels);
      unroll<kUnrolled, kRows>([&](int i, int r) {
        const F32 x = splat((rows[r].lanes + at)[i]);
        unroll<kPanels>(
            [&](int p) { sums[r][p] = Math::mul_add(w[(i * kStripPanels) + p], x, sums[r][p]); });
      });
      w += kUnrolled * kStripPanels;
    }
    unroll<kRows, kPanels>([&](int r, int p) { tile.sums[r][first + p] += sums[r][p]; });
    *tile.prefetcher = prefetcher;
  }
};

template <class Math, class Row>
void multiply_decoded(const Weights& weights, const Slab& slab, Rows rows) {
  StepTerms terms[Row::kCols / kChunkCols];
  read_float_terms(weights, slab, terms);
  alignas(kCacheLine) F32 decoded[Row::kCols / Math::kLaneCols][kStripPanels];
  CodePrefetcher prefetcher = prefetch_in_turns(slab, 1 + ceil_div(rows.count, kDecodedTile.rows));
  decode_panels<Math>(weights, slab, terms, 0, prefetcher, 1, decoded);
  for_each_tile<Row, kDecodedTile>(rows, prefetcher, DecodedKernel<Math, Row>{slab, decoded});
}

template <class Math>
constexpr DType kOperandType = Math::kLaneCols == 1 ? DType::f32 : DType::bf16;

/// Converts `cols` activations to the type that is multiplied.
template <class Math>
void write_lanes(const float* x, int cols, void* to) {
  for (int k = 0; k < cols; k += kLanes)
    write_floats(static_cast<float*>(to) + (k / Math::kLaneCols), kOperandType<Math>,
                 read<F32>(x + k));
}

template <class Math, class Row>
void prepare_plain(const Weights& weights, MatrixView row, std::byte* prepared,
                   std::int64_t slab_pitch) {
  prepare_slabs<Row>(weights, row, prepared, slab_pitch, [](const float* x, int cols, Row& to) {
    write_lanes<Math>(x, cols, to.lanes);
  });
}

}  // namespace nybble::cpu::NYBBLE_PATH
