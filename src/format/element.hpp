#pragma once

// What each small float and each stored field means, by its definition. The reference rests on
// this file, so kernels decode by their own means. They share only its rounding.

#include <algorithm>
#include <bit>
#include <cassert>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

#include "nybble/format.hpp"
#include "nybble/view.hpp"
#include "support/grid.hpp"

namespace nybble {

/// A sign bit, an exponent and a mantissa.
struct Minifloat {
  enum class Specials : std::uint8_t { none, top_code_is_nan, ieee };

  int exponent_bits;
  int mantissa_bits;
  Specials specials;

  [[nodiscard]] constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] constexpr unsigned sign_bit() const {
    return 1U << (exponent_bits + mantissa_bits);
  }
  [[nodiscard]] constexpr unsigned largest_code() const {
    if (specials == Specials::ieee) return sign_bit() - (1U << mantissa_bits) - 1;
    return sign_bit() - (specials == Specials::none ? 1 : 2);
  }

  [[nodiscard]] constexpr float largest() const {
    const unsigned mantissa = largest_code() & ((1U << mantissa_bits) - 1);
    return static_cast<float>(mantissa + (1U << mantissa_bits)) *
           power_of_two(static_cast<int>(largest_code() >> mantissa_bits) - bias() - mantissa_bits);
  }

  [[nodiscard]] float decode(unsigned code) const {
    const unsigned magnitude = code & (sign_bit() - 1);
    const int exponent = static_cast<int>(magnitude >> mantissa_bits);
    const unsigned mantissa = magnitude & ((1U << mantissa_bits) - 1);
    const unsigned significand = exponent == 0 ? mantissa : mantissa + (1U << mantissa_bits);
    float value = static_cast<float>(significand) *
                  power_of_two((exponent == 0 ? 1 : exponent) - bias() - mantissa_bits);
    if (magnitude > largest_code()) {
      const bool infinite = specials == Specials::ieee && mantissa == 0;
      value = infinite ? std::numeric_limits<float>::infinity()
                       : std::numeric_limits<float>::quiet_NaN();
    }
    return (code & sign_bit()) != 0 ? -value : value;
  }

  /// The code of the nearest value, ties to even. A result above `largest_code` is an overflow.
  [[nodiscard]] constexpr unsigned round_magnitude(float value) const {
    const std::int32_t magnitude =
        std::min(bits(value) & 0x7FFFFFFF, bits(power_of_two(bias() + 2)));
    const float pivot = pivot_of(magnitude);
    const std::int32_t binades = (bits(pivot) - bits(pivot_of(0))) >> (23 - mantissa_bits);
    return binades + (bits(std::bit_cast<float>(magnitude) + pivot) - bits(pivot));
  }

  /// The value nearest to `magnitude`, which lies between 0 and the largest value.
  [[nodiscard]] constexpr float nearest(float magnitude) const {
    const float pivot = pivot_of(bits(magnitude));
    return (magnitude + pivot) - pivot;
  }

  /// The code of the finite value nearest to `value`, which is not NaN.
  [[nodiscard]] constexpr unsigned encode_saturating(float value) const {
    return std::min(round_magnitude(value), largest_code()) | (bits(value) < 0 ? sign_bit() : 0);
  }

 private:
  // Magnitudes are compared as integers, which vectorizes whatever the floating-point options.
  static constexpr std::int32_t bits(float value) { return std::bit_cast<std::int32_t>(value); }

  /// A float whose last place is this type's step at `magnitude`: adding it has the FPU round.
  [[nodiscard]] constexpr float pivot_of(std::int32_t magnitude) const {
    const std::int32_t binade = std::max(magnitude & 0x7F800000, bits(power_of_two(1 - bias())));
    return std::bit_cast<float>(binade + ((23 - mantissa_bits) << 23));
  }

  static constexpr float power_of_two(int exponent) {
    return std::bit_cast<float>(static_cast<std::uint32_t>(exponent + 127) << 23);
  }
};

inline constexpr Minifloat kE2M1{2, 1, Minifloat::Specials::none};
inline constexpr Minifloat kE2M3{2, 3, Minifloat::Specials::none};
inline constexpr Minifloat kE3M2{3, 2, Minifloat::Specials::none};
inline constexpr Minifloat kE4M3{4, 3, Minifloat::Specials::top_code_is_nan};
inline constexpr Minifloat kE5M2{5, 2, Minifloat::Specials::ieee};
inline constexpr Minifloat kF16{5, 10, Minifloat::Specials::ieee};

/// The small float behind a code, or null for integers and tables.
constexpr const Minifloat* minifloat_of(Code code) {
  switch (code) {
    case Code::e2m1: return &kE2M1;
    case Code::e2m3: return &kE2M3;
    case Code::e3m2: return &kE3M2;
    case Code::e4m3: return &kE4M3;
    case Code::e5m2: return &kE5M2;
    default: return nullptr;
  }
}

inline float decode_e8m0(std::uint8_t code) {
  return code == 255 ? std::numeric_limits<float>::quiet_NaN() : std::ldexp(1.0F, code - 127);
}

/// bitsandbytes rounds to f32 after the product, and again after the sum.
inline float nested_scale(float entry, float scale, float offset) {
  return (entry * scale) + offset;
}

inline float decode_bf16(std::uint16_t code) {
  return std::bit_cast<float>(std::uint32_t{code} << 16);
}

inline std::uint16_t encode_bf16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

inline std::uint16_t encode_f16(float value) {
  constexpr unsigned kInfinity = 0x7C00;
  if (std::isnan(value)) return 0x7E00;
  const unsigned magnitude = kF16.round_magnitude(value);
  return static_cast<std::uint16_t>((magnitude < kInfinity ? magnitude : kInfinity) |
                                    (std::signbit(value) ? kF16.sign_bit() : 0));
}

inline float load_float(const void* array, DType dtype, std::int64_t index) {
  if (dtype == DType::f32) return load<float>(array, index);
  const auto code = load<std::uint16_t>(array, index);
  return dtype == DType::f16 ? kF16.decode(code) : decode_bf16(code);
}

inline void store_float(void* array, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::f32) {
    store(array, index, value);
  } else {
    store(array, index, dtype == DType::f16 ? encode_f16(value) : encode_bf16(value));
  }
}

constexpr bool is_float(Scale scale) {
  return scale == Scale::f32 || scale == Scale::f16 || scale == Scale::bf16;
}

/// The type of a float scale.
constexpr DType dtype_of(Scale scale) {
  assert(is_float(scale));
  if (scale == Scale::f32) return DType::f32;
  return scale == Scale::f16 ? DType::f16 : DType::bf16;
}

constexpr Scale scale_of(DType dtype) {
  if (dtype == DType::f32) return Scale::f32;
  return dtype == DType::f16 ? Scale::f16 : Scale::bf16;
}

/// Field `index` of a stream of fields of up to 8 bits, low bits first.
inline unsigned read_field(std::span<const std::uint8_t> stream, int bits, std::int64_t index) {
  const std::int64_t byte = index * bits / 8;
  const int shift = static_cast<int>(index * bits % 8);
  unsigned window = stream[byte];
  if (shift + bits > 8) window |= unsigned{stream[byte + 1]} << 8;
  return (window >> shift) & ((1U << bits) - 1);
}

}  // namespace nybble
