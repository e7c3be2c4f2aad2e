#include "format/import/source.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "format/code_stream.hpp"
#include "format/element.hpp"
#include "format/regroup.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"

namespace nybble {
namespace {

/// A run of rows of the planes that a `Source` reads.
struct Band {
  Grid<std::uint8_t> codes;
  Grid<std::uint8_t> scales;
  Grid<std::uint8_t> offsets;
};

Band band_of(const MutablePlanes& planes, std::int64_t rows, std::int64_t begin, std::int64_t end) {
  const auto cut = [=](std::span<std::uint8_t> plane) {
    return Grid(plane, rows).band(begin, end - begin);
  };
  return {cut(planes.codes), cut(planes.scales), cut(planes.offsets)};
}

void read_band(const Source& source, std::int64_t first_row, const Band& band) {
  source.read_codes(first_row, band.codes);
  for (std::int64_t i = 0; i < band.codes.rows(); ++i) {
    clear_padding(band.codes.row(i), source.cols * source.format.bits);
  }
  source.read_scales(first_row, band.scales);
  if (band.offsets.cols() != 0) source.read_offsets(first_row, band.offsets);
}

void read_regrouped(const Source& source, const Regrouping& regrouping, std::int64_t first_row,
                    const Band& to) {
  const Format& format = source.format;
  const std::int64_t rows = to.codes.rows();
  std::vector<std::uint8_t> codes(rows * MatrixSpec{format, rows, source.cols}.code_stride());
  std::vector<std::uint8_t> scales(rows * source.groups * format.scale_bytes());
  std::vector<std::uint8_t> offsets(rows * source.groups * format.offset_bytes());
  const Band from{{codes, rows}, {scales, rows}, {offsets, rows}};
  read_band(source, first_row, from);

  regrouping.move_codes({codes, rows}, to.codes);
  const auto groups = regrouping.source_groups();
  for (std::int64_t i = 0; i < rows; ++i) {
    for (std::int64_t g = 0; g < std::ssize(groups); ++g) {
      copy_element(from.scales.row(i), groups[g], to.scales.row(i), g, format.scale_bytes());
      copy_element(from.offsets.row(i), groups[g], to.offsets.row(i), g, format.offset_bytes());
    }
  }
}

std::vector<std::int32_t> groups_of_columns(const Source& source) {
  std::vector<std::int32_t> groups(source.cols);
  const std::int64_t size = source.group_size != 0 ? source.group_size : source.cols;
  for (std::int64_t k = 0; k < source.cols; ++k) {
    groups[k] = static_cast<std::int32_t>(k / size);
    if (!source.group_of_col) continue;
    const double group = source.group_of_col->at(k);
    require(group >= 0 && group < static_cast<double>(source.groups), "tensor '",
            source.group_of_col->name(), "' holds ", group, " at index ", k,
            "; expected a group from 0 to ", source.groups - 1);
    groups[k] = static_cast<std::int32_t>(group);
  }
  return groups;
}

/// The size of `count` groups over `cols` columns, if only one is plausible.
std::optional<int> infer_group_size(std::int64_t cols, std::int64_t count) {
  const auto least = static_cast<unsigned>(ceil_div(cols, count));
  const unsigned power = std::bit_ceil(least);
  const bool power_fits = ceil_div(cols, power) == count;
  const bool even_fits = cols % count == 0;
  if (power_fits && (!even_fits || power == least)) return power;
  if (even_fits && !power_fits) return least;
  return std::nullopt;
}

}  // namespace

GlobalScale GlobalScale::from(const Arguments& arguments, std::int64_t rows) {
  GlobalScale scale;
  for (const RowFactor role : {RowFactor::multiplies, RowFactor::divides}) {
    const std::string_view name = role == RowFactor::divides ? "global_divisor" : "global_scale";
    std::vector<double> values;
    if (const auto number = arguments.numbers.find(name); number != arguments.numbers.end()) {
      values = {number->second};
    } else if (const auto tensor = arguments.find(name)) {
      if (tensor->size() != 1) tensor->expect_shape({rows});
      for (std::int64_t i = 0; i < tensor->size(); ++i) values.push_back(tensor->at(i));
    }
    if (values.empty()) continue;
    require(scale.factors.empty(),
            "both 'global_scale' and 'global_divisor' are given; expected one");
    scale = {role, {values.begin(), values.end()}};
    for (const float factor : scale.factors) {
      require(std::isfinite(role == RowFactor::divides ? factor + (1 / factor) : factor),
              "the global scale is ", factor, "; expected one that leaves the weights finite");
    }
  }
  return scale;
}

void GlobalScale::fill(std::span<float> row_factors) const {
  for (std::size_t row = 0; row < row_factors.size(); ++row) {
    row_factors[row] = factors[factors.size() == 1 ? 0 : row];
  }
}

void Source::set_groups(const Tensor& scales, std::int64_t count, std::optional<int> size) {
  MatrixSpec{{}, rows, cols}.validate();
  groups = count;
  if (group_of_col) {
    require(is_integer(group_of_col->type()), "tensor '", group_of_col->name(), "' holds ",
            name_of(group_of_col->type()), "; expected integers");
    if (size > 0 && ceil_div(cols, *size) == count) group_size = *size;
    return;
  }
  if (count == 1 && size.value_or(-1) <= 0) return;
  if (size && *size <= 0) size = static_cast<int>(cols);
  if (!size) size = infer_group_size(cols, count);
  if (!size) {
    fail(ErrorKind::invalid_argument, "tensor '", scales.name(), "' has ", count,
         " groups for K = ", cols, ", which does not tell their size; expected 'group_size'");
  }
  require(ceil_div(cols, *size) == count, "tensor '", scales.name(), "' has ", count,
          " groups in a row; expected ", ceil_div(cols, *size), " for K = ", cols, " in groups of ",
          *size);
  group_size = *size;
}

std::int64_t Source::set_float_scales(const Tensor& scales, const Arguments& arguments) {
  format.scale = scale_of(scales.dtype());
  const std::int64_t scale_rows = scales.size() == 1 ? 1 : rows;
  const std::int64_t count = scales.rank() == 2 ? scales.cols() : 1;
  scales.expect_shape({scale_rows, count});
  set_groups(scales, count, arguments.find_integer("group_size", -1));
  read_scales = rows_of(scales, scale_rows, rows / scale_rows);
  return scale_rows;
}

QuantizedMatrix assemble(const Source& source, const Context& context) {
  MatrixSpec spec{source.format, source.rows, source.cols, source.global_scale.role};
  spec.format.group = source.group_size % 16 == 0 ? static_cast<int>(source.group_size) : 0;
  ColumnSources sources{std::vector<std::int32_t>(source.cols), groups_of_columns(source)};
  std::iota(sources.position.begin(), sources.position.end(), 0);

  bool regular = spec.groups() == source.groups;
  for (std::int64_t k = 0; regular && k < source.cols; ++k) {
    regular = sources.group[k] == k / spec.group_cols();
  }
  ColumnOrder order;
  std::optional<Regrouping> regrouping;
  if (!regular) {
    order = order_by_label(sources.group, spec.format);
    regrouping.emplace(order, sources, spec.format.bits);
    spec.format.group = order.group;
    spec.permuted_cols = order.permuted_cols();
  }
  return {spec, [&](const MutablePlanes& planes) {
            if (source.fill_tables) source.fill_tables(planes);
            source.global_scale.fill(planes.row_factors);
            std::copy_n(order.columns.begin(), spec.permuted_cols, planes.permutation.begin());
            parallel_for(context, spec.rows, kBandRows, [&](std::int64_t begin, std::int64_t end) {
              const Band band = band_of(planes, spec.rows, begin, end);
              if (regrouping) {
                read_regrouped(source, *regrouping, begin, band);
              } else {
                read_band(source, begin, band);
              }
            });
          }};
}

PendingMatrix pending(Source source) {
  MatrixSpec{{}, source.rows, source.cols}.validate();
  return {source.rows, source.cols, [source = std::move(source)](const Context& context) {
            return assemble(source, context);
          }};
}

RowReader rows_of(const Tensor& tensor, std::int64_t row_count, std::int64_t repeat) {
  return [from = Grid(tensor.bytes(), row_count), repeat](std::int64_t first_row,
                                                          Grid<std::uint8_t> to) {
    for (std::int64_t i = 0; i < to.rows(); ++i) {
      std::copy_n(from.row((first_row + i) / repeat).begin(), std::min(from.cols(), to.cols()),
                  to.row(i).begin());
    }
  };
}

int checked_bits(int bits) {
  if (bits < 2 || bits == 7 || bits > 8) {
    fail(ErrorKind::unsupported, bits, "-bit codes are not supported; expected 2 to 6, or 8");
  }
  return bits;
}

}  // namespace nybble
