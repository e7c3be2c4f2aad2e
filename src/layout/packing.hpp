#pragma once

#include <cstddef>
#include <span>

#include "layout/tile_order.hpp"
#include "nybble/context.hpp"
#include "nybble/quantized_matrix.hpp"

namespace nybble {

/// Writes every byte of `buffer`, which is host memory of the `PackedLayout`'s size.
void pack_matrix(const QuantizedMatrix& matrix, const TileOrder& order, std::span<std::byte> buffer,
                 const Context& context);

/// The exact inverse.
QuantizedMatrix unpack_matrix(const MatrixSpec& spec, const TileOrder& order,
                              std::span<const std::byte> buffer, const Context& context);

}  // namespace nybble
