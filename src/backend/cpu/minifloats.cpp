#include "backend/cpu/minifloats.hpp"

#include <bit>
#include <limits>

namespace nybble::cpu {
namespace {

/// A code's bits, moved to their place in an f32, read as the value times a power of two. The top
/// `specials` magnitudes are NaN, or first an infinity if there are several.
constexpr CodeValues values_of(int exponent_bits, int mantissa_bits, unsigned specials) {
  const unsigned sign = 1U << (exponent_bits + mantissa_bits);
  const auto gain = std::bit_cast<float>((255U - (1U << (exponent_bits - 1))) << 23);
  CodeValues values{};
  for (unsigned code = 0; code < sign; ++code) {
    float value = std::bit_cast<float>(code << (23 - mantissa_bits)) * gain;
    if (code + specials >= sign) value = std::numeric_limits<float>::quiet_NaN();
    if (code + specials == sign && specials > 1) value = std::numeric_limits<float>::infinity();
    values[code] = value;
    values[code + sign] = -value;
  }
  return values;
}

constexpr Bf16Bytes bytes_of(const CodeValues& values) {
  Bf16Bytes bytes{};
  for (std::size_t code = 0; code < bytes.low.size(); ++code) {
    const auto bits = std::bit_cast<std::uint32_t>(values[code]);
    bytes.low[code] = static_cast<std::uint8_t>(bits >> 16);
    bytes.high[code] = static_cast<std::uint8_t>(bits >> 24);
  }
  return bytes;
}

// In the order of `Code`.
constexpr std::array kValues = {values_of(2, 1, 0), values_of(2, 3, 0), values_of(3, 2, 0),
                                values_of(4, 3, 1), values_of(5, 2, 4)};
constexpr auto kBytes = [] {
  std::array<Bf16Bytes, kValues.size()> tables{};
  for (std::size_t i = 0; i < tables.size(); ++i) tables[i] = bytes_of(kValues[i]);
  return tables;
}();

int index_of(Code code) { return static_cast<int>(code) - static_cast<int>(Code::e2m1); }

}  // namespace

const CodeValues& code_values(Code code) { return kValues.at(index_of(code)); }
const Bf16Bytes& bf16_bytes(Code code) { return kBytes.at(index_of(code)); }

}  // namespace nybble::cpu
