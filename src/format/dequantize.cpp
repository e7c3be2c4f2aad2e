// The canonical formula, evaluated as it is written.

#include <algorithm>
#include <vector>

#include "format/element.hpp"
#include "format/group_terms.hpp"
#include "support/fail.hpp"
#include "support/grid.hpp"
#include "support/parallel.hpp"

namespace nybble {
namespace {

template <class Float>
void decode_row(const QuantizedMatrix& matrix, const std::vector<float>& values, std::int64_t row,
                std::span<Float> weights) {
  const MatrixSpec& spec = matrix.spec();
  const Planes& planes = matrix.planes();
  const auto codes = Grid(planes.codes, spec.rows).row(row);
  const double factor = spec.row_factor == RowFactor::none ? 1.0 : planes.row_factors[row];
  for (std::int64_t group = 0; group < spec.groups(); ++group) {
    const auto [scale, zero, bias] = group_terms(matrix, row, group);
    const std::int64_t end = std::min((group + 1) * spec.group_cols(), spec.stored_cols());
    for (std::int64_t k = group * spec.group_cols(); k < end; ++k) {
      const std::int64_t col = planes.permutation.empty() ? k : planes.permutation[k];
      if (col < 0) continue;
      const double weight =
          (scale * (values[read_field(codes, spec.format.bits, k)] - zero)) + bias;
      weights[col] = static_cast<Float>(spec.row_factor == RowFactor::divides ? weight / factor
                                                                              : weight * factor);
    }
  }
}

}  // namespace

GroupTerms group_terms(const QuantizedMatrix& matrix, std::int64_t row, std::int64_t group) {
  const MatrixSpec& spec = matrix.spec();
  const Format& format = spec.format;
  const Planes& planes = matrix.planes();
  const std::int64_t index = (row * spec.groups()) + group;
  const std::int64_t block = (row * spec.blocks()) + (group * format.group / kBlockCols);
  const std::uint8_t byte = planes.scales[index * format.scale_bytes()];

  GroupTerms terms{.bias = -0.0};  // Adding -0 keeps the sign of a weight that is zero.
  switch (format.scale) {
    case Scale::e4m3: terms.scale = kE4M3.decode(byte); break;
    case Scale::e8m0: terms.scale = decode_e8m0(byte); break;
    case Scale::block_int8:
      terms.scale =
          double{kF16.decode(planes.block_scales[block])} * static_cast<std::int8_t>(byte);
      break;
    case Scale::block_uint4:
      terms.scale = double{kF16.decode(planes.block_scales[block])} * (byte & 15);
      break;
    case Scale::nested:
      terms.scale = nested_scale(planes.nested_table[byte],
                                 planes.nested_scales[index / kNestedRun], planes.nested_offset[0]);
      break;
    default: terms.scale = load_float(planes.scales.data(), dtype_of(format.scale), index);
  }
  switch (format.offset) {
    case Offset::none:
      terms.zero = format.code == Code::integer ? 1 << (format.bits - 1) : 0;
      break;
    case Offset::zero_point: terms.zero = planes.offsets[index]; break;
    case Offset::float_zero:
      terms.zero = load_float(planes.offsets.data(), dtype_of(format.scale), index);
      break;
    case Offset::bias:
      terms.bias = load_float(planes.offsets.data(), dtype_of(format.scale), index);
      break;
    case Offset::block_min: {
      const int steps = format.scale == Scale::block_uint4 ? byte >> 4 : planes.offsets[index];
      terms.bias = -double{kF16.decode(planes.block_mins[block])} * steps;
      break;
    }
  }
  return terms;
}

std::vector<float> code_values(const QuantizedMatrix& matrix) {
  const Format& format = matrix.format();
  const auto table = matrix.planes().code_table;
  if (format.has_code_table()) return {table.begin(), table.end()};
  const Minifloat* minifloat = minifloat_of(format.code);
  std::vector<float> values(std::size_t{1} << format.bits);
  for (unsigned code = 0; code < values.size(); ++code) {
    values[code] = minifloat != nullptr ? minifloat->decode(code) : static_cast<float>(code);
  }
  return values;
}

void QuantizedMatrix::dequantize(std::span<float> weights, const Context& context) const {
  require(std::ssize(weights) == rows() * cols(), "the output holds ", weights.size(),
          " floats; expected ", rows(), " x ", cols());
  const std::vector<float> values = code_values(*this);
  const Grid grid(weights, rows());
  parallel_rows(context, rows(), cols(),
                [&](std::int64_t row) { decode_row(*this, values, row, grid.row(row)); });
}

void QuantizedMatrix::dequantize_row(std::int64_t row, std::span<double> weights) const {
  require(row >= 0 && row < rows(), "row ", row, " is outside a matrix of ", rows(), " rows");
  require(std::ssize(weights) == cols(), "the output holds ", weights.size(), " values; expected ",
          cols());
  decode_row(*this, code_values(*this), row, weights);
}

}  // namespace nybble
