#pragma once

// Look-ups in tables of bf16, by AVX-512 VBMI. On AMD's cores each permute is one operation.

#define NYBBLE_BF16_TABLES

namespace nybble::cpu::NYBBLE_PATH {

/// For the codes of a quad, one in each byte.
template <int kBits>
class ByteTable {
 public:
  struct Entries {
    __m512i low;
    __m512i high;
  };

  explicit ByteTable(const Bf16Bytes& table) {
    unroll<2>([&](int half) {
      low_[half] = read<__m512i>(&table.low[half * kVectorBytes]);
      high_[half] = read<__m512i>(&table.high[half * kVectorBytes]);
    });
  }

  /// The table has no room for a code's eighth bit, which is its sign.
  [[nodiscard]] Entries operator()(U32 codes) const {
    const auto index = as<__m512i>(codes);
    if constexpr (kBits == 6)
      return {_mm512_permutexvar_epi8(index, low_[0]), _mm512_permutexvar_epi8(index, high_[0])};
    return {_mm512_permutex2var_epi8(low_[0], index, low_[1]),
            _mm512_permutex2var_epi8(high_[0], index, high_[1]) | as<__m512i>(codes & 0x80808080U)};
  }

  /// The entry for one byte of each lane, as a float.
  static F32 single(Entries entries, int byte) {
    return as<F32>(_mm512_maskz_permutex2var_epi8(0xCCCCCCCCCCCCCCCC, entries.low,
                                                  sources(byte, byte), entries.high));
  }
  /// Those for two bytes, as a pair of bf16.
  static F32 pair(Entries entries, int first) {
    return as<F32>(_mm512_permutex2var_epi8(entries.low, sources(first, first + 1), entries.high));
  }

 private:
  static __m512i sources(unsigned low_half, unsigned high_half) {
    const unsigned in_first_lane = (0x101 * low_half) + (0x1010000 * high_half) + 0x40004000;
    return as<__m512i>((0x04040404 * lane_numbers()) + in_first_lane);
  }

  __m512i low_[2];
  __m512i high_[2];
};

class NibbleTable {
 public:
  /// The permute reads five bits of an index, so each entry stands twice.
  explicit NibbleTable(U32 bf16s)
      : entries_(_mm512_broadcast_i64x4(_mm512_cvtepi32_epi16(as<__m512i>(bf16s)))) {}

  /// The entries for the nibbles at bits `at` and `at + 8` of each lane, as a pair of bf16.
  [[nodiscard]] F32 pair(U32 words, unsigned at) const {
    const U32 starts = ((32 * (lane_numbers() % 2)) + at) * 0x10001 + 0x80000;
    const __m512i nibbles = _mm512_multishift_epi64_epi8(as<__m512i>(starts), as<__m512i>(words));
    return as<F32>(_mm512_permutexvar_epi16(nibbles, entries_));
  }

 private:
  __m512i entries_;
};

}  // namespace nybble::cpu::NYBBLE_PATH
