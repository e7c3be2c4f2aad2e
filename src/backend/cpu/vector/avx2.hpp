#pragma once

#define NYBBLE_LANES 8
#include "backend/cpu/vector/basics.hpp"

namespace nybble::cpu::NYBBLE_PATH {

inline constexpr TileLimits kFusedTile = {.rows = 4, .accumulators = 4};
inline constexpr TileLimits kDecodedTile = {.rows = 6, .accumulators = 12};

inline F32 mul_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

/// With the intrinsic, GCC moves sums between registers until it runs out of them.
inline F32 accumulate(F32 a, F32 b, F32 sum) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

inline U32 permute(U32 source, U32 index) {
  return as<U32>(_mm256_permutevar8x32_epi32(as<__m256i>(source), as<__m256i>(index)));
}

inline U32 look_up_bytes(const std::uint8_t* table, U32 bytes) {
  const __m256i entries = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return as<U32>(_mm256_shuffle_epi8(entries, as<__m256i>(bytes)));
}

/// Applies one order of 16 bytes to both halves of the vector.
inline U32 shuffle_bytes(U32 source, __m128i order) {
  return as<U32>(_mm256_shuffle_epi8(as<__m256i>(source), _mm256_broadcastsi128_si256(order)));
}

/// Byte b of lane l becomes byte l of lane b, within each four lanes.
inline U32 transpose_bytes(U32 lanes) {
  return shuffle_bytes(lanes, _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
}

inline U32 order_halves(U32 pairs) {
  const U32 sorted =
      shuffle_bytes(pairs, _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  return as<U32>(_mm256_permute4x64_epi64(as<__m256i>(sorted), 0b11'01'10'00));
}

inline __m128i half_of(U32 lanes, int half) {
  const auto both = as<__m256i>(lanes);
  return half == 0 ? _mm256_castsi256_si128(both) : _mm256_extracti128_si256(both, 1);
}

inline U16 signed_byte_times_128(U16 pairs, int byte) {
  const __m256i factors = _mm256_set1_epi16(static_cast<std::int16_t>(128 << (8 * byte)));
  return as<U16>(_mm256_maddubs_epi16(factors, as<__m256i>(pairs)));
}

inline U32 read_u8(const void* from) { return as<U32>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
inline I32 read_i8(const void* from) { return as<I32>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
inline Halves read_i8_halves(const void* from) {
  return as<Halves>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
}
inline U32 read_u16(const void* from) {
  return as<U32>(_mm256_cvtepu16_epi32(read<__m128i>(from)));
}
inline void write_u8(void* to, U32 lanes) {
  const U32 bytes = transpose_bytes(lanes);
  store(to, 0, bytes[0]);
  store(to, 1, bytes[4]);
}
inline void write_u16(void* to, U32 lanes) { write(to, half_of(order_halves(lanes), 0)); }

inline F32 from_f16(U32 ordered, int half) { return _mm256_cvtph_ps(half_of(ordered, half)); }
inline F32 read_f16(const void* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
inline void write_f16(void* to, F32 values) {
  write(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

/// Looks up each of a float's four bytes and interleaves them: a permute reaches only 8 floats.
class FloatTable {
 public:
  static constexpr bool kBeatsConversion = false;

  explicit FloatTable(const float* values) {
    const U32 order = {0, 4, 1, 5, 2, 6, 3, 7};
    const auto low = as<__m256i>(permute(transpose_bytes(read<U32>(values)), order));
    const auto high = as<__m256i>(permute(transpose_bytes(read<U32>(values + 8)), order));
    const __m256i even = _mm256_unpacklo_epi64(low, high);
    const __m256i odd = _mm256_unpackhi_epi64(low, high);
    write(planes_[0], _mm256_castsi256_si128(even));
    write(planes_[1], _mm256_castsi256_si128(odd));
    write(planes_[2], _mm256_extracti128_si256(even, 1));
    write(planes_[3], _mm256_extracti128_si256(odd, 1));
  }

  [[nodiscard]] F32 operator()(U32 words, int byte, int nibble) const {
    const U32 index = (transpose_bytes(words) >> (4 * nibble)) & 0x0F0F0F0FU;
    const auto half = [&](int plane) {
      const auto low = as<__m256i>(look_up_bytes(planes_[plane], index));
      const auto high = as<__m256i>(look_up_bytes(planes_[plane + 1], index));
      return byte < 2 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high);
    };
    return as<F32>(byte % 2 == 0 ? _mm256_unpacklo_epi16(half(0), half(2))
                                 : _mm256_unpackhi_epi16(half(0), half(2)));
  }

 private:
  std::uint8_t planes_[4][kCodeTableSize];
};

}  // namespace nybble::cpu::NYBBLE_PATH
