#pragma once

// Pairs of bf16 in each lane, as both `vdpbf16ps` and AMX take them. Subnormals count as 0.

namespace nybble::cpu::NYBBLE_PATH {

struct Bf16Math {
  static constexpr int kLaneCols = 2;

  static F32 join(const F32* columns) {
    const I16 order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                       8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const auto halves = as<__m512i>(_mm512_cvtne2ps_pbh(columns[1], columns[0]));
    return as<F32>(_mm512_permutexvar_epi16(as<__m512i>(order), halves));
  }
  static F32 mul_add(F32 w, F32 x, F32 sum) {
    return _mm512_dpbf16_ps(sum, as<__m512bh>(w), as<__m512bh>(x));
  }
};

}  // namespace nybble::cpu::NYBBLE_PATH
