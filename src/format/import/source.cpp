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

/// Where reading begins for a shard: at a whole number of words, whatever the width of the codes.
std::int64_t first_col_read(const Shard& shard) { return shard.col_begin / 32 * 32; }

void read_terms(const std::variant<Fields, RowReader>& from, std::int64_t first_row,
                Grid<std::uint8_t> to) {
  if (const auto* fields = std::get_if<Fields>(&from)) return read_elements(*fields, first_row, to);
  std::get<RowReader>(from)(first_row, to);
}

/// Reads the codes of the shard's columns, and the scales and offsets of whole rows.
void read_band(const Source& source, const Shard& shard, std::int64_t first_row, const Band& band) {
  const int bits = source.format.bits;
  const std::int64_t first_byte = first_col_read(shard) * bits / 8;
  if (const auto* fields = std::get_if<Fields>(&source.codes)) {
    read_streams(*fields, first_row, first_byte, band.codes);
  } else {
    std::get<CodeReader>(source.codes)(first_row, first_byte, band.codes);
  }
  for (std::int64_t i = 0; i < band.codes.rows(); ++i) {
    clear_padding(band.codes.row(i), (shard.col_end - first_col_read(shard)) * bits);
  }
  read_terms(source.scales, first_row, band.scales);
  if (band.offsets.cols() != 0) read_terms(source.offsets, first_row, band.offsets);
}

void read_regrouped(const Source& source, const Shard& shard, const Regrouping& regrouping,
                    std::int64_t first_row, const Band& to) {
  const Format& format = source.format;
  const std::int64_t rows = to.codes.rows();
  const std::int64_t cols = shard.col_end - first_col_read(shard);
  std::vector<std::uint8_t> codes(rows * MatrixSpec{format, rows, cols}.code_stride());
  std::vector<std::uint8_t> scales(rows * source.groups * format.scale_bytes());
  std::vector<std::uint8_t> offsets(rows * source.groups * format.offset_bytes());
  const Band from{{codes, rows}, {scales, rows}, {offsets, rows}};
  read_band(source, shard, first_row, from);

  regrouping.move_codes({codes, rows}, to.codes);
  const auto groups = regrouping.source_groups();
  for (std::int64_t i = 0; i < rows; ++i) {
    for (std::int64_t g = 0; g < std::ssize(groups); ++g) {
      copy_element(from.scales.row(i), groups[g], to.scales.row(i), g, format.scale_bytes());
      copy_element(from.offsets.row(i), groups[g], to.offsets.row(i), g, format.offset_bytes());
    }
  }
}

std::vector<std::int32_t> groups_of_columns(const Source& source, const Shard& shard) {
  std::vector<std::int32_t> groups(shard.col_end - shard.col_begin);
  const std::int64_t size = source.group_size != 0 ? source.group_size : source.cols;
  for (std::int64_t k = shard.col_begin; k < shard.col_end; ++k) {
    groups[k - shard.col_begin] = static_cast<std::int32_t>(k / size);
    if (!source.group_of_col) continue;
    const double group = source.group_of_col->at(k);
    require(group >= 0 && group < static_cast<double>(source.groups), "tensor '",
            source.group_of_col->name(), "' holds ", group, " at index ", k,
            "; expected a group from 0 to ", source.groups - 1);
    groups[k - shard.col_begin] = static_cast<std::int32_t>(group);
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

/// How a shard of a source becomes canonical.
struct Arrangement {
  MatrixSpec spec;
  std::vector<std::int32_t> permutation{};
  std::optional<Regrouping> regrouping{};  ///< Absent if columns and groups stay as they are.
};

Arrangement arrange(const Source& source, const Shard& shard) {
  MatrixSpec spec{source.format, shard.row_end - shard.row_begin, shard.col_end - shard.col_begin,
                  source.global_scale.role};
  spec.format.scale_rows = static_cast<int>(std::gcd(spec.format.scale_rows, shard.row_begin));
  spec.format.group = source.group_size % 16 == 0 ? static_cast<int>(source.group_size) : 0;
  ColumnSources sources{std::vector<std::int32_t>(spec.cols), groups_of_columns(source, shard)};
  std::ranges::iota(sources.position,
                    static_cast<std::int32_t>(shard.col_begin - first_col_read(shard)));

  bool regular = spec.cols == source.cols && spec.groups() == source.groups;
  for (std::int64_t k = 0; regular && k < source.cols; ++k) {
    regular = sources.group[k] == k / spec.group_cols();
  }
  if (regular) return {spec};
  ColumnOrder order = order_by_label(sources.group, spec.format);
  Regrouping regrouping(order, sources, spec.format.bits);
  spec.format.group = order.group;
  spec.permuted_cols = order.permuted_cols();
  order.columns.resize(spec.permuted_cols);
  return {spec, std::move(order.columns), std::move(regrouping)};
}

/// For a shard whose rows are whole bands.
QuantizedMatrix assemble_bands(const Source& source, const Shard& shard, const Context& context) {
  const Arrangement arranged = arrange(source, shard);
  const MatrixSpec& spec = arranged.spec;
  return {spec, [&](const MutablePlanes& planes) {
            if (source.fill_tables) source.fill_tables(planes);
            source.global_scale.fill(planes.row_factors, shard.row_begin);
            std::ranges::copy(arranged.permutation, planes.permutation.begin());
            parallel_for(context, spec.rows, kBandRows, [&](std::int64_t begin, std::int64_t end) {
              const Band band = band_of(planes, spec.rows, begin, end);
              if (arranged.regrouping) {
                read_regrouped(source, shard, *arranged.regrouping, shard.row_begin + begin, band);
              } else {
                read_band(source, shard, shard.row_begin + begin, band);
              }
            });
          }};
}

QuantizedMatrix assemble(const Source& source, const Shard& shard, const Context& context) {
  Shard read = {shard.row_begin / kBandRows * kBandRows,
                std::min(round_up(shard.row_end, kBandRows), source.rows), shard.col_begin,
                shard.col_end};
  // Nested scales are counted over the whole matrix.
  if (source.format.scale == Scale::nested) read = {0, source.rows, 0, source.cols};
  return slice(assemble_bands(source, read, context),
               {shard.row_begin - read.row_begin, shard.row_end - read.row_begin,
                shard.col_begin - read.col_begin, shard.col_end - read.col_begin},
               context);
}

std::optional<FieldMatrix> describe(const Source& source) {
  const auto* codes = std::get_if<Fields>(&source.codes);
  const auto* scales = std::get_if<Fields>(&source.scales);
  const auto* offsets = std::get_if<Fields>(&source.offsets);
  if (codes == nullptr || scales == nullptr || offsets == nullptr || source.fill_tables)
    return std::nullopt;
  // Fields wider than the codes may hold zero points out of range, which the host checks for.
  if (source.format.offset == Offset::zero_point && offsets->bits > source.format.bits)
    return std::nullopt;

  struct Tables {
    Arrangement arranged;
    std::vector<float> row_factors{};
  };
  const auto tables =
      std::make_shared<Tables>(Tables{arrange(source, {0, source.rows, 0, source.cols})});
  const Arrangement& arranged = tables->arranged;
  arranged.spec.validate();
  if (arranged.spec.row_factor != RowFactor::none) tables->row_factors.resize(source.rows);
  source.global_scale.fill(tables->row_factors);
  FieldMatrix matrix{
      .spec = arranged.spec, .fields = {*codes, *scales, *offsets}, .tables = {}, .owner = tables};
  matrix.tables.row_factors = tables->row_factors;
  matrix.tables.permutation = arranged.permutation;
  if (arranged.regrouping) matrix.source_groups = arranged.regrouping->source_groups();
  return matrix;
}

}  // namespace

RowFactors RowFactors::from(const Arguments& arguments, std::int64_t rows) {
  RowFactors scale;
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

void RowFactors::fill(std::span<float> row_factors, std::int64_t first_row) const {
  for (std::size_t row = 0; row < row_factors.size(); ++row) {
    row_factors[row] = factors[factors.size() == 1 ? 0 : first_row + row];
  }
}

void Source::set_groups(const Tensor& tensor, std::int64_t count, std::optional<int> size) {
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
    fail(ErrorKind::invalid_argument, "tensor '", tensor.name(), "' has ", count,
         " groups for K = ", cols, ", which does not tell their size; expected 'group_size'");
  }
  require(ceil_div(cols, *size) == count, "tensor '", tensor.name(), "' has ", count,
          " groups in a row; expected ", ceil_div(cols, *size), " for K = ", cols, " in groups of ",
          *size);
  group_size = *size;
}

std::int64_t Source::set_float_scales(const Tensor& tensor, const Arguments& arguments) {
  format.scale = scale_of(tensor.dtype());
  const std::int64_t scale_rows = tensor.size() == 1 ? 1 : rows;
  const std::int64_t count = tensor.rank() == 2 ? tensor.cols() : 1;
  tensor.expect_shape({scale_rows, count});
  set_groups(tensor, count, arguments.find_integer("group_size", -1));
  scales = repeated_rows_of(tensor, scale_rows, rows / scale_rows);
  return scale_rows;
}

PendingMatrix pending(Source source) {
  const std::int64_t rows = source.rows;
  const std::int64_t cols = source.cols;
  return pending(rows, cols, [source = std::move(source)] { return source; });
}

PendingMatrix pending(std::int64_t rows, std::int64_t cols, const std::function<Source()>& source) {
  MatrixSpec{{}, rows, cols}.validate();
  return {rows, cols,
          [source](const Shard& shard, const Context& context) {
            return assemble(source(), shard, context);
          },
          [source] { return describe(source()); }};
}

Fields rows_of(const Tensor& tensor, std::int64_t count, int bits) {
  return Fields::rows_of(tensor.bytes(), count, bits != 0 ? bits : 8 * size_of(tensor.type()));
}

Fields columns_of(const Tensor& tensor, std::int64_t count, int bits) {
  return rows_of(tensor, count, bits).interleaved(size_of(tensor.type()));
}

Fields repeated_rows_of(const Tensor& tensor, std::int64_t count, std::int64_t repeat) {
  Fields fields = rows_of(tensor, count);
  fields.row_repeat = static_cast<int>(repeat);
  return fields;
}

int checked_bits(int bits) {
  if (bits < 2 || bits == 7 || bits > 8) {
    fail(ErrorKind::unsupported, bits, "-bit codes are not supported; expected 2 to 6, or 8");
  }
  return bits;
}

}  // namespace nybble
