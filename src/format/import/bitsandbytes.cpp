// bitsandbytes quantizes the flattened matrix, high nibble first, so a block may cross rows.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "format/code_tables.hpp"
#include "format/element.hpp"
#include "format/import/source.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

void read_nibbles(std::span<const std::uint8_t> flat, std::int64_t cols, std::int64_t first_row,
                  std::int64_t first_byte, Grid<std::uint8_t> to) {
  const std::int64_t count = std::min(cols - (2 * first_byte), 2 * to.cols());
  for (std::int64_t i = 0; i < to.rows(); ++i) {
    const std::int64_t start = ((first_row + i) * cols) + (2 * first_byte);
    const auto from = flat.subspan(start / 2, ceil_div((start % 2) + count, 2));
    const auto stream = to.row(i);
    if (start % 2 == 0) {
      std::ranges::transform(from, stream.begin(), [](std::uint8_t pair) {
        return static_cast<std::uint8_t>((pair >> 4) | (pair << 4));
      });
      continue;
    }
    for (std::int64_t j = 0; j < ceil_div(count, 2); ++j) {
      stream[j] = (from[j] & 0x0FU) | (j + 1 < std::ssize(from) ? from[j + 1] & 0xF0U : 0);
    }
  }
}

/// The second level of double quantization.
struct NestedScales {
  Tensor table;
  Tensor scales;
  float offset;
  int run;

  NestedScales(const Arguments& arguments, std::int64_t blocks)
      : table(arguments.tensor("nested_quant_map")),
        scales(arguments.tensor("nested_absmax")),
        offset(static_cast<float>(arguments.find_number("nested_offset").value_or(NAN))),
        run(arguments.find_integer("nested_blocksize").value_or(kNestedRun)) {
    require(std::isfinite(offset), "'nested_offset' is missing or not finite");
    table.expect_type({ElementType::f32});
    table.expect_shape({kNestedTableSize});
    scales.expect_type({ElementType::f32});
    scales.expect_shape({ceil_div(blocks, run)});
  }

  [[nodiscard]] float expand(std::uint8_t code, std::int64_t block) const {
    return nested_scale(load<float>(table.view().data, code),
                        load<float>(scales.view().data, block / run), offset);
  }
};

void copy_floats(const Tensor& from, std::span<float> to) {
  std::memcpy(to.data(), from.view().data, to.size_bytes());
}

}  // namespace

PendingMatrix plan_bitsandbytes(std::string_view /*convention*/, const Arguments& arguments) {
  const Tensor& weight = arguments.tensor("weight");
  const Tensor& absmax = arguments.tensor("absmax");
  const Tensor& quant_map = arguments.tensor("quant_map");
  const int blocksize = arguments.integer("blocksize");
  require(blocksize % 16 == 0, "'blocksize' is ", blocksize, "; expected a multiple of 16");
  const std::int64_t rows = arguments.integer("rows");
  const std::int64_t cols = arguments.integer("cols");
  // The bytes may be labelled with any type, for the sake of sharded training.
  require(std::ssize(weight.bytes()) == ceil_div(rows * cols, 2), "tensor '", weight.name(),
          "' has ", weight.bytes().size(), " bytes; expected ", ceil_div(rows * cols, 2), " for [",
          rows, ",", cols, "]");
  const std::int64_t blocks = ceil_div(rows * cols, blocksize);
  absmax.expect_shape({blocks});
  quant_map.expect_shape({kCodeTableSize});
  CodeTable table{};
  for (int i = 0; i < kCodeTableSize; ++i) {
    table[i] = load_float(quant_map.view().data, quant_map.dtype(), i);
  }
  std::optional<NestedScales> nested;
  if (absmax.type() == ElementType::u8) {
    nested.emplace(arguments, blocks);
  } else {
    absmax.expect_type({ElementType::f32});
  }

  Source source{{table == kNf4Table ? Code::nf4 : Code::table, 4, 0, Scale::f32}, rows, cols};
  // Every row's blocks begin and end at multiples of this.
  const auto group = static_cast<int>(std::gcd(cols, blocksize));
  source.set_groups(absmax, cols / group, group);
  source.codes = std::bind_front(read_nibbles, weight.bytes(), cols);
  if (group == blocksize && (!nested || nested->run == kNestedRun)) {
    if (nested) source.format.scale = Scale::nested;
    source.scales = rows_of(absmax, rows);
  } else {
    source.scales = [=, from = absmax.bytes()](std::int64_t first_row, Grid<std::uint8_t> to) {
      for (std::int64_t i = 0; i < to.rows(); ++i) {
        for (std::int64_t g = 0; g < cols / group; ++g) {
          const std::int64_t block = (((first_row + i) * cols) + (g * group)) / blocksize;
          store(to.row(i).data(), g,
                nested ? nested->expand(from[block], block) : load<float>(from.data(), block));
        }
      }
    };
  }
  source.fill_tables = [table, nested](const MutablePlanes& planes) {
    std::ranges::copy(table, planes.code_table.begin());
    if (!nested || planes.nested_table.empty()) return;
    copy_floats(nested->table, planes.nested_table);
    copy_floats(nested->scales, planes.nested_scales);
    planes.nested_offset[0] = nested->offset;
  };
  return pending(std::move(source));
}

}  // namespace nybble
