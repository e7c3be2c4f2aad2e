#pragma once

// What importers share. A convention says where its fields lie; `assemble` does the rest.

#include <cstdint>
#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "format/import/field_reader.hpp"
#include "format/import/importer.hpp"
#include "support/grid.hpp"

namespace nybble {

/// For what no `Fields` describe, and only the host can import: does what `read_elements` does.
using RowReader = std::function<void(std::int64_t first_row, Grid<std::uint8_t> rows)>;

/// The same for `read_streams`.
using CodeReader =
    std::function<void(std::int64_t first_row, std::int64_t first_byte, Grid<std::uint8_t> rows)>;

/// One factor for the matrix, or one for each row.
struct RowFactors {
  RowFactor role = RowFactor::none;
  std::vector<float> factors;

  /// From the argument "global_scale" or "global_divisor".
  static RowFactors from(const Arguments& arguments, std::int64_t rows);
  void fill(std::span<float> row_factors, std::int64_t first_row = 0) const;
};

struct Source {
  Format format;  ///< Its group is set by `assemble`.
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t groups = 1;
  std::int64_t group_size = 0;               ///< Any size. 0 if unknown, or with one group.
  std::optional<Tensor> group_of_col{};      ///< If absent, groups are consecutive.
  std::variant<Fields, CodeReader> codes{};  ///< In the columns' own order.
  std::variant<Fields, RowReader> scales{};
  std::variant<Fields, RowReader> offsets{};
  RowFactors global_scale{};
  std::function<void(const MutablePlanes&)> fill_tables{};

  /// Sets the groups, of which a tensor of scales has `count` in a row, and their size, where -1 is
  /// the row. Without one the shapes must tell it, or `group_of_col` must be set already.
  void set_groups(const Tensor& tensor, std::int64_t count, std::optional<int> size);
  /// Takes one scale, [N] of them or [N, groups]. Returns how many rows they have.
  std::int64_t set_float_scales(const Tensor& tensor, const Arguments& arguments);
};

/// Checks the shape now, and assembles later.
PendingMatrix pending(Source source);
/// The same for a source that is only known once bulk data has been read.
PendingMatrix pending(std::int64_t rows, std::int64_t cols, const std::function<Source()>& source);

/// A tensor as `count` rows of fields. With 0 bits, the fields are its elements.
Fields rows_of(const Tensor& tensor, std::int64_t count, int bits = 0);
/// The same for a tensor whose `count` columns are the rows.
Fields columns_of(const Tensor& tensor, std::int64_t count, int bits = 0);
/// A tensor's `count` rows of elements, each of which serves `repeat` rows of the weight.
Fields repeated_rows_of(const Tensor& tensor, std::int64_t count, std::int64_t repeat);

/// Throws unless the canonical form has integer codes of this width.
int checked_bits(int bits);

}  // namespace nybble
