#pragma once

// What importers share. A convention says how to read its rows; `assemble` does the rest.

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "format/import/importer.hpp"
#include "support/grid.hpp"

namespace nybble {

/// The most rows that a `RowReader` is asked for at once. Bands start at its multiples.
inline constexpr std::int64_t kBandRows = 128;

/// Writes rows `first_row` and on into the rows of a grid of bytes.
using RowReader = std::function<void(std::int64_t first_row, Grid<std::uint8_t> rows)>;

/// The same for canonical streams of codes, from `first_byte` on, which begins a run of 32 codes.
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
  std::int64_t group_size = 0;           ///< Any size. 0 if unknown, or with one group.
  std::optional<Tensor> group_of_col{};  ///< If absent, groups are consecutive.
  CodeReader read_codes{};               ///< In the columns' own order.
  RowReader read_scales{};
  RowReader read_offsets{};
  RowFactors global_scale{};
  std::function<void(const MutablePlanes&)> fill_tables{};

  /// Sets the groups, of which `scales` has `count` in a row, and their size, where -1 is
  /// the row. Without one the shapes must tell it, or `group_of_col` must be set already.
  void set_groups(const Tensor& scales, std::int64_t count, std::optional<int> size);
  /// Takes one scale, [N] of them or [N, groups]. Returns how many rows they have.
  std::int64_t set_float_scales(const Tensor& scales, const Arguments& arguments);
};

QuantizedMatrix assemble(const Source& source, const Shard& shard, const Context& context);
/// Checks the shape now, and assembles later.
PendingMatrix pending(Source source);

/// Copies a tensor's `row_count` rows, each serving `repeat` rows of the weight.
RowReader rows_of(const Tensor& tensor, std::int64_t row_count, std::int64_t repeat = 1);

/// Copies a tensor whose `row_count` rows are canonical streams already.
CodeReader streams_of(const Tensor& tensor, std::int64_t row_count);

/// Throws unless the canonical form has integer codes of this width.
int checked_bits(int bits);

}  // namespace nybble
