#pragma once

// Brings columns whose groups are scattered, unequal or cut into the canonical form's equal groups.

#include <cstdint>
#include <span>
#include <vector>

#include "nybble/format.hpp"
#include "support/grid.hpp"

namespace nybble {

/// The order in which a matrix stores its columns.
struct ColumnOrder {
  int group = 0;
  std::vector<std::int32_t> columns;  ///< For each stored column, the column of W or -1.

  /// 0 if the columns are in their own order and need no permutation.
  [[nodiscard]] std::int64_t permuted_cols() const;
};

/// An order in which no group mixes two labels. Groups shrink from `format.group`, or from the
/// largest set of equal labels if that is 0, only where their padding would cost much more.
ColumnOrder order_by_label(std::span<const std::int32_t> label_of_col, const Format& format);

/// Where a source keeps each column of W.
struct ColumnSources {
  std::vector<std::int32_t> position;  ///< In a row's stream of codes.
  std::vector<std::int32_t> group;
};

/// Moves rows from a source's order into a `ColumnOrder`.
class Regrouping {
 public:
  Regrouping(const ColumnOrder& order, const ColumnSources& sources, int bits);

  /// For each stored group, the source's group, or -1 if it is all padding.
  [[nodiscard]] std::span<const std::int32_t> source_groups() const { return groups_; }

  /// The rows of both are canonical streams, and those of `to` are zeroed.
  void move_codes(Grid<const std::uint8_t> from, Grid<std::uint8_t> to) const;

 private:
  void gather_bytes(Grid<const std::uint8_t> from, Grid<std::uint8_t> to) const;
  void gather_nibbles(Grid<const std::uint8_t> from, Grid<std::uint8_t> to) const;

  int bits_;
  std::int64_t stored_cols_;
  std::int64_t first_ = 0;  ///< The source's codes in use, in whole runs of 8.
  std::int64_t count_ = 0;
  bool contiguous_ = true;
  std::vector<std::int32_t> positions_;  ///< From `first_`. Padding points at a zero past the end.
  std::vector<std::int32_t> groups_;
};

/// Copies one scale or offset, of 0, 1, 2 or 4 bytes.
inline void copy_element(std::span<const std::uint8_t> from, std::int64_t from_index,
                         std::span<std::uint8_t> to, std::int64_t to_index, int size) {
  if (size == 1) to[to_index] = from[from_index];
  if (size == 2) store(to.data(), to_index, load<std::uint16_t>(from.data(), from_index));
  if (size == 4) store(to.data(), to_index, load<std::uint32_t>(from.data(), from_index));
}

}  // namespace nybble
