// Integer codes stored row by row: compressed-tensors and ONNX Runtime's MatMulNBits.

#include <algorithm>
#include <cmath>

#include "format/element.hpp"
#include "format/import/source.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

/// Signed bytes as unsigned codes.
void make_unsigned(Grid<std::uint8_t> bytes, int bits) {
  const unsigned middle = 1U << (bits - 1);
  for (std::int64_t i = 0; i < bytes.rows(); ++i) {
    for (std::uint8_t& code : bytes.row(i)) code += middle;
  }
}

void set_signed_zeros(Source& source, const Tensor& zeros, std::int64_t scale_rows) {
  zeros.expect_type({ElementType::i8});
  zeros.expect_shape({scale_rows, source.groups});
  source.format.offset = Offset::zero_point;
  source.read_offsets = [read = rows_of(zeros, scale_rows, source.rows / scale_rows),
                         bits = source.format.bits](std::int64_t first_row, Grid<std::uint8_t> to) {
    read(first_row, to);
    make_unsigned(to, bits);
  };
}

/// compressed-tensors packs zero points down N, in 32-bit words.
RowReader zeros_packed_down(const Tensor& zeros, std::int64_t groups, int bits) {
  return [bytes = zeros.bytes(), groups, bits](std::int64_t first_row, Grid<std::uint8_t> to) {
    for (std::int64_t i = 0; i < to.rows(); ++i) {
      const std::int64_t word = (first_row + i) * bits / 32;
      const std::int64_t shift = (first_row + i) * bits % 32;
      for (std::int64_t g = 0; g < groups; ++g) {
        std::uint64_t window = load<std::uint32_t>(bytes.data(), (word * groups) + g);
        if (shift + bits > 32) {
          window |= std::uint64_t{load<std::uint32_t>(bytes.data(), ((word + 1) * groups) + g)}
                    << 32;
        }
        to(i, g) = (window >> shift) & ((1U << bits) - 1);
      }
    }
  };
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
    source.read_offsets = [from = Grid(zeros.bytes(), source.rows), bits](std::int64_t first_row,
                                                                          Grid<std::uint8_t> to) {
      for (std::int64_t i = 0; i < to.rows(); ++i) {
        for (std::int64_t g = 0; g < to.cols(); ++g)
          to(i, g) = read_field(from.row(first_row + i), bits, g);
      }
    };
    return;
  }
  expect_shape_or_flat(zeros, {source.rows, source.groups});
  source.format.offset = Offset::float_zero;
  source.read_offsets = rows_of(zeros, source.rows);
  if (zeros.dtype() != scales.dtype()) {
    source.format.scale = Scale::f32;
    source.read_scales = widened_rows(scales);
    source.read_offsets = widened_rows(zeros);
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
  source.read_codes = streams_of(packed, source.rows);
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
    source.read_offsets = zeros_packed_down(*zeros, source.groups, bits);
  }
  return pending(std::move(source));
}

PendingMatrix plan_int8(std::string_view /*convention*/, const Arguments& arguments) {
  const Tensor& codes = arguments.tensor("codes");
  codes.expect_type({ElementType::i8});
  Source source{{Code::integer, 8}, codes.rows(), codes.cols()};
  source.read_codes = [read = streams_of(codes, source.rows)](
                          std::int64_t first_row, std::int64_t first_byte, Grid<std::uint8_t> to) {
    read(first_row, first_byte, to);
    make_unsigned(to, 8);
  };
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
  source.read_codes = streams_of(codes, source.rows);
  source.read_scales = rows_of(scales, source.rows);
  if (const auto zeros = arguments.find("zero_points")) set_nbits_zeros(source, *zeros, scales);
  return pending(std::move(source));
}

}  // namespace nybble
