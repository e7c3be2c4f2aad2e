#pragma once

// What the kernels take that pack a matrix.

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/weight_image.hpp"
#include "format/field_matrix.hpp"

namespace nybble::cuda {

inline constexpr int kTileRuns = kTile.rows * kTile.cols / kRunSlots;
inline constexpr int kRecordWarps = 16;

/// Some panels of an image whose tables are in place, and whose row ranges are zero.
struct ImagePacking {
  ImageLayout layout;
  std::byte* image;
  double table_bound;  ///< What the unit table was divided by.
  /// For each bit of a run, its slot times 8 plus its place in the code.
  std::array<std::uint8_t, std::size_t{kRunSlots} * 8> origins;

  int first_row = 0;  ///< Of the first panel. The fields' rows count from there.
  FieldPlanes fields{};
  const std::int32_t* source_groups = nullptr;  ///< As `FieldMatrix` has them.
};

/// A block of `kTileRuns` threads for each tile.
const void* tile_packing_entry();
/// After that, a block of `kRecordWarps` for each panel.
const void* record_packing_entry();

}  // namespace nybble::cuda
