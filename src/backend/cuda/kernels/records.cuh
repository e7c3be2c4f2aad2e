#pragma once

// Turns every kind of stored scale and offset into f32, for a lane's two rows.

#include <cstdint>

#include "backend/cuda/arguments.hpp"
#include "backend/cuda/kernels/ptx.cuh"
#include "backend/cuda/schemes.hpp"

namespace nybble::cuda {

NYBBLE_DEVICE float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
NYBBLE_DEVICE float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }

/// A panel's records from `Weights::window_at(first_tile)` on.
struct Window {
  const std::byte* start;
  int first_tile;
};

/// One group's record, as seen by the lane that has rows `row` and `row + 1`.
template <Scheme kScheme, TermKinds kKnown = kScheme.term_kinds()>
class Record {
 public:
  NYBBLE_DEVICE Record(const Weights& b, Window window, int tile, int step, int row)
      : b_(b),
        group_(b.group_at((tile * kTileSteps) + step)),
        row_(row),
        pair_(row % kTile.rows / 2) {
    if constexpr (kScheme.has_fixed_records()) {
      record_ = window.start +
                (b.group_at(((tile - window.first_tile) * kTileSteps) + step) * b.record.bytes);
    } else {
      const int first = b.group_at(window.first_tile * kTileSteps);
      const int index = group_ - (first >> b.record.block_shift << b.record.block_shift);
      header_ = window.start + b.record.header_at(index);
      record_ = window.start + b.record.record_at(index);
    }
  }

  [[nodiscard]] NYBBLE_DEVICE float2 scales() const {
    if constexpr ((kKnown.scales & kFloatScales) != 0) {
      if (is<kFloatScales>()) return floats(record_);
    }
    const unsigned bytes = read<std::uint16_t>(record_ + (2 * pair_));
    if (is<kinds(Scale::e4m3)>()) return from_e4m3(bytes);
    if (is<kinds(Scale::e8m0)>()) return {from_e8m0(bytes & 0xFF), from_e8m0(bytes >> 8)};
    if (is<kinds(Scale::nested)>())
      return {nested(bytes & 0xFF, row_), nested(bytes >> 8, row_ + 1)};
    const unsigned steps = is<kinds(Scale::block_uint4)>() ? bytes & 0x0F0F : bytes;
    return halves(header_) * float2{static_cast<float>(static_cast<std::int8_t>(steps)),
                                    static_cast<float>(static_cast<std::int8_t>(steps >> 8))};
  }

  /// Z of both rows, where it is a whole number.
  [[nodiscard]] NYBBLE_DEVICE uint2 whole_zeros() const {
    constexpr unsigned kMiddle = 1U << (kScheme.bits - 1);
    if (!has<Offset::zero_point>()) return {kMiddle, kMiddle};
    if constexpr (kScheme.bits <= 4) {
      const unsigned both = read<std::uint8_t>(offsets() + pair_);
      return {both & 15, both >> 4};
    } else {
      const unsigned both = read<std::uint16_t>(offsets() + (2 * pair_));
      return {both & 0xFF, both >> 8};
    }
  }

  struct Offsets {
    float2 zero;
    float2 bias;
  };

  [[nodiscard]] NYBBLE_DEVICE Offsets zeros_and_biases() const {
    if constexpr (kScheme.code != Code::integer) return {};
    if (has<Offset::float_zero>()) return {floats(offsets()), {}};
    if (has<Offset::bias>()) return {{}, floats(offsets())};
    if (has<Offset::block_min>()) {
      const bool shares_byte = is<kinds(Scale::block_uint4)>();
      const unsigned bytes = read<std::uint16_t>((shares_byte ? record_ : offsets()) + (2 * pair_));
      const unsigned steps = shares_byte ? (bytes >> 4) & 0x0F0F : bytes;
      return {{},
              halves(header_ + (2 * kTile.rows)) *
                  float2{-static_cast<float>(steps & 0xFF), -static_cast<float>(steps >> 8)}};
    }
    const uint2 zeros = whole_zeros();
    return {{static_cast<float>(zeros.x), static_cast<float>(zeros.y)}, {}};
  }

 private:
  // Both are settled when compiling if `kKnown` leaves no choice.
  template <unsigned kKinds>
  [[nodiscard]] NYBBLE_DEVICE bool is() const {
    return (kKnown.scales & kKinds) != 0 &&
           ((kKnown.scales & ~kKinds) == 0 || (kinds(b_.scale) & kKinds) != 0);
  }
  template <Offset kKind>
  [[nodiscard]] NYBBLE_DEVICE bool has() const {
    constexpr unsigned kOnly = kinds(kKind);
    return (kKnown.offsets & kOnly) != 0 && (kKnown.offsets == kOnly || b_.offset == kKind);
  }

  [[nodiscard]] NYBBLE_DEVICE const std::byte* offsets() const {
    return record_ + b_.record.scale_bytes;
  }
  [[nodiscard]] NYBBLE_DEVICE float2 halves(const std::byte* array) const {
    return __half22float2(read<__half2>(array + (4 * pair_)));
  }
  [[nodiscard]] NYBBLE_DEVICE float2 floats(const std::byte* array) const {
    const FloatPair& layout = b_.floats;
    const std::byte* pair = array + (pair_ << layout.size_shift);
    const std::uint32_t even = permute_bytes(read<std::uint32_t>(pair), layout.even_bytes);
    const std::uint32_t odd =
        permute_bytes(read<std::uint32_t>(pair + layout.odd_word), layout.odd_bytes);
    const auto widen = [&](std::uint32_t bits) {
      return layout.is_f16 != 0 ? __high2float(bits_as<__half2>(bits)) : __uint_as_float(bits);
    };
    return {widen(even), widen(odd)};
  }

  static NYBBLE_DEVICE float2 from_e4m3(unsigned bytes) {
#if __CUDA_ARCH__ >= 890
    std::uint32_t both = 0;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(static_cast<std::uint16_t>(bytes)));
    return __half22float2(bits_as<__half2>(both));
#else
    // As f16 these bits are 2^-8 of the value, subnormals included.
    const std::uint32_t spread = __byte_perm(bytes, 0, 0x1404);
    return __half22float2(bits_as<__half2>((spread & 0x80008000) | ((spread & 0x7F007F00) >> 1))) *
           256.0F;
#endif
  }
  static NYBBLE_DEVICE float from_e8m0(unsigned byte) {
    return __uint_as_float(max(byte << 23, 1U << 22));  // 0 stands for a subnormal.
  }
  [[nodiscard]] NYBBLE_DEVICE float nested(unsigned byte, int row) const {
    if (group_ >= b_.groups) return 0;  // Padding, whose byte of zero would stand for more.
    const std::int64_t run = ((std::int64_t{row} * b_.groups) + group_) / kNestedRun;
    return fmaf(b_.nested_table[byte], b_.nested_scales[run], *b_.nested_offset);
  }

  const Weights& b_;
  int group_;
  int row_;
  int pair_;
  const std::byte* header_ = nullptr;
  const std::byte* record_ = nullptr;
};

template <TermKinds kKinds>
struct Known {};

/// Calls `body` with the narrowest `Known` kinds that hold for `b`. One branch then settles what
/// every record would otherwise ask again.
template <Scheme kScheme, std::size_t kIndex = 0, class Body>
NYBBLE_DEVICE void with_term_kinds(const Weights& b, Body body) {
  constexpr bool kTakesAny = kScheme.scales == kAnyKind || kScheme.offsets == kAnyKind;
  if constexpr (kTakesAny && kIndex < kScheme.usual_kinds().size()) {
    constexpr TermKinds kUsual = kScheme.usual_kinds()[kIndex];
    if constexpr (kUsual != TermKinds{}) {
      if ((kinds(b.scale) & kUsual.scales) != 0 && (kinds(b.offset) & kUsual.offsets) != 0)
        return body(Known<kUsual>{});
    }
    with_term_kinds<kScheme, kIndex + 1>(b, body);
  } else {
    body(Known<kScheme.term_kinds()>{});
  }
}

/// The `RowRange`s of a lane's two rows.
struct PairRange {
  float2 gain;
  float2 factor;

  PairRange() = default;
  NYBBLE_DEVICE explicit PairRange(const RowRange* pair) {
    const float4 both = *reinterpret_cast<const float4*>(pair);
    gain = {both.x, both.z};
    factor = {both.y, both.w};
  }
};

/// The first of the two rows that this lane has in a strip.
NYBBLE_DEVICE int lane_row(int strip_row) { return strip_row + (lane_index() / 4 * 2); }

}  // namespace nybble::cuda
