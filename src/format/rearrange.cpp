#include "nybble/rearrange.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "format/element.hpp"
#include "format/group_terms.hpp"
#include "format/regroup.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"

namespace nybble {
namespace {

/// Rows of a matrix, and where they go in the result.
struct Piece {
  const QuantizedMatrix* matrix;
  ColumnSources sources;
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t to_row = 0;
  std::int64_t to_step = 1;
};

/// The whole order of a matrix, spelled out even if it has no permutation.
ColumnOrder order_of(const QuantizedMatrix& matrix) {
  const auto permutation = matrix.planes().permutation;
  ColumnOrder order{matrix.format().group, {permutation.begin(), permutation.end()}};
  if (permutation.empty()) {
    order.columns.resize(matrix.cols());
    std::ranges::iota(order.columns, 0);
  }
  return order;
}

ColumnSources sources_of(const QuantizedMatrix& matrix, std::int64_t begin, std::int64_t end) {
  ColumnSources sources{std::vector<std::int32_t>(end - begin),
                        std::vector<std::int32_t>(end - begin)};
  const std::vector<std::int32_t> columns = order_of(matrix).columns;
  for (std::int32_t k = 0; k < std::ssize(columns); ++k) {
    if (columns[k] < begin || columns[k] >= end) continue;
    sources.position[columns[k] - begin] = k;
    sources.group[columns[k] - begin] = static_cast<std::int32_t>(k / matrix.spec().group_cols());
  }
  return sources;
}

/// Columns keep their place in their blocks, which share a scale; unused blocks are dropped.
ColumnOrder order_in_blocks(const ColumnSources& sources, int group) {
  std::map<std::int32_t, std::int32_t> block_starts;
  for (const std::int32_t position : sources.position) block_starts[position / kBlockCols];
  std::int32_t stored_cols = 0;
  for (auto& [block, start] : block_starts)
    start = std::exchange(stored_cols, stored_cols + kBlockCols);

  ColumnOrder order{group, std::vector<std::int32_t>(stored_cols, -1)};
  for (std::int32_t col = 0; col < std::ssize(sources.position); ++col) {
    const std::int32_t position = sources.position[col];
    order.columns[block_starts[position / kBlockCols] + (position % kBlockCols)] = col;
  }
  while (order.columns.back() < 0) order.columns.pop_back();
  return order;
}

/// Columns get one label if they share a group in every piece.
std::vector<std::int32_t> common_labels(std::span<const Piece> pieces) {
  std::vector<std::int32_t> labels(pieces.front().sources.group.size());
  for (const Piece& piece : pieces) {
    std::map<std::pair<std::int32_t, std::int32_t>, std::int32_t> pairs;
    for (std::size_t col = 0; col < labels.size(); ++col) {
      const auto unused = static_cast<std::int32_t>(pairs.size());
      labels[col] =
          pairs.try_emplace({labels[col], piece.sources.group[col]}, unused).first->second;
    }
  }
  return labels;
}

/// f32 holds every kind of scale exactly.
Format with_f32_scales(Format format) {
  format.scale = Scale::f32;
  format.ggml = false;
  if (format.offset == Offset::block_min) format.offset = Offset::bias;
  return format;
}

/// A format that holds the groups of both.
Format common_format(Format a, Format b) {
  const auto is_bias = [](Offset offset) {
    return offset == Offset::bias || offset == Offset::block_min;
  };
  require(a.code == b.code && a.bits == b.bits && is_bias(a.offset) == is_bias(b.offset),
          "cannot join ", a.name(), " and ", b.name(),
          " without requantizing; multiply by them as a group of problems");
  if (a.scale != b.scale) {
    a = with_f32_scales(a);
    b = with_f32_scales(b);
  }
  a.offset = std::max(a.offset, b.offset);  // Each kind of zero holds those before it.
  if (a.group == 0 || (b.group != 0 && b.group < a.group)) a.group = b.group;
  a.ggml = a.ggml && b.ggml;
  return a;
}

void move_group(const QuantizedMatrix& matrix, std::int64_t row, std::int64_t group,
                const Format& format, const MutablePlanes& planes, std::int64_t to) {
  if (format.scale == matrix.format().scale && format.offset == matrix.format().offset) {
    const std::int64_t from = (row * matrix.spec().groups()) + group;
    copy_element(matrix.planes().scales, from, planes.scales, to, format.scale_bytes());
    copy_element(matrix.planes().offsets, from, planes.offsets, to, format.offset_bytes());
    return;
  }
  const auto [scale, zero, bias] = group_terms(matrix, row, group);
  const DType dtype = dtype_of(format.scale);
  store_float(planes.scales.data(), dtype, to, static_cast<float>(scale));
  if (format.offset == Offset::zero_point) {
    planes.offsets[to] = static_cast<std::uint8_t>(zero);
  } else if (format.offset != Offset::none) {
    store_float(planes.offsets.data(), dtype, to,
                static_cast<float>(format.offset == Offset::bias ? bias : zero));
  }
}

void move_piece(const Piece& piece, const ColumnOrder& order, const MatrixSpec& spec,
                const MutablePlanes& planes, const Context& context) {
  const QuantizedMatrix& matrix = *piece.matrix;
  const Planes& from = matrix.planes();
  const Regrouping regrouping(order, piece.sources, spec.format.bits);
  const auto groups = regrouping.source_groups();
  parallel_for(context, piece.rows, 64, [&](std::int64_t begin, std::int64_t end) {
    regrouping.move_codes(
        Grid(from.codes, matrix.rows()).band(piece.first_row + begin, end - begin),
        Grid(planes.codes, spec.rows)
            .band(piece.to_row + (begin * piece.to_step), end - begin, piece.to_step));
    for (std::int64_t i = begin; i < end; ++i) {
      const std::int64_t row = piece.first_row + i;
      const std::int64_t to_row = piece.to_row + (i * piece.to_step);
      for (std::int64_t g = 0; g < std::ssize(groups); ++g) {
        if (groups[g] < 0) continue;
        move_group(matrix, row, groups[g], spec.format, planes, (to_row * std::ssize(groups)) + g);
        if (!spec.format.has_blocks()) continue;
        const std::int64_t block =
            (row * matrix.spec().blocks()) + (std::int64_t{groups[g]} * order.group / kBlockCols);
        const std::int64_t to_block = (to_row * spec.blocks()) + (g * order.group / kBlockCols);
        planes.block_scales[to_block] = from.block_scales[block];
        if (!planes.block_mins.empty()) planes.block_mins[to_block] = from.block_mins[block];
      }
      if (planes.row_factors.empty()) continue;
      planes.row_factors[to_row] = from.row_factors.empty() ? 1 : from.row_factors[row];
    }
  });
}

QuantizedMatrix build(std::span<const Piece> pieces, const Context& context) {
  const QuantizedMatrix& first = *pieces.front().matrix;
  const ColumnSources& sources = pieces.front().sources;
  MatrixSpec spec{first.format(), 0, std::ssize(sources.position)};
  bool same_order = true;
  for (const Piece& piece : pieces) {
    const QuantizedMatrix& matrix = *piece.matrix;
    spec.rows += piece.rows;
    spec.format = common_format(spec.format, matrix.format());
    require(std::ranges::equal(matrix.planes().code_table, first.planes().code_table),
            "cannot join matrices whose code tables differ");
    const RowFactor factor = matrix.spec().row_factor;
    require(
        factor == RowFactor::none || spec.row_factor == RowFactor::none ||
            factor == spec.row_factor,
        "cannot join a matrix whose global scale divides and one whose global scale multiplies");
    spec.row_factor = std::max(spec.row_factor, factor);
    for (const std::int64_t edge :
         {std::int64_t{matrix.format().scale_rows}, piece.first_row, piece.to_row}) {
      spec.format.scale_rows = static_cast<int>(std::gcd(spec.format.scale_rows, edge));
    }
    same_order = same_order && piece.sources.position == sources.position &&
                 piece.sources.group == sources.group;
  }
  // Nested scales are counted over the whole matrix, so they cannot follow its parts.
  if (spec.format.scale == Scale::nested || (spec.format.has_blocks() && !same_order)) {
    spec.format = with_f32_scales(spec.format);
  }

  ColumnOrder order;
  if (same_order && spec.cols == first.cols()) {
    order = order_of(first);
  } else if (spec.format.has_blocks()) {
    order = order_in_blocks(sources, spec.format.group);
  } else {
    order = order_by_label(common_labels(pieces), spec.format);
  }
  spec.format.group = order.group;
  spec.permuted_cols = order.permuted_cols();
  return {spec, [&](const MutablePlanes& planes) {
            std::ranges::copy(first.planes().code_table, planes.code_table.begin());
            std::copy_n(order.columns.begin(), spec.permuted_cols, planes.permutation.begin());
            for (const Piece& piece : pieces) move_piece(piece, order, spec, planes, context);
          }};
}

Piece whole(const QuantizedMatrix& matrix, std::int64_t to_row, std::int64_t to_step) {
  return {&matrix, sources_of(matrix, 0, matrix.cols()), 0, matrix.rows(), to_row, to_step};
}

void check_range(std::string_view what, std::int64_t begin, std::int64_t end, std::int64_t size) {
  require(begin >= 0 && begin < end && end <= size, "cannot take ", what, " [", begin, ",", end,
          ") of ", size, "; expected 0 <= begin < end <= ", size);
}

}  // namespace

QuantizedMatrix slice_rows(const QuantizedMatrix& matrix, std::int64_t begin, std::int64_t end,
                           const Context& context) {
  check_range("rows", begin, end, matrix.rows());
  const Piece piece{&matrix, sources_of(matrix, 0, matrix.cols()), begin, end - begin};
  return build({&piece, 1}, context);
}

QuantizedMatrix slice_cols(const QuantizedMatrix& matrix, std::int64_t begin, std::int64_t end,
                           const Context& context) {
  check_range("columns", begin, end, matrix.cols());
  const Piece piece{&matrix, sources_of(matrix, begin, end), 0, matrix.rows()};
  return build({&piece, 1}, context);
}

QuantizedMatrix slice(const QuantizedMatrix& matrix, const Shard& shard, const Context& context) {
  check_range("rows", shard.row_begin, shard.row_end, matrix.rows());
  check_range("columns", shard.col_begin, shard.col_end, matrix.cols());
  const std::int64_t rows = shard.row_end - shard.row_begin;
  if (rows == matrix.rows() && shard.col_end - shard.col_begin == matrix.cols()) return matrix;
  const Piece piece{&matrix, sources_of(matrix, shard.col_begin, shard.col_end), shard.row_begin,
                    rows};
  return build({&piece, 1}, context);
}

QuantizedMatrix concatenate(std::span<const QuantizedMatrix> parts, const Context& context) {
  require(!parts.empty(), "there is nothing to concatenate; expected at least one matrix");
  std::vector<Piece> pieces;
  std::int64_t rows = 0;
  for (const QuantizedMatrix& part : parts) {
    require(part.cols() == parts.front().cols(), "part ", pieces.size(), " has K = ", part.cols(),
            "; expected the first part's ", parts.front().cols());
    pieces.push_back(whole(part, rows, 1));
    rows += part.rows();
  }
  return build(pieces, context);
}

QuantizedMatrix interleave(const QuantizedMatrix& gate, const QuantizedMatrix& up,
                           const Context& context) {
  require(gate.rows() == up.rows() && gate.cols() == up.cols(), "gate is [", gate.rows(), ",",
          gate.cols(), "] and up [", up.rows(), ",", up.cols(), "]; expected one shape");
  const std::vector pieces = {whole(gate, 0, 2), whole(up, 1, 2)};
  return build(pieces, context);
}

}  // namespace nybble
