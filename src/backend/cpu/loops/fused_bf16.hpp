#pragma once

// The loop for few rows in bf16, for codes whose values come from a table.

#include "backend/cpu/loops/fused_floats.hpp"

namespace nybble::cpu::NYBBLE_PATH {

// These decoders' `value` is a pair of bf16: columns 2 k and 2 k + 1.

struct NibblePairDecoder : WithoutZero {
  static constexpr bool kIsLight = true;
  static constexpr float kUnit = 1;
  NibbleTable table;

  explicit NibblePairDecoder(const Weights& weights)
      : table(to_bf16(read<F32>(weights.values.data()))) {}
  [[nodiscard]] F32 value(Chunk chunk, int k, Zero /*zero*/) const {
    const int quad = k / 2;
    return table.pair(low_plane<4>(chunk, quad), (16 * (k % 2)) + low_plane_shift(4, quad));
  }
};

template <int kBits>
struct MinifloatPairDecoder : MinifloatTableDecoder<kBits> {
  static constexpr bool kIsLight = true;
  using MinifloatTableDecoder<kBits>::MinifloatTableDecoder;

  [[nodiscard]] F32 value(Chunk chunk, int k, WithoutZero::Zero /*zero*/) const {
    return this->table.pair(this->table(quad_codes<kBits>(chunk, k / 2)), 2 * (k % 2));
  }
};

inline void multiply_fused_bf16(const Weights& weights, const Slab& slab, Rows rows) {
  StepTerms terms[kFusedSlabCols / kChunkCols];
  read_terms(weights, slab, terms);
  const auto multiply = [&](const auto& decoder) {
    multiply_fused<Bf16Math>(weights, slab, rows, terms, decoder);
  };
  switch (weights.format().bits) {
    case 4: return multiply(NibblePairDecoder(weights));
    case 6: return multiply(MinifloatPairDecoder<6>(weights));
    default: return multiply(MinifloatPairDecoder<8>(weights));
  }
}

}  // namespace nybble::cpu::NYBBLE_PATH
