#pragma once

// A packed matrix on CUDA: the common layout, then what lets kernels hold weights in 16 bits.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "backend/cuda/fragment_map.hpp"
#include "layout/packed_layout.hpp"

namespace nybble::cuda {

/// Scales may lie far outside f16's range. Kernels multiply a row's scales by `gain`, which brings
/// the largest into [1, 2), and its sums by `factor`, which undoes that and applies the row factor.
struct RowRange {
  float gain;
  float factor;
};

/// The gain of a row whose largest scale is given. A power of two costs no bits. But a row's only
/// scale is better divided out: rounding it would shift the whole row one way.
constexpr float gain_for(double largest, bool divides) {
  constexpr std::uint64_t kExponent = std::uint64_t{0x7FF} << 52;
  const double unit = std::clamp(largest, 0x1p-126, 0x1p127);
  const auto binade = std::bit_cast<double>(std::bit_cast<std::uint64_t>(unit) & kExponent);
  return static_cast<float>(1 / (divides ? unit : binade));
}

/// Groups of zeros are often given a scale of 1, far above the rest. They count only this much: so
/// far that the gain cannot take their scale beyond f32.
inline constexpr double kZeroGroupWeight = 0x1p-60;

struct ImageLayout {
  PackedLayout packed;
  std::int64_t row_ranges;  ///< A `RowRange` for each row of whole panels.
  std::int64_t unit_table;  ///< The code table, scaled by a power of two to at most 1.
  std::int64_t size;

  explicit constexpr ImageLayout(const MatrixSpec& spec)
      : packed(spec, kTile),
        row_ranges(packed.size),
        unit_table(row_ranges + (packed.padded_rows() * std::int64_t{sizeof(RowRange)})),
        size(unit_table + (spec.format.has_code_table() ? kCodeTableSize * 4 : 0)) {}
};

}  // namespace nybble::cuda
