#pragma once

#define NYBBLE_LANES 4
#include "backend/cpu/vector/basics.hpp"

namespace nybble::cpu::NYBBLE_PATH {

inline constexpr TileLimits kFusedTile = {.rows = 4, .accumulators = 6};
inline constexpr TileLimits kDecodedTile = {.rows = 5, .accumulators = 20};

inline F32 mul_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
inline F32 accumulate(F32 a, F32 b, F32 sum) { return mul_add(a, b, sum); }

/// For each lane, the numbers of the four bytes of element `index`.
inline uint8x16_t byte_numbers(U32 index) {
  return as<uint8x16_t>((index * 0x04040404U) + 0x03020100U);
}

inline U32 permute(U32 source, U32 index) {
  return as<U32>(vqtbl1q_u8(as<uint8x16_t>(source), byte_numbers(index)));
}

inline U32 look_up_bytes(const std::uint8_t* table, U32 bytes) {
  return as<U32>(vqtbl1q_u8(vld1q_u8(table), as<uint8x16_t>(bytes)));
}

inline U32 read_u8(const void* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<std::uint32_t>(from)))));
}
inline Halves read_i8_halves(const void* from) {
  return as<Halves>(vget_low_s16(vmovl_s8(vcreate_s8(load<std::uint32_t>(from)))));
}
inline I32 read_i8(const void* from) { return vmovl_s16(as<int16x4_t>(read_i8_halves(from))); }
inline U32 read_u16(const void* from) { return vmovl_u16(read<uint16x4_t>(from)); }
inline void write_u8(void* to, U32 lanes) {
  const uint16x4_t narrow = vmovn_u32(lanes);
  store(to, 0, as<uint32x2_t>(vmovn_u16(vcombine_u16(narrow, narrow)))[0]);
}
inline void write_u16(void* to, U32 lanes) { write(to, vmovn_u32(lanes)); }

inline U32 order_halves(U32 pairs) { return pairs; }
inline F32 from_f16(U32 pairs, int half) {
  return vcvt_f32_f16(as<float16x4_t>(half == 0 ? vmovn_u32(pairs) : vshrn_n_u32(pairs, 16)));
}
inline F32 read_f16(const void* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
inline void write_f16(void* to, F32 values) { write(to, vcvt_f16_f32(values)); }

class FloatTable {
 public:
  static constexpr bool kBeatsConversion = false;

  explicit FloatTable(const float* values) : values_(read<uint8x16x4_t>(values)) {}

  [[nodiscard]] F32 operator()(U32 words, int byte, int nibble) const {
    const U32 index = (words >> ((8 * byte) + (4 * nibble))) & 15;
    return as<F32>(vqtbl4q_u8(values_, byte_numbers(index)));
  }

 private:
  uint8x16x4_t values_;
};

}  // namespace nybble::cpu::NYBBLE_PATH
