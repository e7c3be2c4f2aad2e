#pragma once

// Checks on the memory that a caller names.

#include <cstdint>
#include <string_view>

#include "nybble/scaled_view.hpp"
#include "nybble/view.hpp"

namespace nybble {

/// Rows of bytes, equally far apart.
struct Region {
  std::uintptr_t start = 0;
  std::int64_t rows = 0;
  std::uintptr_t width = 0;
  std::uintptr_t pitch = 0;
};

/// Throws unless a matrix may have this size.
void check_size(std::string_view name, std::int64_t rows, std::int64_t cols);
void check_shape(std::string_view name, std::int64_t rows, std::int64_t cols,
                 std::int64_t expected_rows, std::int64_t expected_cols, std::string_view meaning);

/// Throws if the pointer is null or misaligned.
void check_pointer(std::string_view name, const void* data, int element_size);

enum class Access : std::uint8_t { read, write };

/// Check the pointers and the stride of a matrix that has rows. Rows that are read may overlap.
Region checked_region(std::string_view name, MatrixView matrix, Access access);
Region checked_region(std::string_view name, const ScaledView& matrix, Access access);
Region scales_region(const ScaledView& matrix);

/// Exact for equal pitches, as when both are column ranges of one array. Regions with different
/// pitches count as overlapping if their spans of memory do.
bool overlap(Region first, Region second);

}  // namespace nybble
