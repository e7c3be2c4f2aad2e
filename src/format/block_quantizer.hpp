#pragma once

// Rounds a group of floats to small-float codes and one scale, by the rule `cutlass` or `torchao`.
// Each step is that library's own f32 operation, in its order, so that the bits agree. All is
// constexpr, so that device code can call it.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "format/element.hpp"
#include "nybble/scaled_view.hpp"

namespace nybble {

/// Compared as integers, magnitudes are in order, and infinities and NaNs are the largest.
constexpr std::uint32_t magnitude_bits(float value) {
  return std::bit_cast<std::uint32_t>(value) & 0x7FFFFFFFU;
}
inline constexpr std::uint32_t kInfinityBits = 0x7F800000U;

struct BlockScale {
  std::uint32_t bits;  ///< As it is stored: a byte, or an f32.
  float multiplier;    ///< Takes a value to its code's. 0 for a group that is not finite.
};

class BlockQuantizer {
 public:
  /// On the host. The result may be copied to a device.
  constexpr BlockQuantizer(const Format& format, ScaleRule rule, bool global_divides)
      : codes_(*minifloat_of(format.code)),
        top_(codes_.largest()),
        scale_(format.scale),
        torchao_(rule == ScaleRule::torchao),
        divides_(global_divides) {}

  /// `largest` is the greatest `magnitude_bits` of the group.
  [[nodiscard]] constexpr BlockScale fit(std::uint32_t largest, float global) const {
    if (largest >= kInfinityBits) return {not_a_number(), 0};
    const auto magnitude = std::bit_cast<float>(largest);
    const float gain = divides_ ? global : 1 / global;
    if (!torchao_) {
      const Rounded scale = rounded(magnitude * (gain * (1 / top_)));
      return {scale.bits, scale.value == 0 ? largest_float() : finite(gain * (1 / scale.value))};
    }
    if (scale_ == Scale::e8m0) {
      const int bits = std::clamp(exponent(magnitude * gain) - exponent(top_) + 127, 0, 254);
      return {static_cast<std::uint32_t>(bits), finite(gain / power_of_two(std::max(bits, 1)))};
    }
    const float wanted = divides_ ? magnitude / top_ * global : magnitude / top_ / global;
    const Rounded scale = rounded(std::max(wanted, scale_ == Scale::e4m3 ? 0x1p-6F : 0x1p-126F));
    return {scale.bits, finite(gain / scale.value)};
  }

  [[nodiscard]] constexpr unsigned code(float value, BlockScale scale) const {
    const unsigned nearest = codes_.encode_saturating(value * scale.multiplier);
    return scale.multiplier != 0 ? nearest : 0;
  }

  /// The global factor that takes `largest`, which is finite, to the top code at the top e4m3
  /// scale.
  [[nodiscard]] constexpr float global_scale(std::uint32_t largest) const {
    if (largest == 0) return 1;
    return std::max(std::bit_cast<float>(largest) / (top_ * e4m3_.largest()), 0x1p-126F);
  }

 private:
  struct Rounded {
    std::uint32_t bits;
    float value;
  };

  static constexpr float largest_float() { return std::numeric_limits<float>::max(); }
  static constexpr float finite(float value) { return std::min(value, largest_float()); }
  static constexpr int exponent(float value) {
    return static_cast<int>(magnitude_bits(value) >> 23);
  }
  static constexpr float power_of_two(int e8m0) {
    return e8m0 == 0 ? 0x1p-127F : std::bit_cast<float>(e8m0 << 23);
  }

  [[nodiscard]] constexpr std::uint32_t not_a_number() const {
    if (scale_ == Scale::f32) return 0x7FC00000U;
    return scale_ == Scale::e8m0 ? 0xFF : 0x7F;
  }

  /// E8M0 rounds up, and E4M3 to nearest. All saturate.
  [[nodiscard]] constexpr Rounded rounded(float wanted) const {
    if (scale_ == Scale::f32) return {magnitude_bits(finite(wanted)), finite(wanted)};
    if (scale_ == Scale::e4m3) {
      return {e4m3_.encode_saturating(wanted), e4m3_.nearest(std::min(wanted, e4m3_.largest()))};
    }
    const std::uint32_t up = std::min((magnitude_bits(wanted) + 0x7FFFFFU) >> 23, 254U);
    const std::uint32_t bits = wanted <= power_of_two(0) ? 0 : up;
    return {bits, power_of_two(static_cast<int>(bits))};
  }

  Minifloat codes_;
  Minifloat e4m3_ = kE4M3;  // Device code cannot refer to the host's constant.
  float top_;
  Scale scale_;
  bool torchao_;
  bool divides_;
};

}  // namespace nybble
