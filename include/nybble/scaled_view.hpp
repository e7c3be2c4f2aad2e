#pragma once

// Block-scaled matrices as GPUs' libraries hold them: codes in one array, and scales in another.

#include <concepts>
#include <cstdint>
#include <optional>

#include "nybble/context.hpp"
#include "nybble/device.hpp"
#include "nybble/export.h"
#include "nybble/format.hpp"
#include "nybble/quantize.hpp"
#include "nybble/quantized_matrix.hpp"
#include "nybble/view.hpp"

namespace nybble {

enum class ScaleLayout : std::uint8_t {
  plain,     ///< Row-major: [rows / scale_rows, groups], both rounded up.
  swizzled,  ///< In tiles of 128 rows by 4 groups, as cuBLAS and torch take them. Bytes only.
};

/// What all of a matrix is multiplied, or divided, by.
struct GlobalScale {
  float value = 1;
  /// If set, takes the place of `value`, and is read from the device's memory when a kernel runs.
  const float* device_value = nullptr;
  bool divides = false;  ///< As CUTLASS's norm constant does.

  /// For code that runs on the device.
  [[nodiscard]] constexpr float read() const {
    return device_value != nullptr ? *device_value : value;
  }
};

/// X[r,c] = global * S[r, c / group] * V(q[r,c]), in memory on `device` that the caller owns.
///
/// The format has small-float codes and e4m3, e8m0 or f32 scales: nvfp4, the MX formats, fp8,
/// fp8-g128, fp8-block. A row's codes are a stream of bits, the first in the low bits of a byte.
/// E4M3 scales have no sign, as NVFP4 defines them.
template <class Void>
struct BasicScaledView {
  Format format;
  Void* codes = nullptr;
  Void* scales = nullptr;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t stride = row_bytes();  ///< Bytes from one row of codes to the next.
  ScaleLayout layout = ScaleLayout::plain;
  GlobalScale global{};
  Device device{};

  [[nodiscard]] constexpr std::int64_t row_bytes() const { return ((cols * format.bits) + 7) / 8; }
  [[nodiscard]] constexpr std::int64_t group_cols() const {
    return format.group != 0 ? format.group : cols;
  }
  /// Groups in a row. The last may be short.
  [[nodiscard]] constexpr std::int64_t groups() const {
    return format.group != 0 ? (cols + format.group - 1) / format.group : 1;
  }
  /// The length of `scales` in elements. The swizzle's padding is never read, and written as 0.
  [[nodiscard]] constexpr std::int64_t scale_count() const {
    if (layout == ScaleLayout::swizzled) return (rows + 127) / 128 * ((groups() + 3) / 4) * 512;
    return (rows + format.scale_rows - 1) / format.scale_rows * groups();
  }
  [[nodiscard]] constexpr std::int64_t scale_index(std::int64_t row, std::int64_t group) const {
    if (layout == ScaleLayout::plain) return (row / format.scale_rows * groups()) + group;
    const std::int64_t tile = (row / 128 * ((groups() + 3) / 4)) + (group / 4);
    return (tile * 512) + (row % 32 * 16) + (row % 128 / 32 * 4) + (group % 4);
  }

  template <std::same_as<const void> Const>
  // NOLINTNEXTLINE(google-explicit-constructor): adding const is implicit, as for a pointer.
  constexpr operator BasicScaledView<Const>() const {
    return {format, codes, scales, rows, cols, stride, layout, global, device};
  }
};
using ScaledView = BasicScaledView<const void>;
using MutableScaledView = BasicScaledView<void>;

/// Whether a `ScaledView` can hold the format.
NYBBLE_API bool is_block_scaled(const Format& format);

/// Copies a view of host memory into the canonical form, without loss.
NYBBLE_API QuantizedMatrix from_view(const ScaledView& view, const Context& context = {});
/// A view of the matrix's own memory, if it has such a format, one global scale and no permutation.
NYBBLE_API std::optional<ScaledView> view_of(const QuantizedMatrix& matrix);

/// Rounds floats that are on `to`'s device, in the stream's order, under `to`'s global scale. The
/// rule is `cutlass` or `torchao`, and every device gives the same bits. A group that holds a NaN
/// or an infinity gets the scale NaN. Each row has its own scales, so `scale_rows` must be 1.
NYBBLE_API void quantize_into(MatrixView from, const MutableScaledView& to,
                              ScaleRule rule = ScaleRule::cutlass, const Context& context = {});

/// Writes the global factor at which the largest finite magnitude of `matrix` just fits `format`,
/// whose scales are e4m3, or 1 if that magnitude is 0. Both are on `device`.
NYBBLE_API void find_global_scale(Device device, MatrixView matrix, const Format& format, float* to,
                                  const Context& context = {});

}  // namespace nybble
