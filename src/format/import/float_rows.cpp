// Small floats stored row by row: NVFP4, the MX formats and FP8.

#include <algorithm>
#include <vector>

#include "format/code_stream.hpp"
#include "format/element.hpp"
#include "format/import/source.hpp"
#include "nybble/scaled_view.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

/// 8-bit codes come with their own type, or as bytes from libraries that lack it.
void expect_byte_codes(const Tensor& codes, const Format& format) {
  if (format.bits != 8) {
    codes.expect_type({ElementType::u8, ElementType::i8});
  } else {
    codes.expect_type(
        {format.code == Code::e5m2 ? ElementType::e5m2 : ElementType::e4m3, ElementType::u8});
  }
}

CodeReader one_code_a_byte(const Tensor& codes, int bits) {
  return [from = Grid(codes.bytes(), codes.rows()), name = codes.name(), bits](
             std::int64_t first_row, std::int64_t first_byte, Grid<std::uint8_t> to) {
    const std::int64_t first = first_byte * 8 / bits;
    const std::int64_t count = std::min(from.cols() - first, to.cols() * 8 / bits);
    std::vector<std::uint8_t> padded(round_up(count, 8));
    for (std::int64_t i = 0; i < to.rows(); ++i) {
      std::ranges::copy(from.row(first_row + i).subspan(first, count), padded.begin());
      const int largest = std::ranges::max(padded);
      require(largest < (1 << bits), "tensor '", name, "' holds ", largest, "; expected one ", bits,
              "-bit code in each byte");
      compress_codes(padded, bits, to.row(i));
    }
  };
}

Fields swizzled_tiles(const Tensor& scales, const Source& source) {
  ScaledView view = {.format = source.format, .rows = source.rows, .cols = source.cols};
  view.layout = ScaleLayout::swizzled;
  require(scales.size() == view.scale_count(), "tensor '", scales.name(), "' has ", scales.size(),
          " elements; expected ", view.scale_count(), " in swizzled tiles");
  return {scales.bytes().data(),  scales.size(), view.rows, view.groups(), 8,
          Fields::Order::swizzled};
}

}  // namespace

PendingMatrix plan_microscaled(std::string_view convention, const Arguments& arguments) {
  Source source{Format::parse(convention)};
  const Format& format = source.format;
  Tensor codes = arguments.tensor("codes");
  const Tensor& scales = arguments.tensor("scales");
  if (codes.rank() == 3 && codes.size() != 0) {  // [N, groups, bytes], as gpt-oss has them.
    codes = codes.reshaped({codes.shape()[0], codes.size() / codes.shape()[0]});
  }
  expect_byte_codes(codes, format);
  scales.expect_type(
      {format.scale == Scale::e4m3 ? ElementType::e4m3 : ElementType::e8m0, ElementType::u8});

  source.rows = codes.rows();
  const bool swizzled = arguments.find_number("swizzled").value_or(0) != 0;
  const std::optional<int> cols = arguments.find_integer("cols");
  const std::int64_t cols_if_unpacked = swizzled ? cols.value_or(0) : scales.cols() * format.group;
  const bool unpacked = format.bits == 6 && codes.cols() == cols_if_unpacked;
  source.cols = unpacked ? codes.cols() : codes.cols() * 8 / format.bits;
  require(!cols || *cols == source.cols, "tensor '", codes.name(), "' holds ", source.cols,
          " columns; expected cols = ", cols.value_or(0));
  if (!swizzled) scales.expect_shape({source.rows, ceil_div(source.cols, format.group)});
  source.set_groups(scales, ceil_div(source.cols, format.group), format.group);
  source.codes = rows_of(codes, source.rows, format.bits);
  if (unpacked) source.codes = one_code_a_byte(codes, format.bits);
  source.scales = swizzled ? swizzled_tiles(scales, source) : rows_of(scales, source.rows);
  source.global_scale = RowFactors::from(arguments, source.rows);
  return pending(std::move(source));
}

PendingMatrix plan_fp8(std::string_view convention, const Arguments& arguments) {
  const Tensor& codes = arguments.tensor("codes");
  const Tensor& scales = arguments.tensor("scales");
  Source source{
      {codes.type() == ElementType::e5m2 ? Code::e5m2 : Code::e4m3, 8}, codes.rows(), codes.cols()};
  expect_byte_codes(codes, source.format);
  source.codes = rows_of(codes, source.rows);
  if (convention == "fp8") {
    source.set_float_scales(scales, arguments);
    return pending(std::move(source));
  }
  const int block_rows = arguments.find_integer("block_rows").value_or(128);
  const int block_cols = arguments.find_integer("block_cols").value_or(128);
  const bool powers_of_two = scales.type() == ElementType::e8m0 || scales.type() == ElementType::u8;
  source.format.scale = powers_of_two ? Scale::e8m0 : scale_of(scales.dtype());
  source.format.scale_rows = block_rows;
  const Shape grid = {ceil_div(source.rows, block_rows), ceil_div(source.cols, block_cols)};
  scales.expect_shape(grid);
  source.set_groups(scales, grid[1], block_cols);
  source.scales = repeated_rows_of(scales, grid[0], block_rows);
  return pending(std::move(source));
}

}  // namespace nybble
