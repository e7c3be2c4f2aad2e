// One walk over the buffer serves both directions; a `Packer` or an `Unpacker` does the moving.

#include "layout/packing.hpp"

#include <algorithm>
#include <cassert>
#include <cstring>
#include <type_traits>
#include <vector>

#include "format/code_stream.hpp"
#include "support/grid.hpp"
#include "support/parallel.hpp"

namespace nybble {
namespace {

/// The rows of a tile that exist in the matrix, as pieces of the canonical code stream.
template <class Byte>
Grid<Byte> tile_streams(const PackedLayout& layout, std::span<Byte> codes, std::int64_t panel,
                        std::int64_t tile) {
  const MatrixSpec& spec = layout.spec;
  const std::int64_t first_row = panel * layout.tile.rows;
  const std::int64_t width = layout.tile_bytes / layout.tile.rows;
  return {&Grid(codes, spec.rows)(first_row, tile * width),
          std::min<std::int64_t>(layout.tile.rows, spec.rows - first_row),
          std::min(width, spec.code_stride() - (tile * width)), spec.code_stride()};
}

struct Packer {
  std::span<std::byte> buffer;

  void bytes(const void* canonical, std::int64_t position, std::size_t size) const {
    assert(position + size <= buffer.size());
    std::memcpy(&buffer[position], canonical, size);
  }
  void nibble(std::uint8_t canonical, std::int64_t position, int shift) const {
    buffer[position] |= static_cast<std::byte>(canonical << shift);
  }
  void clear(std::int64_t position, std::int64_t size) const {
    std::ranges::fill(buffer.subspan(position, size), std::byte{0});
  }
  void tile(const PackedLayout& layout, const TileOrder& order, Grid<const std::uint8_t> streams,
            std::int64_t position, std::span<std::uint8_t> codes,
            TileOrder::Scratch& scratch) const {
    const int bits = layout.spec.format.bits;
    const std::int64_t cols = streams.cols() * 8 / bits;
    if (streams.rows() * cols < std::ssize(codes)) std::ranges::fill(codes, 0);
    const Grid rows(codes, layout.tile.rows);
    for (std::int64_t row = 0; row < streams.rows(); ++row) {
      expand_codes(streams.row(row), bits, rows.row(row).first(cols));
    }
    order.pack(codes, buffer.subspan(position, layout.tile_bytes), scratch);
  }
};

struct Unpacker {
  std::span<const std::byte> buffer;

  void bytes(void* canonical, std::int64_t position, std::size_t size) const {
    assert(position + size <= buffer.size());
    std::memcpy(canonical, &buffer[position], size);
  }
  void nibble(std::uint8_t& canonical, std::int64_t position, int shift) const {
    canonical = static_cast<std::uint8_t>(buffer[position] >> shift) & 15;
  }
  void clear(std::int64_t /*position*/, std::int64_t /*size*/) const {}
  void tile(const PackedLayout& layout, const TileOrder& order, Grid<std::uint8_t> streams,
            std::int64_t position, std::span<std::uint8_t> codes,
            TileOrder::Scratch& scratch) const {
    const int bits = layout.spec.format.bits;
    order.unpack(buffer.subspan(position, layout.tile_bytes), codes, scratch);
    const Grid rows(codes, layout.tile.rows);
    for (std::int64_t row = 0; row < streams.rows(); ++row) {
      compress_codes(rows.row(row).first(streams.cols() * 8 / bits), bits, streams.row(row));
    }
  }
};

template <class Mover, class Byte>
void move_codes(const Mover& mover, const PackedLayout& layout, const TileOrder& order,
                std::span<Byte> plane, std::int64_t panel, std::span<std::uint8_t> codes,
                TileOrder::Scratch& scratch) {
  if constexpr (std::is_same_v<Mover, Packer>) {
    if (order.has_row_runs()) {
      const Grid first = tile_streams(layout, plane, panel, 0);
      const std::int64_t stride = layout.spec.code_stride();
      order.pack_rows(
          {&first(0, 0), first.rows(), stride, stride},
          mover.buffer.subspan(layout.tile_at(panel, 0), layout.tiles * layout.tile_bytes));
      return;
    }
  }
  for (std::int64_t tile = 0; tile < layout.tiles; ++tile) {
    mover.tile(layout, order, tile_streams(layout, plane, panel, tile), layout.tile_at(panel, tile),
               codes, scratch);
  }
}

/// Moves element i of each canonical row to or from its lane of the array at `position_of(i)`.
template <class Mover, class Element, class Position>
void move_lanes(const Mover mover, Grid<Element> rows, int size, const Position& position_of) {
  const auto move = [&]<int kSize>() {
    constexpr std::int64_t kPitch = kSize / sizeof(Element);
    const std::int64_t lanes = rows.rows();
    for (std::int64_t i = 0; i < rows.cols() / kPitch; ++i) {
      const std::int64_t position = position_of(i);
#pragma GCC unroll 8
      for (std::int64_t lane = 0; lane < lanes; ++lane)
        mover.bytes(&rows(lane, i * kPitch), position + (lane * kSize), kSize);
    }
  };
  if constexpr (sizeof(Element) == 1) {
    if (size == 1) move.template operator()<1>();
    if (size == 4) move.template operator()<4>();
  }
  if (size == 2) move.template operator()<2>();
}

template <class Mover, class AnyPlanes>
void move_records(const Mover& mover, const PackedLayout& layout, const AnyPlanes& planes,
                  std::int64_t panel) {
  const MatrixSpec& spec = layout.spec;
  const RecordShape record = layout.record;
  const std::int64_t start = layout.records_at(panel);
  const std::int64_t height = layout.tile.rows;
  const auto rows_of = [&](auto plane) {
    return Grid(plane, spec.rows)
        .band(panel * height, std::min(height, spec.rows - (panel * height)));
  };
  mover.clear(start, layout.panel_record_bytes);

  const auto scales_at = [=](std::int64_t g) { return start + record.record_at(g); };
  move_lanes(mover, rows_of(planes.scales), spec.format.scale_bytes(), scales_at);

  const Grid offsets = rows_of(planes.offsets);
  const auto offsets_at = [=](std::int64_t g) { return scales_at(g) + record.scale_bytes; };
  if (record.offset_bits == 4) {
    for (std::int64_t g = 0; g < offsets.cols(); ++g) {
      for (std::int64_t lane = 0; lane < offsets.rows(); ++lane)
        mover.nibble(offsets(lane, g), offsets_at(g) + (lane / 2), lane % 2 == 0 ? 0 : 4);
    }
  } else {
    move_lanes(mover, offsets, record.offset_bits / 8, offsets_at);
  }

  const auto header_at = [=](std::int64_t block) {
    return start + record.header_at(block << record.block_shift);
  };
  move_lanes(mover, rows_of(planes.block_scales), 2, header_at);
  move_lanes(mover, rows_of(planes.block_mins), 2,
             [=](std::int64_t block) { return header_at(block) + (2 * height); });
}

/// The mover's buffer starts at `origin` of the whole.
template <class Mover, class AnyPlanes>
void move_tables(const Mover& mover, const PackedLayout& layout, const AnyPlanes& planes,
                 std::int64_t origin) {
  const auto move_whole = [&](auto plane, std::int64_t position) {
    if (!plane.empty()) mover.bytes(plane.data(), position - origin, plane.size_bytes());
  };
  move_whole(planes.code_table, layout.code_table);
  move_whole(planes.nested_table, layout.nested_table);
  move_whole(planes.nested_offset, layout.nested_offset);
  move_whole(planes.nested_scales, layout.nested_scales);
  move_whole(planes.row_factors, layout.row_factors);
  move_whole(planes.permutation, layout.permutation);
}

template <class Mover, class AnyPlanes>
void move_matrix(const Mover& mover, const PackedLayout& layout, const TileOrder& order,
                 const AnyPlanes& planes, const Context& context) {
  constexpr std::int64_t kCodesPerPiece = 1 << 18;
  const std::int64_t grain = ceil_div(kCodesPerPiece, layout.tile.rows * layout.padded_cols());
  parallel_for(context, layout.panels, grain, [&](std::int64_t begin, std::int64_t end) {
    TileOrder::Scratch scratch = order.scratch();
    std::vector<std::uint8_t> codes(scratch.slots.size());
    for (std::int64_t panel = begin; panel < end; ++panel) {
      move_codes(mover, layout, order, planes.codes, panel, codes, scratch);
      move_records(mover, layout, planes, panel);
    }
  });

  const std::int64_t codes_end = layout.panels * layout.tiles * layout.tile_bytes;
  mover.clear(codes_end, layout.records - codes_end);
  mover.clear(records_end(layout), layout.size - records_end(layout));
  move_tables(mover, layout, planes, 0);
}

}  // namespace

void pack_matrix(const QuantizedMatrix& matrix, const TileOrder& order, std::span<std::byte> buffer,
                 const Context& context) {
  move_matrix(Packer{buffer}, {matrix.spec(), order.shape()}, order, matrix.planes(), context);
}

void pack_tables(const PackedLayout& layout, const Planes& planes, std::span<std::byte> tail) {
  move_tables(Packer{tail}, layout, planes, records_end(layout));
}

QuantizedMatrix unpack_matrix(const MatrixSpec& spec, const TileOrder& order,
                              std::span<const std::byte> buffer, const Context& context) {
  return {spec, [&](const MutablePlanes& planes) {
            move_matrix(Unpacker{buffer}, {spec, order.shape()}, order, planes, context);
          }};
}

}  // namespace nybble
