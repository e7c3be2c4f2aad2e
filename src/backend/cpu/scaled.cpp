#include "backend/cpu/scaled.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>

#include "backend/cpu/minifloats.hpp"
#include "backend/cpu/tile_map.hpp"
#include "format/scaled_view.hpp"
#include "support/parallel.hpp"

namespace nybble::cpu {
namespace {

float scale_at(const ScaledView& matrix, std::int64_t index) {
  if (matrix.format.scale == Scale::f32) return load<float>(matrix.scales, index);
  const std::uint32_t byte = load<std::uint8_t>(matrix.scales, index);
  if (matrix.format.scale == Scale::e4m3) return code_values(Code::e4m3)[byte];
  const std::uint32_t top_mantissa_bit = byte == 0 || byte == 255 ? 1U << 22 : 0;  // 2^-127, NaN
  return std::bit_cast<float>((byte << 23) | top_mantissa_bit);
}

const std::uint8_t* codes_of(const ScaledView& matrix, std::int64_t row) {
  return static_cast<const std::uint8_t*>(matrix.codes) + (row * matrix.stride);
}

/// The codes of a panel's rows. Only whole tiles can be read in place.
void pack_codes(const ScaledView& matrix, const TileOrder& order, const PackedLayout& layout,
                std::int64_t panel, std::int64_t rows, std::byte* to) {
  const std::int64_t first_row = panel * layout.tile.rows;
  const std::int64_t width = layout.tile_bytes / layout.tile.rows;
  const std::int64_t whole = matrix.cols / layout.tile.cols;
  const std::span tiles(to + layout.tile_at(panel, 0), layout.tiles * layout.tile_bytes);
  order.pack_rows({codes_of(matrix, first_row), rows, whole * width, matrix.stride},
                  tiles.first(whole * layout.tile_bytes));
  if (whole == layout.tiles) return;
  constexpr int kMostRows = 16 * kStripPanels;
  std::array<std::uint8_t, std::size_t{kMostRows} * kRunSlots> bytes{};
  const Grid last(bytes.data(), rows, width, width);
  for (std::int64_t row = 0; row < rows; ++row) {
    std::memcpy(&last(row, 0), codes_of(matrix, first_row + row) + (whole * width),
                matrix.row_bytes() - (whole * width));
    clear_padding(last.row(row), (matrix.cols % layout.tile.cols) * matrix.format.bits);
  }
  order.pack_rows({bytes.data(), rows, width, width}, tiles.last(layout.tile_bytes));
}

}  // namespace

void decode_row(const ScaledView& matrix, std::int64_t row, float* to) {
  constexpr std::int64_t kRunCols = 256;
  const CodeValues& values = code_values(matrix.format.code);
  const int bits = matrix.format.bits;
  std::array<std::uint8_t, kRunCols> stream{};
  std::array<std::uint8_t, kRunCols> codes{};
  for (std::int64_t first = 0; first < matrix.cols; first += kRunCols) {
    const std::int64_t cols = std::min(kRunCols, matrix.cols - first);
    std::memcpy(stream.data(), codes_of(matrix, row) + (first * bits / 8),
                ceil_div(cols * bits, 8));
    expand_codes(stream, bits, codes);
    for (std::int64_t i = 0; i < cols; ++i) to[first + i] = values[codes[i]];
  }
  const std::int64_t group_cols = matrix.group_cols();
  for (std::int64_t first = 0, group = 0; first < matrix.cols; first += group_cols, ++group) {
    const float scale = scale_at(matrix, matrix.scale_index(row, group));
    for (float& value : std::span(to + first, std::min(group_cols, matrix.cols - first)))
      value *= scale;
  }
}

void pack_scaled(const ScaledView& matrix, const TileOrder& order, std::byte* to,
                 const Context& context) {
  const PackedLayout layout(spec_of(matrix), order.shape());
  const int size = matrix.format.scale_bytes();
  parallel_rows(context, layout.panels, layout.tile.rows * matrix.cols, [&](std::int64_t panel) {
    const std::int64_t first_row = panel * layout.tile.rows;
    const auto rows = std::min<std::int64_t>(layout.tile.rows, matrix.rows - first_row);
    pack_codes(matrix, order, layout, panel, rows, to);
    std::byte* records = to + layout.records_at(panel);
    std::fill_n(records, layout.panel_record_bytes, std::byte{0});
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t group = 0, groups = matrix.groups(); group < groups; ++group) {
        const std::int64_t from = matrix.scale_index(first_row + row, group) * size;
        copy_mostly<1>(records + layout.record.record_at(group) + (row * size),
                       static_cast<const std::byte*>(matrix.scales) + from, size);
      }
    }
  });
}

void clear_swizzle_padding(const MutableScaledView& matrix) {
  if (matrix.layout != ScaleLayout::swizzled) return;
  const std::int64_t groups = matrix.groups();
  for (std::int64_t row = 0; row < round_up(matrix.rows, 128); ++row) {
    for (auto group = row < matrix.rows ? groups : 0; group < round_up(groups, 4); ++group)
      store<std::uint8_t>(matrix.scales, matrix.scale_index(row, group), 0);
  }
}

void quantize_rows(const RowKernels& kernels, MatrixView from, const MutableScaledView& to,
                   ScaleRule rule, const Context& context) {
  const BlockQuantizer quantizer(to.format, rule, to.global.divides);
  clear_swizzle_padding(to);
  parallel_rows(context, from.rows, from.cols, [&](std::int64_t row) {
    kernels.quantize(rows_of(from, row), quantizer, to, row);
  });
}

float global_scale_of(const RowKernels& kernels, MatrixView matrix, const Format& format,
                      const Context& context) {
  std::atomic<std::uint32_t> largest = 0;
  parallel_rows(context, matrix.rows, matrix.cols, [&](std::int64_t row) {
    const std::uint32_t own = kernels.largest_finite(rows_of(matrix, row));
    for (std::uint32_t seen = largest; own > seen && !largest.compare_exchange_weak(seen, own);) {
    }
  });
  return BlockQuantizer(format, ScaleRule::cutlass, false).global_scale(largest);
}

}  // namespace nybble::cpu
