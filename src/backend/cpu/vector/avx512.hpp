#pragma once

#define NYBBLE_LANES 16
#include "backend/cpu/vector/basics.hpp"

namespace nybble::cpu::NYBBLE_PATH {

inline constexpr TileLimits kFusedTile = {.rows = 6, .accumulators = 8};
inline constexpr TileLimits kDecodedTile = {.rows = 6, .accumulators = 24};

inline F32 mul_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

/// With the intrinsic, GCC moves sums between registers until it runs out of them.
inline F32 accumulate(F32 a, F32 b, F32 sum) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

inline U32 permute(U32 source, U32 index) {
  return as<U32>(_mm512_permutexvar_epi32(as<__m512i>(index), as<__m512i>(source)));
}
inline F32 gather(const std::byte* floats, U32 index) {
  return _mm512_i32gather_ps(as<__m512i>(index), floats, 4);
}

inline U32 look_up_bytes(const std::uint8_t* table, U32 bytes) {
  const __m512i entries = _mm512_broadcast_i32x4(read<__m128i>(table));
  return as<U32>(_mm512_shuffle_epi8(entries, as<__m512i>(bytes)));
}

inline U16 signed_byte_times_128(U16 pairs, int byte) {
  const __m512i factors = _mm512_set1_epi16(static_cast<std::int16_t>(128 << (8 * byte)));
  return as<U16>(_mm512_maddubs_epi16(factors, as<__m512i>(pairs)));
}

inline U32 read_u8(const void* from) { return as<U32>(_mm512_cvtepu8_epi32(read<__m128i>(from))); }
inline I32 read_i8(const void* from) { return as<I32>(_mm512_cvtepi8_epi32(read<__m128i>(from))); }
inline Halves read_i8_halves(const void* from) {
  return as<Halves>(_mm256_cvtepi8_epi16(read<__m128i>(from)));
}
inline U32 read_u16(const void* from) {
  return as<U32>(_mm512_cvtepu16_epi32(read<__m256i>(from)));
}
inline void write_u8(void* to, U32 lanes) { write(to, _mm512_cvtepi32_epi8(as<__m512i>(lanes))); }
inline void write_u16(void* to, U32 lanes) { write(to, _mm512_cvtepi32_epi16(as<__m512i>(lanes))); }

inline U32 order_halves(U32 pairs) {
  const I16 order = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                     1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  return as<U32>(_mm512_permutexvar_epi16(as<__m512i>(order), as<__m512i>(pairs)));
}
inline F32 from_f16(U32 ordered, int half) {
  const auto both = as<__m512i>(ordered);
  const __m256i halves =
      half == 0 ? _mm512_castsi512_si256(both) : _mm512_extracti64x4_epi64(both, 1);
  // By way of memory, which spares the port for shuffles.
  F32 floats;
  asm("vcvtph2ps %1, %0" : "=v"(floats) : "m"(halves));
  return floats;
}
inline F32 read_f16(const void* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
inline void write_f16(void* to, F32 values) {
  write(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

class FloatTable {
 public:
  static constexpr bool kBeatsConversion = true;

  explicit FloatTable(const float* values) : values_(read<F32>(values)) {}

  /// The permute ignores all but an index's low four bits.
  [[nodiscard]] F32 operator()(U32 words, int byte, int nibble) const {
    return _mm512_permutexvar_ps(as<__m512i>(words >> ((8 * byte) + (4 * nibble))), values_);
  }

 private:
  F32 values_;
};

}  // namespace nybble::cpu::NYBBLE_PATH
