#pragma once

// Reads codes out of a tile. The shifts and masks are derived from `FragmentMap` when compiling.

#include <array>
#include <cstdint>

#include "backend/cuda/fragment_map.hpp"
#include "backend/cuda/kernels/ptx.cuh"

namespace nybble::cuda {

/// Where each bit of a code is wanted.
struct Placement {
  int shift;      ///< Of the code as a whole,
  int sign = -1;  ///< except its top bit, if this names a place for it.

  [[nodiscard]] constexpr int of(int bit, int bits) const {
    return bit == bits - 1 && sign >= 0 ? sign : shift + bit;
  }
};

/// Bits that one shift of one word brings to their place.
struct BitMove {
  int word;
  int left_shift;
  std::uint32_t mask;
};

/// The move that brings `bit` of a slot. Its mask is 0 if a lower bit's move has brought it.
constexpr BitMove move_for(FragmentMap map, int slot, int bit, Placement placement) {
  const auto alone = [=](int which) {
    const int from = map.bit_of(slot, which);
    const int to = placement.of(which, map.bits());
    return BitMove{from / 32, to - (from % 32), 1U << to};
  };
  BitMove move = alone(bit);
  for (int other = 0; other < map.bits(); ++other) {
    if (alone(other).word != move.word || alone(other).left_shift != move.left_shift) continue;
    if (other < bit) return {0, 0, 0};
    move.mask |= alone(other).mask;
  }
  return move;
}

/// A lane's codes for four steps.
template <FragmentMap kMap>
class Run {
 public:
  Run() = default;
  /// Run `index` of a strip in a tile.
  NYBBLE_DEVICE Run(const std::byte* tile, int strip, int index) {
    const std::byte* start = tile + (((strip * kStripRuns) + index) * kLanes * kMap.bits() * 4);
    load<0, kMap.low_words()>(start);
    load<kMap.low_words(), kMap.bits() - kMap.low_words()>(start);
  }

  /// The code in one slot, placed, and ORed into `rest`. With `kBoth`, the next slot's code too,
  /// 16 bits higher.
  template <int kSlot, Placement kPlacement, bool kBoth>
  [[nodiscard]] NYBBLE_DEVICE std::uint32_t gather(std::uint32_t rest) const {
    unrolled<kMap.bits()>([&](auto bit) {
      constexpr BitMove kMove = move_for(kMap, kSlot, decltype(bit)::value, kPlacement);
      if constexpr (kMove.mask != 0) {
        constexpr int kLeft = kMove.left_shift > 0 ? kMove.left_shift : 0;
        constexpr int kRight = kLeft - kMove.left_shift;
        rest =
            and_or(words_[kMove.word] << kLeft >> kRight, kMove.mask * (kBoth ? 0x10001 : 1), rest);
      }
    });
    return rest;
  }

  [[nodiscard]] NYBBLE_DEVICE std::uint32_t word(int index) const { return words_[index]; }

 private:
  template <int kFirst, int kWords>
  NYBBLE_DEVICE void load(const std::byte* start) {
    if constexpr (kWords > 0) {
      using Vector =
          std::conditional_t<kWords == 4, uint4, std::conditional_t<kWords == 2, uint2, uint1>>;
      const auto vector = read<Vector>(start + (((kFirst * kLanes) + (lane_index() * kWords)) * 4));
      memcpy(&words_[kFirst], &vector, sizeof vector);
    }
  }

  std::uint32_t words_[kMap.code_bits];
};

/// The fields of a small float.
struct FloatFields {
  int exponent;
  int mantissa;

  [[nodiscard]] constexpr int bias() const { return (1 << (exponent - 1)) - 1; }
};

constexpr FloatFields fields_of(Code code) {
  switch (code) {
    case Code::e2m1: return {2, 1};
    case Code::e2m3: return {2, 3};
    case Code::e3m2: return {3, 2};
    case Code::e4m3: return {4, 3};
    default: return {5, 2};
  }
}

constexpr FloatFields fields_of(DType type) {
  return type == DType::f16 ? FloatFields{5, 10} : FloatFields{8, 7};
}

constexpr float power_of_two(int exponent) {
  float value = 1;
  for (; exponent > 0; --exponent) value *= 2;
  for (; exponent < 0; ++exponent) value /= 2;
  return value;
}

}  // namespace nybble::cuda
