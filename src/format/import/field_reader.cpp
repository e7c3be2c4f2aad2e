// `Fields::at` says what each field is. The bulk of a weight moves by whole words instead.

#include "format/import/field_reader.hpp"

#include <algorithm>
#include <array>
#include <functional>

#include "format/nibble_squares.hpp"
#include "support/arithmetic.hpp"
#include "support/word_square.hpp"

namespace nybble {
namespace {

/// Rows of a transposed tensor lie pages apart, where the processor does not read ahead by itself.
constexpr std::int64_t kLinesAhead = 32;

void prefetch(const std::uint8_t* bytes, std::int64_t size) {
  for (std::int64_t i = 0; i < size; i += 64) __builtin_prefetch(bytes + i, 0, 2);
  __builtin_prefetch(bytes + size - 1, 0, 2);
}

/// Fills each row with `words` words. `read(i, line)` gives the i-th of every row, and element j
/// of a line belongs to row `row_of(j)`.
template <class Word, class Read, class RowOf = std::identity>
void transpose(std::int64_t words, Grid<std::uint8_t> to, const Read& read, RowOf row_of = {}) {
  using Square = WordSquare<Word>;
  using Line = std::array<Word, kBandRows>;
  // A cache line of each row at a time keeps both sides' lines whole.
  constexpr int kSquares = 64 / Square::kLineBytes;
  std::array<Line, kSquares * Square::kSide> tile{};
  for (std::int64_t first = 0; first < words; first += std::ssize(tile)) {
    const std::int64_t count = std::min(std::ssize(tile), words - first);
    for (std::int64_t i = 0; i < count; ++i) read(first + i, tile[i]);
    for (std::int64_t j = 0; j < kBandRows; j += Square::kSide) {
      typename Square::Line rows[Square::kSide][kSquares];
      for (int s = 0; s < kSquares; ++s) {
        const Square square = Square::transposed(&tile[s * Square::kSide][j], sizeof(Line));
        for (int i = 0; i < Square::kSide; ++i) rows[i][s] = square.lines[i];
      }
      for (int i = 0; i < Square::kSide; ++i) {
        const std::int64_t row = row_of(j + i);
        if (row >= to.rows()) continue;
        copy_mostly<sizeof(rows[i])>(&to(row, first * std::int64_t{sizeof(Word)}), rows[i],
                                     count * sizeof(Word));
      }
    }
  }
}

/// `count` rows from `first` on, or as many as there are.
Grid<const std::uint8_t> at_most(Grid<const std::uint8_t> grid, std::int64_t first,
                                 std::int64_t count) {
  return grid.band(first, std::min(count, grid.rows() - first));
}

template <class Word>
void read_columns(Grid<const std::uint8_t> words, std::int64_t first_row, std::int64_t first_byte,
                  Grid<std::uint8_t> to) {
  constexpr std::int64_t kWordBytes = sizeof(Word);
  const auto from = at_most(words, first_byte / kWordBytes, to.cols() / kWordBytes);
  transpose<Word>(from.rows(), to, [&](std::int64_t i, std::array<Word, kBandRows>& line) {
    const std::int64_t start = first_row * kWordBytes;
    const std::int64_t size = to.rows() * kWordBytes;
    prefetch(&from(std::min(i + (kLinesAhead / 4), from.rows() - 1), start), size);
    copy_mostly<sizeof(line)>(line.data(), &from(i, start), size);
  });
}

void read_awq_codes(Grid<const std::uint8_t> columns, std::int64_t first_row,
                    std::int64_t first_byte, Grid<std::uint8_t> to) {
  const auto from = at_most(columns, 2 * first_byte, 2 * to.cols());
  static_assert(kBandRows == 8 * NibbleSquares::kCount);
  NibbleSquares squares;
  const auto read = [&](std::int64_t i, std::array<std::uint32_t, kBandRows>& line) {
    for (std::int64_t k = 8 * i; k < std::min((8 * i) + 8, from.rows()); ++k) {
      prefetch(&from(std::min(k + kLinesAhead, from.rows() - 1), first_row / 2), to.rows() / 2);
      copy_mostly<kBandRows / 2>(squares.lines[k % 8].data(), &from(k, first_row / 2),
                                 to.rows() / 2);
    }
    squares.transpose();
    for (int j = 0; j < 8; ++j) store(line.data(), j, squares.lines[awq_nibble(j)]);
  };
  transpose<std::uint32_t>(ceil_div(from.rows(), 8), to, read, [](std::size_t j) {
    return static_cast<std::int64_t>((j % NibbleSquares::kCount * 8) + (j / NibbleSquares::kCount));
  });
}

void read_interleaved(const Fields& from, std::int64_t first_row, std::int64_t first_byte,
                      Grid<std::uint8_t> to) {
  const Grid words(std::span(from.data, from.size), from.line_bytes / from.word_bytes);
  switch (from.word_bytes) {
    case 1: return read_columns<std::uint8_t>(words, first_row, first_byte, to);
    case 2: return read_columns<std::uint16_t>(words, first_row, first_byte, to);
    case 4: return read_columns<std::uint32_t>(words, first_row, first_byte, to);
    default: return read_columns<std::uint64_t>(words, first_row, first_byte, to);
  }
}

}  // namespace

void read_streams(const Fields& from, std::int64_t first_row, std::int64_t first_byte,
                  Grid<std::uint8_t> to) {
  assert(from.down == (from.order == Fields::Order::awq) && (from.addend == 0 || from.bits == 8));
  if (from.order == Fields::Order::interleaved)
    return read_interleaved(from, first_row, first_byte, to);
  const Grid lines(std::span(from.data, from.size), from.lines);
  if (from.order == Fields::Order::awq) return read_awq_codes(lines, first_row, first_byte, to);
  const std::int64_t count = std::min(lines.cols() - first_byte, to.cols());
  const auto addend = static_cast<std::uint8_t>(from.addend);
  for (std::int64_t i = 0; i < to.rows(); ++i) {
    const auto row = to.row(i).first(count);
    std::copy_n(&lines((first_row + i) / from.row_repeat, first_byte), count, row.begin());
    if (addend == 0) continue;
    for (std::uint8_t& byte : row) byte += addend;
  }
}

void read_elements(const Fields& from, std::int64_t first_row, Grid<std::uint8_t> to) {
  if (from.bits >= 8 && !from.down && from.order != Fields::Order::swizzled)
    return read_streams(from, first_row, 0, to);
  const Fields fields = from;  // Stores of bytes could change anything else.
  const auto read = [&](std::int64_t i, int col) {
    to(i, col) = fields.at(static_cast<int>(first_row + i), col);
  };
  if (fields.down) {
    for (int col = 0; col < to.cols(); ++col) {
      for (std::int64_t i = 0; i < to.rows(); ++i) read(i, col);
    }
  } else {
    for (std::int64_t i = 0; i < to.rows(); ++i) {
      for (int col = 0; col < to.cols(); ++col) read(i, col);
    }
  }
}

}  // namespace nybble
