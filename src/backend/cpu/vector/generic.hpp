#pragma once

// The layer for any processor, and the definition of what a layer provides.

#define NYBBLE_LANES 4
#include "backend/cpu/vector/basics.hpp"

namespace nybble::cpu::NYBBLE_PATH {

/// For the float loops: where decoding needs the other registers, and where it is done already.
inline constexpr TileLimits kFusedTile = {.rows = 1, .accumulators = 2};
inline constexpr TileLimits kDecodedTile = {.rows = 4, .accumulators = 8};

/// a * b + c, fused or not.
inline F32 mul_add(F32 a, F32 b, F32 c) { return (a * b) + c; }
/// The same, for a sum that stays in its register throughout a loop.
inline F32 accumulate(F32 a, F32 b, F32 sum) { return mul_add(a, b, sum); }

/// Lane i of the result is lane `index[i]` of the source.
inline U32 permute(U32 source, U32 index) {
  return each_lane<U32>([&](int i) { return source[index[i]]; });
}

// Between lanes and `kLanes` narrower integers in memory. Writing keeps the low bits.
inline U32 read_u8(const void* from) {
  return each_lane<U32>([&](int i) { return load<std::uint8_t>(from, i); });
}
inline I32 read_i8(const void* from) {
  return each_lane<I32>([&](int i) { return int{load<std::int8_t>(from, i)}; });
}
inline Halves read_i8_halves(const void* from) {
  return each_lane<Halves>([&](int i) { return int{load<std::int8_t>(from, i)}; });
}
inline U32 read_u16(const void* from) {
  return each_lane<U32>([&](int i) { return load<std::uint16_t>(from, i); });
}
inline void write_u16(void* to, U32 lanes) {
  unroll<kLanes>([&](int i) { store(to, i, static_cast<std::uint16_t>(lanes[i])); });
}

/// Moves the lanes' 16-bit halves to where `from_f16` takes them.
inline U32 order_halves(U32 pairs) { return pairs; }

/// The f16 that was in the low (0) or high (1) half of each lane, before `order_halves`.
inline F32 from_f16(U32 pairs, int half) {
  const U32 bits = half == 0 ? pairs << 16 : pairs & 0xFFFF0000U;
  const U32 shifted = (bits & 0x7FFF0000U) >> 3;
  const U32 exponent = shifted >> 23;
  const U32 normal = shifted + ((127U - 15) << 23);
  const U32 subnormal = as<U32>(to_float(shifted) * 0x1p-37F);
  const U32 finite = exponent == 0 ? subnormal : normal;
  return as<F32>((exponent == 31 ? shifted | 0x7F800000U : finite) | (bits & 0x80000000U));
}
inline F32 read_f16(const void* from) { return from_f16(read_u16(from), 0); }

/// Rounds to nearest even.
inline void write_f16(void* to, F32 values) {
  const U32 magnitude = as<U32>(values) & 0x7FFFFFFFU;
  // The last place of 0.5 is f16's smallest step, so the addition does the rounding.
  const U32 subnormal = as<U32>(as<F32>(magnitude) + 0.5F) - as<U32>(splat(0.5F));
  const U32 normal = (magnitude - ((127U - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  U32 bits = as<F32>(magnitude) < 0x1p-14F ? subnormal : normal;
  bits = bits < 0x7C00 ? bits : 0x7C00;
  bits = magnitude > 0x7F800000U ? 0x7E00 : bits;
  write_u16(to, bits | ((as<U32>(values) >> 16) & 0x8000));
}

/// Sixteen floats, looked up by one nibble of each lane.
class FloatTable {
 public:
  /// True if a look-up is the quickest way to a float even for codes that are integers.
  static constexpr bool kBeatsConversion = true;

  explicit FloatTable(const float* values) : values_(values) {}

  /// `nibble` is 0 for the low and 1 for the high bits of the lane's `byte`.
  [[nodiscard]] F32 operator()(U32 words, int byte, int nibble) const {
    const U32 index = (words >> ((8 * byte) + (4 * nibble))) & 15;
    return each_lane<F32>([&](int i) { return values_[index[i]]; });
  }

 private:
  const float* values_;
};

/// Replaces each byte, which is below 16, by that entry of a table.
inline U32 look_up_bytes(const std::uint8_t* table, U32 bytes) {
  auto each = as<std::array<std::uint8_t, kVectorBytes>>(bytes);
  for (std::uint8_t& byte : each) byte = table[byte];
  return as<U32>(each);
}

// A layer with int8 arithmetic also has `write_u8`, and this, for codes of `kBits` bits in steps
// that are multiples of `kMostChunks` chunks:
//
//     template <int kBits, int kMostChunks> class Dot {
//       static constexpr int kShift;    // Is taken off every code.
//       static constexpr int kChunks;   // The length of a run.
//       static constexpr bool kWidens;  // Whether a run's sum needs a register beside the total.
//       explicit Dot(I32 start);
//       void add(U32 codes, I32 activations, int quad);   // Four products in each lane.
//       I32 total() const;                                // Valid after a run's last quad.
//     };

}  // namespace nybble::cpu::NYBBLE_PATH
