#include "format/regroup.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "format/code_stream.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"
#include "support/grid.hpp"

namespace nybble {
namespace {

constexpr std::int64_t kSmallestGroup = 16;

/// Every set of columns is padded to whole groups, but for the last.
std::int64_t padded_cols(std::span<const std::int64_t> set_sizes, std::int64_t group) {
  std::int64_t cols = 0;
  for (const std::int64_t size : set_sizes) cols = round_up(cols, group) + size;
  return cols;
}

/// Larger groups make faster kernels, so they may take a tenth more memory.
std::int64_t choose_group(std::span<const std::int64_t> set_sizes, const Format& format) {
  const auto row_bits = [&](std::int64_t group) {
    const std::int64_t cols = padded_cols(set_sizes, group);
    return (cols * format.bits) +
           (ceil_div(cols, group) * 8 * (format.scale_bytes() + format.offset_bytes()));
  };
  std::vector<std::int64_t> groups = {
      format.group != 0 ? format.group : round_up(std::ranges::max(set_sizes), kSmallestGroup)};
  while (groups.back() > kSmallestGroup) {
    groups.push_back(
        static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(groups.back() - 1))));
  }
  const std::int64_t least = row_bits(std::ranges::min(groups, {}, row_bits));
  return *std::ranges::find_if(groups,
                               [&](auto group) { return row_bits(group) * 10 <= least * 11; });
}

}  // namespace

std::int64_t ColumnOrder::permuted_cols() const {
  return columns.front() == 0 && std::ranges::is_sorted(columns) ? 0 : std::ssize(columns);
}

ColumnOrder order_by_label(std::span<const std::int32_t> label_of_col, const Format& format) {
  std::vector<std::int32_t> sorted(label_of_col.size());
  std::iota(sorted.begin(), sorted.end(), 0);
  std::ranges::stable_sort(sorted, {}, [&](std::int32_t col) { return label_of_col[col]; });

  std::vector<std::int64_t> set_sizes;
  for (std::size_t i = 0; i < sorted.size(); ++i) {
    if (i == 0 || label_of_col[sorted[i]] != label_of_col[sorted[i - 1]]) set_sizes.push_back(0);
    ++set_sizes.back();
  }
  if (set_sizes.size() == 1) return {format.group, sorted};

  const std::int64_t group = choose_group(set_sizes, format);
  require(padded_cols(set_sizes, group) <= kMaxDimension, "padded to whole groups, K is ",
          padded_cols(set_sizes, group), "; expected at most ", kMaxDimension);
  ColumnOrder order{static_cast<int>(group), {}};
  auto next = sorted.begin();
  for (const std::int64_t size : set_sizes) {
    order.columns.resize(round_up(std::ssize(order.columns), group), -1);
    order.columns.insert(order.columns.end(), next, next + size);
    next += size;
  }
  return order;
}

Regrouping::Regrouping(const ColumnOrder& order, const ColumnSources& sources, int bits)
    : bits_(bits), stored_cols_(std::ssize(order.columns)) {
  const auto [lowest, highest] = std::ranges::minmax(sources.position);
  first_ = std::int64_t{lowest} / 8 * 8;
  count_ = round_up(highest + 1 - first_, 8);
  positions_.assign(round_up(stored_cols_, 8), static_cast<std::int32_t>(count_));

  const std::int64_t group_cols = order.group != 0 ? order.group : stored_cols_;
  groups_.assign(ceil_div(stored_cols_, group_cols), -1);
  for (std::int64_t k = 0; k < stored_cols_; ++k) {
    const std::int32_t col = order.columns[k];
    if (col >= 0) {
      positions_[k] = static_cast<std::int32_t>(sources.position[col] - first_);
      groups_[k / group_cols] = sources.group[col];
    }
    contiguous_ = contiguous_ && col >= 0 && positions_[k] == k;
  }
}

void Regrouping::move_codes(std::span<const std::uint8_t> from, std::span<std::uint8_t> to,
                            std::vector<std::uint8_t>& scratch) const {
  const auto used = from.subspan(first_ * bits_ / 8, count_ * bits_ / 8);
  if (contiguous_) {
    std::ranges::copy(used, to.begin());
    clear_padding(to, stored_cols_ * bits_);
    return;
  }
  scratch.resize(count_ + 1 + positions_.size());
  const std::span codes = std::span(scratch).first(count_ + 1);
  const std::span gathered = std::span(scratch).last(positions_.size());
  expand_codes(used, bits_, codes.first(count_));
  codes.back() = 0;
  const std::span<const std::int32_t> positions = positions_;
  for (std::int64_t run = 0; run < std::ssize(positions) / 8; ++run) {
    std::uint64_t bytes = 0;
    for (int i = 0; i < 8; ++i) bytes |= std::uint64_t{codes[positions[(8 * run) + i]]} << (8 * i);
    store(gathered.data(), run, bytes);
  }
  compress_codes(gathered, bits_, to);
}

}  // namespace nybble
