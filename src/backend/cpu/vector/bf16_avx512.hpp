#pragma once

// Pairs of bf16 in each lane, as both `vdpbf16ps` and AMX take them. Subnormals count as 0.

namespace nybble::cpu::NYBBLE_PATH {

struct Bf16Math {
  static constexpr int kLaneCols = 2;

  /// `join` cuts a float's low half off, far more cheaply than `vcvtne2ps2bf16` rounds. This factor
  /// makes up for the mean loss, and is below one step, so what bf16 holds stays exact. The error
  /// is at most 0.72 steps, and in root mean square 6% above that of rounding to nearest.
  static constexpr float kGain = 1 + 0x1.7p-9F;

  static F32 join(const F32* columns) {
    const U32 high_to_low = (4 * (lane_numbers() % 4) * 0x0101) + 0x0302;
    return as<F32>(_mm512_mask_shuffle_epi8(as<__m512i>(columns[1]), 0x3333333333333333,
                                            as<__m512i>(columns[0]), as<__m512i>(high_to_low)));
  }
  static F32 mul_add(F32 w, F32 x, F32 sum) {
    // With the intrinsic, GCC moves sums between registers.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
  }
};

}  // namespace nybble::cpu::NYBBLE_PATH
