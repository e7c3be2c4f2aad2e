#include "format/regroup.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "format/code_stream.hpp"
#include "format/nibble_squares.hpp"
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
  const auto [lowest, highest] = std::ranges::minmax(label_of_col);
  std::vector<std::int64_t> counts(highest - lowest + 1);
  for (const std::int32_t label : label_of_col) ++counts[label - lowest];
  std::vector<std::int64_t> set_sizes = counts;
  std::erase(set_sizes, 0);

  const std::int64_t group = set_sizes.size() == 1 ? format.group : choose_group(set_sizes, format);
  const std::int64_t pitch = std::max<std::int64_t>(group, 1);
  const std::int64_t cols = padded_cols(set_sizes, pitch);
  require(cols <= kMaxDimension, "padded to whole groups, K is ", cols, "; expected at most ",
          kMaxDimension);
  std::vector<std::int64_t> next(counts.size());
  std::transform_exclusive_scan(counts.begin(), counts.end(), next.begin(), std::int64_t{0},
                                std::plus(), [=](auto count) { return round_up(count, pitch); });
  ColumnOrder order{static_cast<int>(group), std::vector<std::int32_t>(cols, -1)};
  for (std::int32_t col = 0; col < std::ssize(label_of_col); ++col)
    order.columns[next[label_of_col[col] - lowest]++] = col;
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

void Regrouping::move_codes(Grid<const std::uint8_t> from, Grid<std::uint8_t> to) const {
  const Grid used(&from(0, first_ * bits_ / 8), to.rows(), count_ * bits_ / 8, from.stride());
  if (contiguous_) {
    for (std::int64_t i = 0; i < to.rows(); ++i) {
      std::ranges::copy(used.row(i), to.row(i).begin());
      clear_padding(to.row(i), stored_cols_ * bits_);
    }
  } else if (bits_ == 4) {
    gather_nibbles(used, to);
  } else {
    gather_bytes(used, to);
  }
}

void Regrouping::gather_bytes(Grid<const std::uint8_t> from, Grid<std::uint8_t> to) const {
  std::vector<std::uint8_t> codes(count_ + 1);
  std::vector<std::uint8_t> gathered(positions_.size());
  for (std::int64_t i = 0; i < to.rows(); ++i) {
    expand_codes(from.row(i), bits_, std::span(codes).first(count_));
    std::ranges::transform(positions_, gathered.begin(),
                           [of = codes.data()](std::int32_t at) { return of[at]; });
    compress_codes(gathered, bits_, to.row(i));
  }
}

/// Transposed, eight rows of a column are one word, and move at once.
void Regrouping::gather_nibbles(Grid<const std::uint8_t> from, Grid<std::uint8_t> to) const {
  constexpr std::int64_t kLineBytes = sizeof(NibbleSquares::Line);
  std::vector<NibbleSquares> source(ceil_div(from.cols(), kLineBytes) + 1);  // The last stays zero.
  const auto word_of = [&](std::int64_t col) -> const std::uint32_t* {
    if (col == count_) return source.back().lines[0].data();
    return &source[col / (2 * kLineBytes)].lines[col % 8][col / 8 % NibbleSquares::kCount];
  };
  std::vector<const std::uint32_t*> words(round_up(std::ssize(positions_), 2 * kLineBytes),
                                          word_of(count_));
  std::ranges::transform(positions_, words.begin(), word_of);

  for (std::int64_t row = 0; row < to.rows(); row += 8) {
    const std::int64_t rows = std::min<std::int64_t>(8, to.rows() - row);
    for (std::int64_t at = 0; at < from.cols(); at += kLineBytes) {
      NibbleSquares& squares = source[at / kLineBytes];
      for (std::int64_t i = 0; i < rows; ++i) {
        copy_mostly<kLineBytes>(squares.lines[i].data(), &from(row + i, at),
                                std::min(kLineBytes, from.cols() - at));
      }
      squares.transpose();
    }
    NibbleSquares squares;
    for (std::int64_t at = 0; at < to.cols(); at += kLineBytes) {
      for (std::size_t w = 0; w < NibbleSquares::kCount; ++w) {
        for (std::size_t j = 0; j < 8; ++j) squares.lines[j][w] = *words[(2 * at) + (8 * w) + j];
      }
      squares.transpose();
      for (std::int64_t i = 0; i < rows; ++i) {
        copy_mostly<kLineBytes>(&to(row + i, at), squares.lines[i].data(),
                                std::min(kLineBytes, to.cols() - at));
      }
    }
  }
}

}  // namespace nybble
