// GPTQ and AWQ store everything with N running fastest, so importing them is transposing.

#include <algorithm>
#include <array>
#include <functional>

#include "format/element.hpp"
#include "format/import/source.hpp"
#include "format/nibble_squares.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"
#include "support/word_square.hpp"

namespace nybble {
namespace {

/// Rows of these tensors lie pages apart, where the processor does not read ahead by itself.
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

CodeReader columns_of(const Tensor& tensor) {
  const Grid words(tensor.bytes(), tensor.rows());
  switch (size_of(tensor.type())) {
    case 1: return std::bind_front(read_columns<std::uint8_t>, words);
    case 2: return std::bind_front(read_columns<std::uint16_t>, words);
    case 4: return std::bind_front(read_columns<std::uint32_t>, words);
    default: return std::bind_front(read_columns<std::uint64_t>, words);
  }
}

RowReader whole_columns_of(const Tensor& tensor) {
  return [read = columns_of(tensor)](std::int64_t first_row, Grid<std::uint8_t> to) {
    read(first_row, 0, to);
  };
}

/// The nibble of an AWQ word that holds each of its eight columns.
constexpr std::array<int, 8> kAwqNibble = {0, 4, 1, 5, 2, 6, 3, 7};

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
    for (std::size_t j = 0; j < 8; ++j) store(line.data(), j, squares.lines[kAwqNibble[j]]);
  };
  transpose<std::uint32_t>(ceil_div(from.rows(), 8), to, read, [](std::size_t j) {
    return static_cast<std::int64_t>((j % NibbleSquares::kCount * 8) + (j / NibbleSquares::kCount));
  });
}

/// GPTQ's zero points. Version 1 stores z - 1, which for z = 0 either wraps within its field or,
/// where the writer subtracted from whole words, borrows from the next field.
struct GptqZeros {
  Grid<const std::uint8_t> stream;
  int bits;
  int stored_less;
  int fields_that_borrow;  ///< In a word; 1 if fields wrap.

  void operator()(std::int64_t first_row, Grid<std::uint8_t> to) const {
    for (std::int64_t g = 0; g < to.cols(); ++g) {
      unsigned carry = 0;
      for (std::int64_t i = 0; i < to.rows(); ++i) {
        if ((i & (fields_that_borrow - 1)) == 0) carry = 0;
        const unsigned sum = read_field(stream.row(g), bits, first_row + i) + stored_less + carry;
        to(i, g) = sum & ((1U << bits) - 1);
        carry = sum >> bits;
      }
    }
  }

  /// The value of the first `rows` fields of every group, if they all have the same.
  [[nodiscard]] std::optional<int> only_stored_value(std::int64_t rows) const {
    const unsigned first = read_field(stream.row(0), bits, 0);
    for (std::int64_t n = 0; n < rows; ++n) {
      if (read_field(stream.row(0), bits, n) != first) return std::nullopt;
    }
    for (std::int64_t g = 1; g < stream.rows(); ++g) {
      if (!std::ranges::equal(stream.row(g), stream.row(0))) return std::nullopt;
    }
    return first;
  }
};

int gptq_bits(const Arguments& arguments, std::int64_t rows, int word_bits) {
  std::optional<int> bits = arguments.find_integer("bits");
  const Tensor& qzeros = arguments.tensor("qzeros");
  if (!bits) {
    require(qzeros.cols() * word_bits % rows == 0 && rows * 2 >= word_bits, "tensor '",
            qzeros.name(), "' does not tell the width of the codes for N = ", rows,
            "; expected 'bits'");
    bits = static_cast<int>(std::min(qzeros.cols() * word_bits / rows, kMaxDimension));
  }
  if (*bits != 2 && *bits != 4 && *bits != 8 && (*bits != 3 || word_bits != 32)) {
    fail(ErrorKind::unsupported, "GPTQ with ", *bits, "-bit codes in ", word_bits,
         "-bit words is not supported; expected 2, 3, 4 or 8 bits");
  }
  return *bits;
}

/// The last words may hold more than `cols` codes, but then nothing else than zeros.
void expect_padding(const Tensor& qweight, std::int64_t cols, int bits, int word_bits) {
  const auto last = Grid(qweight.bytes(), qweight.rows()).row(qweight.rows() - 1);
  const std::int64_t used = (cols * bits) - ((qweight.rows() - 1) * word_bits);
  for (std::int64_t n = 0; n < qweight.cols(); ++n) {
    for (std::int64_t bit = used; bit < word_bits; ++bit) {
      require(read_field(last, 1, (n * word_bits) + bit) == 0, "tensor '", qweight.name(),
              "' has codes beyond K = ", cols, ", the length of g_idx; expected zeros as padding");
    }
  }
}

}  // namespace

PendingMatrix plan_gptq(std::string_view convention, const Arguments& arguments) {
  const Tensor& qweight = arguments.tensor("qweight");
  const Tensor& qzeros = arguments.tensor("qzeros");
  const Tensor& scales = arguments.tensor("scales");
  require(is_integer(qweight.type()), "tensor '", qweight.name(), "' holds ",
          name_of(qweight.type()), "; expected integers");
  qzeros.expect_type({qweight.type()});
  const int word_bits = 8 * size_of(qweight.type());
  const std::int64_t rows = qweight.cols();
  const int bits = gptq_bits(arguments, rows, word_bits);

  Source source{{Code::integer, bits, 0, scale_of(scales.dtype()), Offset::zero_point}, rows};
  source.group_of_col = arguments.find("g_idx");
  source.cols =
      source.group_of_col ? source.group_of_col->size() : qweight.rows() * word_bits / bits;
  scales.expect_shape({scales.rows(), rows});
  qzeros.expect_shape({scales.rows(), ceil_div(rows * bits, word_bits)});
  require(qweight.rows() == ceil_div(source.cols * bits, word_bits), "tensor '", qweight.name(),
          "' has ", qweight.rows(), " rows; expected ", ceil_div(source.cols * bits, word_bits),
          " for ", bits, "-bit codes and K = ", source.cols, ", the length of g_idx");
  if (source.group_of_col) expect_padding(qweight, source.cols, bits, word_bits);
  // Early writers left g_idx zeroed unless they had reordered the groups.
  if (source.group_of_col && source.group_of_col->holds_only(0)) source.group_of_col.reset();
  source.set_groups(scales, scales.rows(), arguments.find_integer("group_size", -1));

  const bool v1 = convention == "gptq";
  const bool borrow = arguments.find_integer("zeros_borrow", 0).value_or(0) != 0 && bits != 3;
  const GptqZeros zeros{
      {qzeros.bytes(), source.groups}, bits, v1 ? 1 : 0, borrow ? word_bits / bits : 1};
  source.read_codes = columns_of(qweight);
  source.read_scales = whole_columns_of(scales);
  source.read_offsets = zeros;

  // A few asymmetric zero points could all be equal by chance.
  const bool check_label =
      arguments.find_integer("sym", 0).value_or(rows * source.groups >= 64 ? 1 : 0) != 0;
  return {rows, source.cols, [=, name = qzeros.name()](const Shard& shard, const Context& context) {
            const int middle = 1 << (bits - 1);
            const std::optional<int> stored = zeros.only_stored_value(rows);
            require(!check_label || stored != (v1 ? middle : middle - 1), "tensor '", name,
                    "' holds only ", stored.value_or(0), ", as symmetric ", v1 ? "gptq_v2" : "gptq",
                    " does, but its format is given as ", v1 ? "gptq" : "gptq_v2");
            Source checked = source;
            if (stored == middle - zeros.stored_less) checked.format.offset = Offset::none;
            return assemble(checked, shard, context);
          }};
}

PendingMatrix plan_awq(std::string_view /*convention*/, const Arguments& arguments) {
  const Tensor& qweight = arguments.tensor("qweight");
  const Tensor& qzeros = arguments.tensor("qzeros");
  const Tensor& scales = arguments.tensor("scales");
  if (const int bits = arguments.find_integer("bits").value_or(4); bits != 4) {
    fail(ErrorKind::unsupported, "AWQ with ", bits, "-bit codes is not supported; expected 4");
  }
  qweight.expect_type({ElementType::i32, ElementType::u32});
  qzeros.expect_type({ElementType::i32, ElementType::u32});

  Source source{{Code::integer, 4, 0, scale_of(scales.dtype()), Offset::zero_point},
                8 * qweight.cols(),
                qweight.rows()};
  scales.expect_shape({scales.rows(), source.rows});
  qzeros.expect_shape({scales.rows(), qweight.cols()});
  source.set_groups(scales, scales.rows(), arguments.find_integer("group_size", -1));
  source.read_codes = std::bind_front(read_awq_codes, Grid(qweight.bytes(), source.cols));
  source.read_scales = whole_columns_of(scales);
  source.read_offsets = [zeros = Grid(qzeros.bytes(), source.groups)](std::int64_t first_row,
                                                                      Grid<std::uint8_t> to) {
    for (std::int64_t g = 0; g < to.cols(); ++g) {
      for (std::int64_t i = 0; i < to.rows(); ++i) {
        to(i, g) = read_field(zeros.row(g), 4, first_row + (i / 8 * 8) + kAwqNibble[i % 8]);
      }
    }
  };
  return pending(std::move(source));
}

}  // namespace nybble
