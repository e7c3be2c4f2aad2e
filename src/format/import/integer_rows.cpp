// Integer codes stored row by row: compressed-tensors and ONNX Runtime's MatMulNBits.

#include <algorithm>
#include <cmath>

#include "format/element.hpp"
#include "format/import/source.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

/// Signed bytes as unsigned codes of `bits`.
Fields made_unsigned(Fields bytes, int bits) {
  bytes.addend = 1U << (bits - 1);
  return bytes;
}

void set_signed_zeros(Source& source, const Tensor& zeros, std::int64_t scale_rows) {
  zeros.expect_type({ElementType::i8});
  zeros.expect_shape({scale_rows, source.groups});
  source.format.offset = Offset::zero_point;
  source.offsets = made_unsigned(repeated_rows_of(zeros, scale_rows, source.rows / scale_rows),
                                 source.format.bits);
}

std::int64_t extent_at(const Tensor& shape, int axis) {
  const double extent = shape.at(axis);
  require(extent >= 1 && extent <= kMaxDimension && extent == std::floor(extent), "tensor '",
          shape.name(), "' holds ", extent, "; expected N and K from 1 to ", kMaxDimension);
  return static_cast<std::int64_t>(extent);
}

void expect_shape_or_flat(const Tensor& tensor, const Shape& shape) {
  if (tensor.rank() != 1 || tensor.size() != element_count(tensor.name(), shape)) {
    tensor.expect_shape(shape);
  }
}

/// Rows of floats of any type, as f32.
RowReader widened_rows(const Tensor& tensor) {
  return [bytes = tensor.bytes(), dtype = tensor.dtype()](std::int64_t first_row,
                                                          Grid<std::uint8_t> to) {
    const std::int64_t count = to.cols() / 4;
    for (std::int64_t i = 0; i < to.rows(); ++i) {
      for (std::int64_t g = 0; g < count; ++g) {
        store(to.row(i).data(), g, load_float(bytes.data(), dtype, ((first_row + i) * count) + g));
      }
    }
  };
}

void set_nbits_zeros(Source& source, const Tensor& zeros, const Tensor& scales) {
  const int bits = source.format.bits;
  if (zeros.type() == ElementType::u8) {
    expect_shape_or_flat(zeros, {source.rows, ceil_div(source.groups * bits, 8)});
    source.format.offset = Offset::zero_point;
    source.offsets = rows_of(zeros, source.rows, bits);
    return;
  }
  expect_shape_or_flat(zeros, {source.rows, source.groups});
  source.format.offset = Offset::float_zero;
  source.offsets = rows_of(zeros, source.rows);
  if (zeros.dtype() != scales.dtype()) {
    source.format.scale = Scale::f32;
    source.scales = widened_rows(scales);
    source.offsets = widened_rows(zeros);
  }
}

}  // namespace

PendingMatrix plan_pack_quantized(std::string_view /*convention*/, const Arguments& arguments) {
  const Tensor& packed = arguments.tensor("weight_packed");
  const Tensor& shape = arguments.tensor("weight_shape");
  const int bits = checked_bits(arguments.integer("bits"));
  packed.expect_type({ElementType::i32, ElementType::u32});
  shape.expect_shape({2});

  Source source{{Code::integer, bits}, extent_at(shape, 0), extent_at(shape, 1)};
  const std::int64_t words = ceil_div(source.cols * bits, 32);
  if (packed.cols() != words && packed.cols() == ceil_div(source.cols, 32 / bits)) {
    fail(ErrorKind::unsupported, "tensor '", packed.name(), "' has ", 32 / bits, " codes of ", bits,
         " bits in each word, as older compressed-tensors wrote them; save it with a current one");
  }
  packed.expect_shape({source.rows, words});
  source.codes = rows_of(packed, source.rows, bits);
  if (const auto g_idx = arguments.find("weight_g_idx")) {
    g_idx->expect_shape({source.cols});
    // It is created full of -1, and stays so unless groups are reordered.
    if (!g_idx->holds_only(-1)) source.group_of_col = g_idx;
  }
  const std::int64_t scale_rows =
      source.set_float_scales(arguments.tensor("weight_scale"), arguments);
  const std::optional<Tensor> zeros = arguments.find("weight_zero_point");
  if (zeros && zeros->type() == ElementType::i8) {
    set_signed_zeros(source, *zeros, scale_rows);
  } else if (zeros) {
    zeros->expect_type({ElementType::i32, ElementType::u32});
    zeros->expect_shape({ceil_div(source.rows * bits, 32), source.groups});
    source.format.offset = Offset::zero_point;
    source.offsets = columns_of(*zeros, source.groups, bits).transposed();
  }
  return pending(std::move(source));
}

PendingMatrix plan_int8(std::string_view /*convention*/, const Arguments& arguments) {
  const Tensor& codes = arguments.tensor("codes");
  codes.expect_type({ElementType::i8});
  Source source{{Code::integer, 8}, codes.rows(), codes.cols()};
  source.codes = made_unsigned(rows_of(codes, source.rows), 8);
  const std::int64_t scale_rows = source.set_float_scales(arguments.tensor("scales"), arguments);
  if (const auto zeros = arguments.find("zero_points"))
    set_signed_zeros(source, *zeros, scale_rows);
  return pending(std::move(source));
}

PendingMatrix plan_matmul_nbits(std::string_view /*convention*/, const Arguments& arguments) {
  if (const int order = arguments.find_integer("weight_prepacked", -1).value_or(0); order != 0) {
    fail(
        ErrorKind::unsupported, "'weight_prepacked' is ", order,
        ": the bytes of B are reordered for a CUTLASS kernel; export the model without prepacking");
  }
  const Tensor& codes = arguments.tensor("B");
  const Tensor& scales = arguments.tensor("scales");
  const int bits = checked_bits(arguments.find_integer("bits").value_or(4));
  const int block_size = arguments.integer("block_size");
  require(block_size % 8 == 0, "'block_size' is ", block_size, "; expected a multiple of 8");

  Source source{{Code::integer, bits, 0, scale_of(scales.dtype())},
                arguments.integer("N"),
                arguments.integer("K")};
  const std::int64_t blocks = ceil_div(source.cols, block_size);
  const std::int64_t block_bytes = std::int64_t{block_size} / 8 * bits;
  codes.expect_type({ElementType::u8});
  if (!codes.has_shape({source.rows, blocks * block_bytes})) {
    expect_shape_or_flat(codes, {source.rows, blocks, block_bytes});
  }
  expect_shape_or_flat(scales, {source.rows, blocks});
  source.group_of_col = arguments.find("g_idx");
  if (source.group_of_col && !source.group_of_col->has_shape({blocks * block_size})) {
    source.group_of_col->expect_shape({source.cols});
  }
  source.set_groups(scales, blocks, block_size);
  source.codes = rows_of(codes, source.rows, bits);
  source.scales = rows_of(scales, source.rows);
  if (const auto zeros = arguments.find("zero_points")) set_nbits_zeros(source, *zeros, scales);
  return pending(std::move(source));
}

}  // namespace nybble
