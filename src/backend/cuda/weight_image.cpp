#include "backend/cuda/weight_image.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "format/group_terms.hpp"
#include "layout/packing.hpp"
#include "support/grid.hpp"
#include "support/parallel.hpp"

namespace nybble::cuda {
namespace {

TileOrder order_of(const Format& format) {
  return TileOrder(FragmentMap{format.code, format.bits});
}

/// The least power of two that no entry of the code table exceeds; 1 without a table.
double table_bound(std::span<const float> table) {
  float largest = 0;
  for (const float value : table) largest = std::max(largest, std::fabs(value));
  return largest == 0 ? 1 : std::exp2(std::ceil(std::log2(largest)));
}

double row_gain(const QuantizedMatrix& matrix, std::int64_t row) {
  const std::int64_t groups = matrix.spec().groups();
  const double levels = 1 << matrix.format().bits;
  double largest = 0;
  for (std::int64_t group = 0; group < groups; ++group) {
    const auto [scale, zero, bias] = group_terms(matrix, row, group);
    const double size = std::max(std::fabs(scale), std::fabs(bias - (scale * zero)) / levels);
    if (std::isfinite(size)) largest = std::max(largest, size);
  }
  largest = std::clamp(largest, 0x1p-126, 0x1p127);
  // A power of two costs no bits. But a row's only scale is better divided out: rounding it would
  // shift the whole row one way.
  return groups == 1 ? 1 / largest : std::ldexp(1.0, -std::ilogb(largest));
}

bool has_nonfinite_code(const QuantizedMatrix& matrix, std::int64_t row) {
  const Code code = matrix.format().code;
  if (code != Code::e4m3 && code != Code::e5m2) return false;
  std::uint8_t largest = 0;
  for (const std::uint8_t byte : Grid(matrix.planes().codes, matrix.rows()).row(row)) {
    largest = std::max<std::uint8_t>(largest, byte & 0x7F);
  }
  return largest >= (code == Code::e4m3 ? 0x7F : 0x7C);
}

RowRange row_range(const QuantizedMatrix& matrix, std::int64_t row, double bound) {
  // The decoders would read such a code as a number.
  if (has_nonfinite_code(matrix, row)) return {1, std::numeric_limits<float>::quiet_NaN()};
  const auto gain = static_cast<float>(row_gain(matrix, row));
  double factor = bound / gain;
  if (matrix.spec().row_factor == RowFactor::multiplies) factor *= matrix.planes().row_factors[row];
  if (matrix.spec().row_factor == RowFactor::divides) factor /= matrix.planes().row_factors[row];
  return {gain, static_cast<float>(factor)};
}

}  // namespace

void write_image(const QuantizedMatrix& matrix, std::span<std::byte> image,
                 const Context& context) {
  const ImageLayout layout(matrix.spec());
  pack_matrix(matrix, order_of(matrix.format()), image.first(layout.packed.size), context);

  const auto table = matrix.planes().code_table;
  const double bound = table_bound(table);
  for (std::int64_t i = 0; i < std::ssize(table); ++i) {
    store(&image[layout.unit_table], i, static_cast<float>(table[i] / bound));
  }
  parallel_rows(context, layout.packed.padded_rows(), matrix.spec().groups(),
                [&](std::int64_t row) {
                  store(&image[layout.row_ranges], row,
                        row < matrix.rows() ? row_range(matrix, row, bound) : RowRange{});
                });
}

QuantizedMatrix read_image(const MatrixSpec& spec, std::span<const std::byte> image,
                           const Context& context) {
  return unpack_matrix(spec, order_of(spec.format), image, context);
}

}  // namespace nybble::cuda
