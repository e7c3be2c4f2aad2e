#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "format/fields.hpp"
#include "nybble/quantized_matrix.hpp"

namespace nybble {

/// The planes of the canonical form that grow with both N and K. Unused ones are empty.
struct FieldPlanes {
  Fields codes{};
  Fields scales{};
  Fields offsets{};
  Fields block_scales{};
  Fields block_mins{};
};

/// A quantized matrix whose bulk is left where and as it lies, for a device to pack from.
struct FieldMatrix {
  MatrixSpec spec;
  FieldPlanes fields;
  Planes tables;  ///< The other planes, in host memory.
  /// If not empty, the fields are still in W's order of columns, and stored group g has the scale
  /// and offset of their group `source_groups[g]`.
  std::span<const std::int32_t> source_groups{};
  std::shared_ptr<const void> owner{};  ///< Of the tables and groups, if they need one.
};

}  // namespace nybble
