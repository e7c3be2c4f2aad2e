// GPTQ and AWQ, which store everything with N running fastest.

#include <algorithm>

#include "format/element.hpp"
#include "format/import/source.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

/// Version 1 stores z - 1, which for z = 0 either wraps within its field or, where the writer
/// subtracted from whole words, borrows from the next field.
Fields gptq_zeros(const Tensor& qzeros, std::int64_t groups, int bits, bool v1, bool borrow) {
  Fields zeros = rows_of(qzeros, groups, bits).transposed();
  if (!v1) return zeros;
  zeros.word_bytes = size_of(qzeros.type());
  zeros.carries = borrow && bits != 3;
  zeros.addend = zeros.carries ? ~std::uint64_t{0} / ((1U << bits) - 1) : 1;
  return zeros;
}

/// The value of the first `rows` fields of every group, if they all have the same.
std::optional<int> only_stored_value(const Tensor& qzeros, std::int64_t groups, std::int64_t rows,
                                     int bits) {
  const Grid stream(qzeros.bytes(), groups);
  const unsigned first = read_field(stream.row(0), bits, 0);
  for (std::int64_t n = 0; n < rows; ++n) {
    if (read_field(stream.row(0), bits, n) != first) return std::nullopt;
  }
  for (std::int64_t g = 1; g < groups; ++g) {
    if (!std::ranges::equal(stream.row(g), stream.row(0))) return std::nullopt;
  }
  return first;
}

Fields awq_columns(const Tensor& words, std::int64_t count) {
  Fields fields = rows_of(words, count, 4).transposed();
  fields.order = Fields::Order::awq;
  return fields;
}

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
  const std::int64_t used = (cols * bits) - ((qweight.rows() - 1) * word_bits);
  if (used == word_bits) return;
  const Tensor last = qweight[qweight.rows() - 1].on_host();
  for (std::int64_t n = 0; n < qweight.cols(); ++n) {
    for (std::int64_t bit = used; bit < word_bits; ++bit) {
      require(read_field(last.bytes(), 1, (n * word_bits) + bit) == 0, "tensor '", qweight.name(),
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
  const bool borrow = arguments.find_integer("zeros_borrow", 0).value_or(0) != 0;
  source.codes = columns_of(qweight, rows, bits);
  source.scales = columns_of(scales, rows);
  source.offsets = gptq_zeros(qzeros, source.groups, bits, v1, borrow);

  // A few asymmetric zero points could all be equal by chance.
  const bool check_label =
      arguments.find_integer("sym", 0).value_or(rows * source.groups >= 64 ? 1 : 0) != 0;
  return pending(rows, source.cols, [=] {
    const int middle = 1 << (bits - 1);
    const std::optional<int> stored =
        only_stored_value(qzeros.on_host(), source.groups, rows, bits);
    require(!check_label || stored != (v1 ? middle : middle - 1), "tensor '", qzeros.name(),
            "' holds only ", stored.value_or(0), ", as symmetric ", v1 ? "gptq_v2" : "gptq",
            " does, but its format is given as ", v1 ? "gptq" : "gptq_v2");
    Source checked = source;
    if (stored == (v1 ? middle - 1 : middle)) {
      checked.format.offset = Offset::none;
      checked.offsets = Fields{};
    }
    return checked;
  });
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
  source.codes = awq_columns(qweight, source.cols);
  source.scales = columns_of(scales, source.rows);
  source.offsets = awq_columns(qzeros, source.groups);
  return pending(std::move(source));
}

}  // namespace nybble
