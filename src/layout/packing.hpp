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

constexpr std::int64_t records_end(const PackedLayout& layout) {
  return layout.records + (layout.panels * layout.panel_record_bytes);
}

/// For a device that packs the rest itself. `tail` is zeroed, and stands for the buffer from
/// `records_end` on.
void pack_tables(const PackedLayout& layout, const Planes& planes, std::span<std::byte> tail);

/// The exact inverse of `pack_matrix`.
QuantizedMatrix unpack_matrix(const MatrixSpec& spec, const TileOrder& order,
                              std::span<const std::byte> buffer, const Context& context);

}  // namespace nybble
