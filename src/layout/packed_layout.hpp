#pragma once

// Where everything is in a packed buffer, for every back end:
//
//     codes     [panel][tile]   a tile is `tile.rows` x `tile.cols` codes, in a back end's order
//     records   [panel][group]  a record is the scales of a panel's rows, then their offsets;
//                               with block scales, each block's records follow a header of the
//                               rows' f16 scales, then their f16 minima
//     then the code table, the nested scales, the row factors and the permutation
//
// Padding is zero throughout. Every function is constexpr, so that device code can call it.

#include <cassert>
#include <cstdint>

#include "nybble/format.hpp"
#include "support/arithmetic.hpp"

namespace nybble {

struct TileShape {
  int rows;  ///< Also the height of a panel. Even.
  int cols;  ///< A multiple of 32.
};

/// The sizes, in bytes, of what a panel stores for a group and for a block.
struct RecordShape {
  int scale_bytes = 0;
  int offset_bits = 0;  ///< For one row. Zero points of up to 4 bits share bytes, even row low.
  int bytes = 0;
  int header_bytes = 0;
  int block_shift = 0;  ///< log2 of the groups in a block.

  constexpr RecordShape() = default;
  constexpr RecordShape(const Format& format, int rows)
      : scale_bytes(rows * format.scale_bytes()),
        offset_bits(format.offset == Offset::zero_point && format.bits <= 4
                        ? 4
                        : 8 * format.offset_bytes()),
        bytes(scale_bytes + (rows * offset_bits / 8)) {
    if (!format.has_blocks()) return;
    header_bytes = rows * (format.offset == Offset::block_min ? 4 : 2);
    block_shift = format.group == 16 ? 4 : 3;
  }

  /// Within a panel's records: the start of a group's record, and of its block's header.
  template <class Index>
  [[nodiscard]] constexpr Index record_at(Index group) const {
    return (group * bytes) + (((group >> block_shift) + 1) * header_bytes);
  }
  template <class Index>
  [[nodiscard]] constexpr Index header_at(Index group) const {
    return (group >> block_shift) * ((bytes << block_shift) + header_bytes);
  }
};

/// Positions are in bytes from the start of the buffer, and sections start on cache lines.
struct PackedLayout {
  MatrixSpec spec;
  TileShape tile;
  RecordShape record;
  std::int64_t panels;
  std::int64_t tiles;       ///< In a panel.
  std::int64_t group_cols;  ///< A per-row scale spans all tiles.
  std::int64_t groups;      ///< In a panel: enough for every tile, in whole blocks.
  std::int64_t tile_bytes;
  std::int64_t panel_record_bytes;

  std::int64_t records = 0;
  std::int64_t code_table = 0;
  std::int64_t nested_table = 0;
  std::int64_t nested_offset = 0;
  std::int64_t nested_scales = 0;  ///< Long enough for the padding's rows and groups too.
  std::int64_t row_factors = 0;    ///< f32, as the canonical form has them, for whole panels.
  std::int64_t permutation = 0;
  std::int64_t size = 0;

  constexpr PackedLayout(const MatrixSpec& matrix, TileShape shape)
      : spec(matrix),
        tile(shape),
        record(spec.format, tile.rows),
        panels(ceil_div(spec.rows, tile.rows)),
        tiles(ceil_div(spec.stored_cols(), tile.cols)),
        group_cols(spec.format.group != 0 ? spec.format.group : padded_cols()),
        groups(round_up(ceil_div(padded_cols(), group_cols), 1 << record.block_shift)),
        tile_bytes(std::int64_t{tile.rows} * tile.cols * spec.format.bits / 8),
        panel_record_bytes(record.header_at(groups)) {
    const auto append = [this](bool present, std::int64_t bytes) {
      const std::int64_t start = size;
      if (present) size = round_up(size + bytes, 64);
      return start;
    };
    constexpr std::int64_t kWord = 4;
    const bool nested = spec.format.scale == Scale::nested;
    append(true, panels * tiles * tile_bytes);
    records = append(true, panels * panel_record_bytes);
    code_table = append(spec.format.has_code_table(), kWord * kCodeTableSize);
    nested_table = append(nested, kWord * kNestedTableSize);
    nested_offset = append(nested, kWord);
    nested_scales = append(nested, kWord * ceil_div(padded_rows() * groups, kNestedRun));
    row_factors = append(spec.row_factor != RowFactor::none, kWord * padded_rows());
    permutation = append(true, kWord * spec.permuted_cols);
  }

  [[nodiscard]] constexpr std::int64_t padded_rows() const { return panels * tile.rows; }
  [[nodiscard]] constexpr std::int64_t padded_cols() const { return tiles * tile.cols; }

  [[nodiscard]] constexpr std::int64_t tile_at(std::int64_t panel, std::int64_t index) const {
    assert(panel >= 0 && panel < panels && index >= 0 && index < tiles);
    return ((panel * tiles) + index) * tile_bytes;
  }
  [[nodiscard]] constexpr std::int64_t records_at(std::int64_t panel) const {
    assert(panel >= 0 && panel < panels);
    return records + (panel * panel_record_bytes);
  }
};

}  // namespace nybble
