#include "nybble/quantized_matrix.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "format/element.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"
#include "support/grid.hpp"

namespace nybble {
namespace {

/// Calls `visit(length, plane...)` for each plane, with its length in elements.
template <class Visit, class... AnyPlanes>
void for_each_plane(const MatrixSpec& spec, const Visit& visit, AnyPlanes&... planes) {
  const Format& format = spec.format;
  const std::int64_t groups = spec.rows * spec.groups();
  const std::int64_t blocks = spec.rows * spec.blocks();
  const bool nested = format.scale == Scale::nested;
  visit(spec.rows * spec.code_stride(), planes.codes...);
  visit(groups * format.scale_bytes(), planes.scales...);
  visit(groups * format.offset_bytes(), planes.offsets...);
  visit(blocks, planes.block_scales...);
  visit(format.offset == Offset::block_min ? blocks : 0, planes.block_mins...);
  visit(format.has_code_table() ? kCodeTableSize : 0, planes.code_table...);
  visit(nested ? kNestedTableSize : 0, planes.nested_table...);
  visit(nested ? ceil_div(groups, kNestedRun) : 0, planes.nested_scales...);
  visit(nested ? 1 : 0, planes.nested_offset...);
  visit(spec.row_factor != RowFactor::none ? spec.rows : 0, planes.row_factors...);
  visit(spec.permuted_cols, planes.permutation...);
}

template <class T>
std::size_t padded_bytes(std::int64_t length) {
  return round_up(length * sizeof(T), 64);
}

void check_permutation(const MatrixSpec& spec, const Planes& planes) {
  std::vector<bool> seen(spec.cols);
  const Grid codes(planes.codes, spec.rows);
  for (std::int64_t k = 0; k < spec.permuted_cols; ++k) {
    const std::int32_t col = planes.permutation[k];
    if (col == -1) {
      for (std::int64_t row = 0; row < spec.rows; ++row) {
        require(read_field(codes.row(row), spec.format.bits, k) == 0, "stored column ", k,
                " is padding, but its code in row ", row, " is not zero");
      }
      continue;
    }
    require(col >= 0 && col < spec.cols && !seen[col], "permutation[", k, "] is ", col,
            "; expected -1 or a column below ", spec.cols, " that no other entry names");
    seen[col] = true;
  }
  const auto missing = std::ranges::find(seen, false);
  require(missing == seen.end(), "the permutation leaves out column ", missing - seen.begin());
}

/// What kernels rely on, and a spec cannot say.
/// Kernels and checkpoints take the scales of a block's first row for all of it.
void check_shared_scales(const MatrixSpec& spec, const Planes& planes) {
  const Grid scales(planes.scales, spec.rows);
  const int height = spec.format.scale_rows;
  for (std::int64_t row = 0; row < spec.rows; ++row) {
    require(row % height == 0 || std::ranges::equal(scales.row(row), scales.row(row - 1)), "rows ",
            row - 1, " and ", row, " have different scales; expected each block of ", height,
            " rows to share them");
  }
}

void check_values(const MatrixSpec& spec, const Planes& planes) {
  const Format& format = spec.format;
  if (spec.permuted_cols != 0) check_permutation(spec, planes);
  if (format.scale_rows > 1 && is_float(format.scale)) check_shared_scales(spec, planes);
  if (format.offset == Offset::zero_point) {
    const int largest = std::ranges::max(planes.offsets);
    require(largest < (1 << format.bits), "a zero point is ", largest, "; expected less than ",
            1 << format.bits, " for ", format.bits, "-bit codes");
  }
  for (const float value : planes.code_table) {
    require(std::isfinite(value), "the code table holds ", value, "; expected finite values");
    require(format.code != Code::iq4 || (std::fabs(value) <= 127 && value == std::trunc(value)),
            "the iq4 code table holds ", value, "; expected integers from -127 to 127");
  }
}

}  // namespace

QuantizedMatrix::QuantizedMatrix(const MatrixSpec& spec,
                                 const std::function<void(const MutablePlanes&)>& fill)
    : spec_(spec) {
  spec.validate();
  MutablePlanes writable;
  std::size_t total = 0;
  for_each_plane(
      spec, [&]<class T>(std::int64_t length, std::span<T>&) { total += padded_bytes<T>(length); },
      writable);
  storage_ = Buffer(Device{}, total);
  auto* next = static_cast<std::byte*>(storage_.data());
  for_each_plane(
      spec,
      [&]<class T>(std::int64_t length, std::span<T>& plane, std::span<const T>& readable) {
        readable = plane = {reinterpret_cast<T*>(next), static_cast<std::size_t>(length)};
        next += padded_bytes<T>(length);
      },
      writable, planes_);
  fill(writable);
  check_values(spec, planes_);
}

std::size_t QuantizedMatrix::size() const {
  std::size_t total = 0;
  for_each_plane(spec_, [&](std::int64_t, auto plane) { total += plane.size_bytes(); }, planes_);
  return total;
}

bool QuantizedMatrix::operator==(const QuantizedMatrix& other) const {
  return spec_ == other.spec_ &&
         std::memcmp(storage_.data(), other.storage_.data(), storage_.size()) == 0;
}

}  // namespace nybble
