#pragma once

// An operand of the block-scaled loop. That reads whole tiles of codes as wide as its
// instruction's, in rows aligned to 16 bytes, and swizzled scales. What comes otherwise is first
// restaged so.

#include <cstddef>
#include <cstdint>

#include "backend/cuda/addresses.hpp"
#include "backend/cuda/arguments.hpp"

namespace nybble::cuda {

/// As high as a tile of the scales' swizzle, which a stage therefore copies as it is.
inline constexpr ItemShape kScaledItem{128, 128};
inline constexpr int kScaledThreads = 256;
inline constexpr int kScaledSharedBytes = 99 * 1024;

/// How an operand is restaged, in codes of `bits`. The scales follow the codes.
constexpr MutableScaledView staged_shape(Format format, std::int64_t rows, std::int64_t cols,
                                         int bits) {
  if (format.bits != bits) format.code = Code::e4m3;
  format.bits = bits;
  format.scale_rows = 1;
  MutableScaledView staged{.format = format, .rows = rows, .cols = round_up(cols, kTile.cols)};
  staged.layout = ScaleLayout::swizzled;
  return staged;
}

constexpr std::int64_t staged_bytes(const MutableScaledView& staged) {
  return (staged.rows * staged.stride) + staged.scale_count();
}

struct ScaledOperand {
  ScaledView given;  ///< If `packed`, its codes and scales are those of a `PackedLayout`.
  bool packed;
  int bits;  ///< Of the instruction's codes.
  // Null for what is read where it is.
  void* staged_codes;
  void* staged_scales;

  [[nodiscard]] constexpr MutableScaledView staged() const {
    MutableScaledView view = staged_shape(given.format, given.rows, given.cols, bits);
    view.codes = staged_codes;
    view.scales = staged_scales;
    return view;
  }
};

NYBBLE_ANYWHERE bool has_usable_codes(const ScaledView& view, int bits) {
  return view.format.bits == bits && view.cols % kTile.cols == 0 && is_aligned(view.codes, 16) &&
         view.stride % 16 == 0;
}

NYBBLE_ANYWHERE bool has_usable_scales(const ScaledView& view) {
  return view.layout == ScaleLayout::swizzled && view.format.scale_rows == 1 &&
         view.cols % kTile.cols == 0 && is_aligned(view.scales, 16);
}

/// `room` has `staged_bytes`, unless all of the operand is usable.
NYBBLE_ANYWHERE ScaledOperand scaled_operand(const ScaledView& given, bool packed, int bits,
                                             std::byte* room) {
  const MutableScaledView shape = staged_shape(given.format, given.rows, given.cols, bits);
  return {given, packed, bits, packed || !has_usable_codes(given, bits) ? room : nullptr,
          packed || !has_usable_scales(given) ? room + (shape.rows * shape.stride) : nullptr};
}

/// What the block-scaled loop takes in place of `Operands`' A and B.
struct ScaledOperands {
  ScaledOperand a;
  ScaledOperand b;
  RowFactor row_factor;  ///< A packed B's.
  const float* row_factors;
  MutableScaledView d;  ///< Where the loop rounds D itself.
};

}  // namespace nybble::cuda
