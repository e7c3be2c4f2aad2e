#include "api/regions.hpp"

#include <limits>
#include <utility>

#include "support/fail.hpp"

namespace nybble {
namespace {

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

Region checked_rows(std::string_view name, const void* data, int element_size, std::int64_t rows,
                    std::int64_t cols, std::int64_t stride, Access access) {
  constexpr std::int64_t kMaxElements = std::numeric_limits<std::int64_t>::max() / 8;
  check_pointer(name, data, element_size);
  const std::int64_t least_stride = access == Access::write ? cols : 0;
  require(rows == 1 || (stride >= least_stride && stride <= kMaxElements / rows), name,
          " has a row stride of ", stride, "; expected at least ", least_stride,
          ", and rows within the address space");
  const auto size = static_cast<std::uintptr_t>(element_size);
  return {address(data), rows, cols * size, stride * size};
}

}  // namespace

void check_size(std::string_view name, std::int64_t rows, std::int64_t cols) {
  require(rows >= 0 && cols >= 1 && rows <= kMaxDimension && cols <= kMaxDimension, name, " is [",
          rows, ",", cols, "]; expected rows from 0, and columns from 1, to ", kMaxDimension);
}

void check_shape(std::string_view name, std::int64_t rows, std::int64_t cols,
                 std::int64_t expected_rows, std::int64_t expected_cols, std::string_view meaning) {
  require(rows == expected_rows && cols == expected_cols, name, " is [", rows, ",", cols,
          "]; expected ", meaning, " = [", expected_rows, ",", expected_cols, "]");
}

void check_pointer(std::string_view name, const void* data, int element_size) {
  require(data != nullptr, name, " is null");
  require(address(data) % element_size == 0, name, " is at ", data,
          "; expected an address aligned to its ", element_size, "-byte elements");
}

Region checked_region(std::string_view name, MatrixView matrix, Access access) {
  return checked_rows(name, matrix.data, size_of(matrix.dtype), matrix.rows, matrix.cols,
                      matrix.stride, access);
}

Region checked_region(std::string_view name, const ScaledView& matrix, Access access) {
  require(matrix.scales != nullptr && address(matrix.scales) % matrix.format.scale_bytes() == 0,
          "the scales of ", name, " are at ", matrix.scales, "; expected an address aligned to ",
          matrix.format.scale_bytes(), " byte(s)");
  return checked_rows(name, matrix.codes, 1, matrix.rows, matrix.row_bytes(), matrix.stride,
                      access);
}

Region scales_region(const ScaledView& matrix) {
  const auto bytes =
      static_cast<std::uintptr_t>(matrix.scale_count() * matrix.format.scale_bytes());
  return {address(matrix.scales), 1, bytes, 0};
}

bool overlap(Region first, Region second) {
  if (first.rows == 0 || second.rows == 0) return false;
  if (first.start > second.start) std::swap(first, second);
  const std::uintptr_t distance = second.start - first.start;
  const std::uintptr_t pitch = first.pitch;
  if (distance >= ((first.rows - 1) * pitch) + first.width) return false;
  if (pitch == 0 || pitch != second.pitch) return true;
  return distance % pitch < first.width || (distance % pitch) + second.width > pitch;
}

}  // namespace nybble
