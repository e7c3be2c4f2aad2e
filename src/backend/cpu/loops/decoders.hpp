#pragma once

// From a panel's codes to vectors, following tile_map.hpp. A decoder has one or both of
//
//     U32 quad(chunk, quad)      four columns in each lane, as unsigned bytes of `kBits` bits
//     F32 value(chunk, k, zero)  column k of the chunk, less its group's zero
//
// `zero` is what `Decoder::Zero` makes of that zero, and `column(i)` is the order of k that keeps
// the fewest registers alive. One with `kIsLight` needs so few that a tile may be twice as large.
// The loops call them with constant `quad` and `k`, and the compiler shares what is common.

namespace nybble::cpu::NYBBLE_PATH {

/// Sixteen columns of a panel.
struct Chunk {
  const std::byte* slab;
  int panel;
  std::size_t index;
};

constexpr std::uint32_t each_byte(std::uint32_t byte) { return 0x01010101U * byte; }

template <int kBits>
U32 chunk_word(Chunk chunk, int word) {
  const std::size_t first = (chunk.index * (kBits / 2)) + (kBits % 2 * (chunk.index / 2));
  return read<U32>(chunk.slab + ((((first + word) * kStripPanels) + chunk.panel) * kVectorBytes));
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
  const U32 shared = chunk_word<kBits>({chunk.slab, chunk.panel, chunk.index / 2 * 2}, kBits - 1);
  return masked | high_plane(shared >> (chunk.index % 2 == 0 ? 0 : kChunkQuads), quad);
}

/// AVX-512 does an AND and an OR at once. Elsewhere the OR also covers a half's other fields.
inline constexpr bool kMasksEach = kLanes == 16;

/// Turns fields of `kBits` bits into floats, less an integer. Exact, and with no conversion: beside
/// the right exponent, the bits of a 16-bit half already are a constant plus the code.
template <int kBits>
class Fields {
 public:
  /// What each of a half's fields reads as when it holds the integer.
  class Zero {
   public:
    Zero() = default;
    explicit Zero(F32 zero) {
      unroll<kKept>(
          [&](int i) { kept_[i] = kMasksEach ? zero : zero + as<float>(frame(i * kBits)); });
    }
    [[nodiscard]] F32 at(int shift) const {
      return kMasksEach ? kept_[0] + as<float>(frame(shift)) : kept_[shift / kBits];
    }

   private:
    /// With 32 registers the compiler does best if it may choose which sums to keep.
    static constexpr int kKept = kMasksEach ? 1 : 16 / kBits;
    F32 kept_[kKept];
  };

  /// The mask is opaque, or the compiler gives each field an AND of its own.
  Fields() : low_half_(opaque(0xFFFFU) + U32{}) {}

  /// The field at bit `at` of each lane.
  [[nodiscard]] F32 less(U32 lanes, int at, const Zero& zero) const {
    const int shift = at % 16;
    const U32 half = at < 16 ? lanes & low_half_ : lanes >> 16;
    const U32 kept = kMasksEach ? (lanes >> (at - shift)) & field(shift) : half;
    return as<F32>(kept | frame(shift)) - zero.at(shift);
  }

 private:
  static constexpr std::uint32_t field(int shift) { return ((1U << kBits) - 1) << shift; }
  static constexpr std::uint32_t frame(int shift) {
    return ((127U + 23 - shift) << 23) | (kMasksEach ? 0 : 0xFFFFU & ~field(shift));
  }

  U32 low_half_;
};

/// For decoders whose codes have no zero.
struct WithoutZero {
  struct Zero {
    Zero() = default;
    explicit Zero(F32 /*zero*/) {}
  };
  static constexpr int column(int i) { return i; }
};

/// From E4M3s that were sign-extended to 16 bits and shifted left by 7, to f16s of 2^-8 times
/// their value.
template <class Vector>
Vector e4m3_to_f16(Vector shifted) {
  // The exponent's top bit is now a copy of the sign. Only NaN, with all bits set, carries into it.
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

template <int kWidth>
struct IntegerDecoder {
  static constexpr int kBits = kWidth;
  /// What `value` must still be multiplied by.
  static constexpr float kUnit = 1;
  /// Codes of one plane become floats where they lie, and the others once they are bytes.
  static constexpr int kFieldBits = kBits == low_plane_bits(kBits) ? kBits : 8;
  using Zero = Fields<kFieldBits>::Zero;
  Fields<kFieldBits> fields;

  explicit IntegerDecoder(const Weights& /*weights*/) {}
  static U32 quad(Chunk chunk, int quad) { return quad_codes<kBits>(chunk, quad); }
  static constexpr int column(int i) {
    constexpr int kQuads = kMasksEach ? 1 : 8 / kFieldBits;  // That share a masked half.
    return (((i / (kQuadCols * kQuads) * kQuads) + (i % kQuads)) * kQuadCols) +
           (i / kQuads % kQuadCols);
  }
  [[nodiscard]] F32 value(Chunk chunk, int k, const Zero& zero) const {
    const int index = k / kQuadCols;
    const int at = 8 * (k % kQuadCols);
    if constexpr (kBits != kFieldBits) return fields.less(quad(chunk, index), at, zero);
    return fields.less(low_plane<kBits>(chunk, index), at + low_plane_shift(kBits, index), zero);
  }
};

/// 4-bit codes that stand for integers of `kWidth` bits, in units of `Weights::unit`.
template <int kWidth>
struct ByteTableDecoder {
  static constexpr int kBits = kWidth;
  static constexpr float kUnit = 1;
  using Zero = Fields<8>::Zero;
  std::array<std::uint8_t, kCodeTableSize> table;
  Fields<8> fields;

  explicit ByteTableDecoder(const Weights& weights) : table(weights.bytes) {}
  [[nodiscard]] U32 quad(Chunk chunk, int quad) const {
    return look_up_bytes(table.data(), quad_codes<4>(chunk, quad));
  }
  static constexpr int column(int i) { return i; }
  [[nodiscard]] F32 value(Chunk chunk, int k, const Zero& zero) const {
    return fields.less(quad(chunk, k / kQuadCols), 8 * (k % kQuadCols), zero);
  }
};

struct FloatTableDecoder : WithoutZero {
  static constexpr bool kIsLight = true;
  static constexpr float kUnit = 1;
  FloatTable table;

  explicit FloatTableDecoder(const Weights& weights) : table(weights.values.data()) {}
  [[nodiscard]] F32 value(Chunk chunk, int k, Zero /*zero*/) const {
    return table(chunk_word<4>(chunk, k / 8), k % kQuadCols, k / kQuadCols % 2);
  }
};

/// Goes through f16, whose conversion takes subnormals at full speed.
template <Code kCode>
struct MinifloatDecoder : WithoutZero {
  static constexpr int kBits = kCode == Code::e2m3 || kCode == Code::e3m2 ? 6 : 8;
  static constexpr int kExponentBits = 2 + static_cast<int>(kCode) - static_cast<int>(Code::e2m3);
  /// Makes up for f16's larger bias.
  static constexpr float kUnit = 1 << (16 - (1 << (kExponentBits - 1)));

  explicit MinifloatDecoder(const Weights& /*weights*/) {}
  static F32 value(Chunk chunk, int k, Zero /*zero*/) {
    const auto pairs = as<U16>(order_halves(quad_codes<kBits>(chunk, k / kQuadCols)));
    return from_f16(as<U32>(to_f16(pairs, k % 2)), k % kQuadCols / 2);
  }

 private:
  static U16 to_f16(U16 pairs, int byte) {
    if constexpr (kCode == Code::e4m3) return e4m3_to_f16(signed_byte_times_128(pairs, byte));
    constexpr int kGap = 5 - kExponentBits;
    constexpr std::uint16_t kKept = 0x8000U | (((1U << (kBits - 1)) - 1) << (16 - kBits - kGap));
    const U16 at_top = pairs << ((byte == 0 ? 16 : 8) - kBits);
    return as<U16>(as<I16>(at_top) >> kGap) & kKept;
  }
};

#ifdef NYBBLE_BF16_TABLES
template <int kBits>
struct MinifloatTableDecoder : WithoutZero {
  static constexpr float kUnit = 1;
  ByteTable<kBits> table;

  explicit MinifloatTableDecoder(const Weights& weights)
      : table(bf16_bytes(weights.format().code)) {}
  [[nodiscard]] F32 value(Chunk chunk, int k, Zero /*zero*/) const {
    return table.single(table(quad_codes<kBits>(chunk, k / kQuadCols)), k % kQuadCols);
  }
};

template <Code kCode>
using AnyMinifloatDecoder = MinifloatTableDecoder<MinifloatDecoder<kCode>::kBits>;
#else
template <Code kCode>
using AnyMinifloatDecoder = MinifloatDecoder<kCode>;
#endif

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
    case Code::e2m3: return body(AnyMinifloatDecoder<Code::e2m3>(weights));
    case Code::e3m2: return body(AnyMinifloatDecoder<Code::e3m2>(weights));
    case Code::e4m3: return body(AnyMinifloatDecoder<Code::e4m3>(weights));
    case Code::e5m2: return body(AnyMinifloatDecoder<Code::e5m2>(weights));
    default: break;
  }
  body(FloatTableDecoder(weights));
}

}  // namespace nybble::cpu::NYBBLE_PATH
