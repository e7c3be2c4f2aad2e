#pragma once

// The block-scaled `mma.sync` of sm_120: its forms, and where it finds its operands.
//
//     sums[16, 8] += (A[16, depth] * A's scales) x (B[8, depth] * B's scales)^T

#include <algorithm>
#include <array>
#include <optional>

#include "nybble/format.hpp"

namespace nybble::cuda {

/// Where a warp holds an element of an operand.
struct Holder {
  int lane;
  int reg;
};

struct SumPlace {
  int row;
  int column;
};

struct ScaledInstruction {
  Code a;
  Code b;
  Scale scale;

  [[nodiscard]] constexpr int bits() const { return a == Code::e2m1 ? 4 : 8; }
  [[nodiscard]] constexpr int depth() const { return 256 / bits(); }
  [[nodiscard]] constexpr int group() const { return scale == Scale::e4m3 ? 16 : 32; }
  /// The scales that a row has, in the low bytes of a register.
  [[nodiscard]] constexpr int scales() const { return depth() / group(); }
  /// Neighbours along k, the first in the low bits.
  [[nodiscard]] constexpr int register_codes() const { return 32 / bits(); }

  [[nodiscard]] constexpr Holder b_holder(int column, int k) const {
    return {(4 * column) + (k / register_codes() % 4), k / (depth() / 2)};
  }
  [[nodiscard]] constexpr Holder a_holder(int row, int k) const {
    const Holder half = b_holder(row % 8, k);
    return {half.lane, (2 * half.reg) + (row / 8)};
  }
  static constexpr int a_scale_lane(int row) { return (4 * (row % 8)) + (row / 8); }
  static constexpr int b_scale_lane(int column) { return 4 * column; }
  static constexpr SumPlace sum_place(int lane, int reg) {
    return {(lane / 4) + (reg / 2 * 8), (lane % 4 * 2) + (reg % 2)};
  }

  bool operator==(const ScaledInstruction&) const = default;
};

inline constexpr std::array<ScaledInstruction, 6> kScaledInstructions = {{
    {Code::e2m1, Code::e2m1, Scale::e4m3},
    {Code::e2m1, Code::e2m1, Scale::e8m0},
    {Code::e4m3, Code::e4m3, Scale::e8m0},
    {Code::e4m3, Code::e5m2, Scale::e8m0},
    {Code::e5m2, Code::e4m3, Scale::e8m0},
    {Code::e5m2, Code::e5m2, Scale::e8m0},
}};

/// The index of the form that multiplies two formats. Unless both are FP4, the instruction wants a
/// byte for each code and is no quicker for short ones, so those go as e4m3, which holds them all.
constexpr std::optional<int> scaled_instruction_for(const Format& a, const Format& b) {
  const auto code_of = [&](const Format& format) {
    if (format.code == Code::e5m2 || (a.bits == 4 && b.bits == 4)) return format.code;
    return Code::e4m3;
  };
  const ScaledInstruction wanted{code_of(a), code_of(b), a.scale};
  const auto fits = [&](const Format& format) {
    return format.code != Code::integer && !format.has_code_table() &&
           format.scale == wanted.scale && format.group == wanted.group();
  };
  const auto* found = std::ranges::find(kScaledInstructions, wanted);
  if (!fits(a) || !fits(b) || found == kScaledInstructions.end()) return std::nullopt;
  return static_cast<int>(found - kScaledInstructions.begin());
}

}  // namespace nybble::cuda
