#include "cuda/host_image.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "backend/cuda/weight_image.hpp"
#include "format/element.hpp"
#include "format/group_terms.hpp"
#include "layout/packing.hpp"
#include "support/grid.hpp"

namespace nybble::cuda {
namespace {

/// The least power of two that no entry of the code table exceeds; 1 without a table.
double table_bound(std::span<const float> table) {
  float largest = 0;
  for (const float value : table) largest = std::max(largest, std::fabs(value));
  return largest == 0 ? 1 : std::exp2(std::ceil(std::log2(largest)));
}

bool has_nonfinite_code(std::span<const std::uint8_t> codes, Code code) {
  if (code != Code::e4m3 && code != Code::e5m2) return false;
  std::uint8_t largest = 0;
  for (const std::uint8_t byte : codes) largest = std::max<std::uint8_t>(largest, byte & 0x7F);
  return largest > minifloat_of(code)->largest_code();
}

/// Finds each row's `RowRange`.
class RangeFinder {
 public:
  RangeFinder(const QuantizedMatrix& matrix, double table_bound)
      : matrix_(matrix),
        spec_(matrix.spec()),
        layout_(spec_, kTile),
        values_(code_values(matrix)),
        table_bound_(table_bound) {}

  RowRange operator()(std::int64_t row) const {
    const double largest = largest_scale(row);
    // Decoders read every code and scale as a number, so a row with one that is not is marked here.
    if (!std::isfinite(largest) || has_nonfinite_code(codes(row), spec_.format.code)) {
      return {1, std::numeric_limits<float>::quiet_NaN()};
    }
    // A float offset must cancel exactly, so beside one the scale is not divided out.
    const Offset offset = spec_.format.offset;
    const bool divides =
        spec_.groups() == 1 && (offset == Offset::none || offset == Offset::zero_point);
    const float gain = gain_for(largest, divides);
    double factor = table_bound_ / gain;
    if (spec_.row_factor == RowFactor::multiplies) factor *= matrix_.planes().row_factors[row];
    if (spec_.row_factor == RowFactor::divides) factor /= matrix_.planes().row_factors[row];
    return {gain, static_cast<float>(factor)};
  }

 private:
  [[nodiscard]] std::span<const std::uint8_t> codes(std::int64_t row) const {
    return Grid(matrix_.planes().codes, spec_.rows).row(row);
  }

  /// Padding counts: it is decoded like the rest, from codes of zero, and must not overflow.
  [[nodiscard]] bool is_zero(std::int64_t row, std::int64_t group, const GroupTerms& terms) const {
    const std::int64_t end = std::min((group + 1) * layout_.group_cols, layout_.padded_cols());
    for (std::int64_t k = group * layout_.group_cols; k < end; ++k) {
      const unsigned code =
          k < spec_.stored_cols() ? read_field(codes(row), spec_.format.bits, k) : 0;
      if ((terms.scale * (values_[code] - terms.zero)) + terms.bias != 0) return false;
    }
    return true;
  }

  [[nodiscard]] double largest_scale(std::int64_t row) const {
    const double levels = 1 << spec_.format.bits;
    double largest = 0;
    for (std::int64_t group = 0; group < spec_.groups(); ++group) {
      const GroupTerms terms = group_terms(matrix_, row, group);
      const double offset = std::fabs(terms.bias - (terms.scale * terms.zero)) / levels;
      if (!std::isfinite(offset)) return offset;
      const double size = std::max(std::fabs(terms.scale), offset);
      if (size > largest)
        largest = is_zero(row, group, terms) ? std::max(largest, size * kZeroGroupWeight) : size;
    }
    return largest;
  }

  const QuantizedMatrix& matrix_;
  const MatrixSpec& spec_;
  PackedLayout layout_;
  std::vector<float> values_;
  double table_bound_;
};

}  // namespace

std::vector<std::byte> host_image(const QuantizedMatrix& matrix) {
  const ImageLayout layout(matrix.spec());
  std::vector<std::byte> image(layout.size);
  const TileOrder order(FragmentMap{matrix.format().code, matrix.format().bits});
  pack_matrix(matrix, order, std::span(image).first(layout.packed.size), {});

  const auto table = matrix.planes().code_table;
  const double bound = table_bound(table);
  for (std::int64_t i = 0; i < std::ssize(table); ++i) {
    store(&image[layout.unit_table], i, static_cast<float>(table[i] / bound));
  }
  const RangeFinder range_of(matrix, bound);
  for (std::int64_t row = 0; row < matrix.rows(); ++row)
    store(&image[layout.row_ranges], row, range_of(row));
  return image;
}

}  // namespace nybble::cuda
