#pragma once

// From a panel's codes to vectors, following tile_map.hpp. A decoder has one or both of
//
//     U32 quad(chunk, quad)      four columns in each lane, as unsigned bytes of `kBits` bits
//     F32 value(chunk, k, zero)  column k of the chunk, less its group's zero
//
// The loops call them with constant `quad` and `k`, and the compiler shares what is common.

namespace nybble::cpu::NYBBLE_PATH {

/// Sixteen columns of a panel.
struct Chunk {
  const std::byte* slab;
  std::size_t index;
};

constexpr std::uint32_t each_byte(std::uint32_t byte) { return 0x01010101U * byte; }

template <int kBits>
U32 chunk_word(Chunk chunk, int word) {
  const std::size_t first = (chunk.index * (kBits / 2)) + (kBits % 2 * (chunk.index / 2));
  return read<U32>(chunk.slab + ((first + word) * kVectorBytes));
}

/// The word of the low plane that holds a quad, and the bit at which it starts in each byte.
template <int kBits>
U32 low_plane(Chunk chunk, int quad) {
  return chunk_word<kBits>(chunk, quad * low_plane_bits(kBits) / 8);
}
constexpr int low_plane_shift(int bits, int quad) { return quad * low_plane_bits(bits) % 8; }

/// A quad's codes, one in each byte.
template <int kBits>
U32 quad_codes(Chunk chunk, int quad) {
  constexpr int kLow = low_plane_bits(kBits);
  const U32 low = low_plane<kBits>(chunk, quad) >> low_plane_shift(kBits, quad);
  const U32 masked = low & each_byte((1U << kLow) - 1);
  if constexpr (kLow == kBits) return masked;

  const auto high_plane = [&](U32 word, int at) {
    const U32 moved = at < kLow ? word << (kLow - at) : word >> (at - kLow);
    return moved & each_byte((1U << kBits) - (1U << kLow));
  };
  if constexpr (kBits == 6) return masked | high_plane(chunk_word<kBits>(chunk, 2), 2 * quad);
  const U32 shared = chunk_word<kBits>({chunk.slab, chunk.index / 2 * 2}, kBits - 1);
  return masked | high_plane(shared >> (chunk.index % 2 == 0 ? 0 : kChunkQuads), quad);
}

/// The `kBits` bits from bit `at` of each lane, less an integer. Exact, and with no conversion:
/// beside the right exponent, the bits already are the float 2^(23 - at) + code.
template <int kBits>
F32 field_less(U32 lanes, int at, F32 zero) {
  const U32 half = at < 16 ? lanes : lanes >> 16;
  const std::uint32_t field = ((1U << kBits) - 1) << (at % 16);
  const std::uint32_t exponent = (127U + 23 - (at % 16)) << 23;
  // AVX-512 does the AND and the OR at once. Elsewhere a half's fields share one OR.
  const U32 bits =
      kLanes == 16 ? (half & field) | exponent : (half | 0xFFFF0000U) & (field | exponent);
  return as<F32>(bits) - (zero + as<float>(exponent));
}

/// The E4M3 in the high byte of each 16 bits, as an f16 of 2^-8 times its value.
inline U32 e4m3_to_f16(U32 high_bytes) {
  const U32 halves = as<U32>(as<I16>(high_bytes) >> 1) & 0xBF80BF80U;
  // Only NaN, which has all bits set, carries into the exponent's top bit.
  return halves | ((halves + 0x00800080U) & 0x40004000U);
}

template <int kWidth>
struct IntegerDecoder {
  static constexpr int kBits = kWidth;
  /// What `value` must still be multiplied by.
  static constexpr float kUnit = 1;

  explicit IntegerDecoder(const Weights& /*weights*/) {}
  static U32 quad(Chunk chunk, int quad) { return quad_codes<kBits>(chunk, quad); }
  static F32 value(Chunk chunk, int k, F32 zero) {
    const int index = k / kQuadCols;
    const int at = 8 * (k % kQuadCols);
    if constexpr (kBits != low_plane_bits(kBits))
      return field_less<8>(quad(chunk, index), at, zero);
    return field_less<kBits>(low_plane<kBits>(chunk, index), at + low_plane_shift(kBits, index),
                             zero);
  }
};

/// 4-bit codes that stand for integers of `kWidth` bits, in units of `Weights::unit`.
template <int kWidth>
struct ByteTableDecoder {
  static constexpr int kBits = kWidth;
  static constexpr float kUnit = 1;
  const std::uint8_t* table;

  explicit ByteTableDecoder(const Weights& weights) : table(weights.bytes.data()) {}
  [[nodiscard]] U32 quad(Chunk chunk, int quad) const {
    return look_up_bytes(table, quad_codes<4>(chunk, quad));
  }
  [[nodiscard]] F32 value(Chunk chunk, int k, F32 zero) const {
    return field_less<8>(quad(chunk, k / kQuadCols), 8 * (k % kQuadCols), zero);
  }
};

struct FloatTableDecoder {
  static constexpr float kUnit = 1;
  FloatTable table;

  explicit FloatTableDecoder(const Weights& weights) : table(weights.values.data()) {}
  [[nodiscard]] F32 value(Chunk chunk, int k, F32 /*zero*/) const {
    return table(chunk_word<4>(chunk, k / 8), k % kQuadCols, k / kQuadCols % 2);
  }
};

/// Goes through f16, whose conversion takes subnormals at full speed.
template <Code kCode>
struct MinifloatDecoder {
  static constexpr int kBits = kCode == Code::e2m3 || kCode == Code::e3m2 ? 6 : 8;
  static constexpr int kExponentBits = 2 + static_cast<int>(kCode) - static_cast<int>(Code::e2m3);
  /// Makes up for f16's larger bias.
  static constexpr float kUnit = 1 << (16 - (1 << (kExponentBits - 1)));

  explicit MinifloatDecoder(const Weights& /*weights*/) {}
  static F32 value(Chunk chunk, int k, F32 /*zero*/) {
    const U32 codes = quad_codes<kBits>(chunk, k / kQuadCols);
    const U32 at_top = codes << ((k % 2 == 0 ? 16 : 8) - kBits);
    return from_f16(to_f16(at_top), k % kQuadCols / 2);
  }

 private:
  static U32 to_f16(U32 at_top) {
    if constexpr (kCode == Code::e4m3) return e4m3_to_f16(at_top);
    constexpr int kGap = 5 - kExponentBits;
    constexpr std::uint32_t kKept = 0x8000U | (((1U << (kBits - 1)) - 1) << (16 - kBits - kGap));
    return as<U32>(as<I16>(at_top) >> kGap) & (kKept * 0x10001U);
  }
};

template <class Body>
void with_integer_decoder(const Weights& weights, const Body& body) {
  switch (weights.format().bits) {
    case 2: return body(IntegerDecoder<2>(weights));
    case 3: return body(IntegerDecoder<3>(weights));
    case 4: return body(IntegerDecoder<4>(weights));
    case 5: return body(IntegerDecoder<5>(weights));
    case 6: return body(IntegerDecoder<6>(weights));
    default: return body(IntegerDecoder<8>(weights));
  }
}

/// Calls `body(decoder)` with a decoder that has `quad`.
template <class Body>
void with_byte_decoder(const Weights& weights, const Body& body) {
  switch (weights.format().code) {
    case Code::e2m1: return body(ByteTableDecoder<5>(weights));
    case Code::iq4: return body(ByteTableDecoder<8>(weights));
    default: return with_integer_decoder(weights, body);
  }
}

inline bool floats_come_from_bytes(const Weights& weights) {
  const Code code = weights.format().code;
  return !FloatTable::kBeatsConversion && (code == Code::e2m1 || code == Code::iq4);
}

/// Calls `body(decoder)` with a decoder that has `value`.
template <class Body>
void with_float_decoder(const Weights& weights, const Body& body) {
  if constexpr (!FloatTable::kBeatsConversion) {
    if (floats_come_from_bytes(weights)) return body(ByteTableDecoder<8>(weights));
  }
  switch (weights.format().code) {
    case Code::integer:
      if (kLanes == 16 && weights.format().bits == 4 && !weights.has_zeros) break;
      return with_integer_decoder(weights, body);
    case Code::e2m3: return body(MinifloatDecoder<Code::e2m3>(weights));
    case Code::e3m2: return body(MinifloatDecoder<Code::e3m2>(weights));
    case Code::e4m3: return body(MinifloatDecoder<Code::e4m3>(weights));
    case Code::e5m2: return body(MinifloatDecoder<Code::e5m2>(weights));
    default: break;
  }
  body(FloatTableDecoder(weights));
}

/// What the scales must be multiplied by, for `with_float_decoder`.
inline float float_unit(const Weights& weights) {
  return floats_come_from_bytes(weights) ? weights.unit : 1;
}

}  // namespace nybble::cpu::NYBBLE_PATH
