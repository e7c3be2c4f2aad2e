#pragma once

// Block-scaled operands, on their way into the loops and out of them.

#include <cstddef>
#include <cstdint>

#include "backend/cpu/row_kernels.hpp"
#include "layout/tile_order.hpp"

namespace nybble::cpu {

/// Writes a row's values, but for the global scale.
void decode_row(const ScaledView& matrix, std::int64_t row, float* to);

/// Packs all of B but its global scale, as `spec_of` describes it. Allocates nothing.
void pack_scaled(const ScaledView& matrix, const TileOrder& order, std::byte* to,
                 const Context& context);

/// Zeroes the scales that a swizzle adds to fill its tiles.
void clear_swizzle_padding(const MutableScaledView& matrix);

void quantize_rows(const RowKernels& kernels, MatrixView from, const MutableScaledView& to,
                   ScaleRule rule, const Context& context);

float global_scale_of(const RowKernels& kernels, MatrixView matrix, const Format& format,
                      const Context& context);

}  // namespace nybble::cpu
