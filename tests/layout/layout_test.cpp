// Packing, with a tile map that no back end has, against positions worked out one bit at a time.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "layout/packing.hpp"
#include "support/families.hpp"
#include "support/memory.hpp"
#include "support/pools.hpp"

namespace nybble::test {
namespace {

constexpr TileShape kTile = {6, 64};
constexpr int kRuns = kTile.rows * kTile.cols / kRunSlots;

/// Scatters slots and words. The bits of a code stay together, or lie in a word each.
struct ScatteredMap {
  int code_bits;
  bool bit_planes;

  [[nodiscard]] static TileShape shape() { return kTile; }
  [[nodiscard]] int bits() const { return code_bits; }
  [[nodiscard]] static RunSlot slot_of(int row, int col) {
    return {((col % 2) * kTile.rows) + row, ((col / 2 * 5) + row) % kRunSlots};
  }
  [[nodiscard]] int bit_of(int slot, int bit) const {
    return bit_planes ? (bit * kRunSlots) + slot : (slot * code_bits) + bit;
  }
  [[nodiscard]] static int word_of(int run, int word) { return (word * kRuns) + (run * 5 % kRuns); }
};

/// The buffer that the layout describes. No bit of it may be claimed twice.
class ExpectedBuffer {
 public:
  ExpectedBuffer(const QuantizedMatrix& matrix, const ScatteredMap& map)
      : spec_(matrix.spec()),
        planes_(matrix.planes()),
        layout_(spec_, kTile),
        bytes_(layout_.size),
        claimed_(layout_.size * 8) {
    for (std::int64_t row = 0; row < spec_.rows; ++row) {
      place_codes(map, row);
      place_records(row);
    }
    place_plane(planes_.code_table, layout_.code_table);
    place_plane(planes_.nested_table, layout_.nested_table);
    place_plane(planes_.nested_offset, layout_.nested_offset);
    place_plane(planes_.nested_scales, layout_.nested_scales);
    place_plane(planes_.row_factors, layout_.row_factors);
    place_plane(planes_.permutation, layout_.permutation);
  }

  [[nodiscard]] const Bytes& bytes() const { return bytes_; }
  [[nodiscard]] int collisions() const { return collisions_; }

 private:
  /// Positions are in bits.
  void place(const void* source, std::int64_t from, std::int64_t count, std::int64_t to) {
    for (const std::int64_t end = from + count; from < end; ++from, ++to) {
      const std::byte bit = (static_cast<const std::byte*>(source)[from / 8] >> (from % 8));
      bytes_.at(to / 8) |= (bit & std::byte{1}) << (to % 8);
      collisions_ += claimed_[to]++;
    }
  }

  template <class T>
  void place_plane(std::span<T> plane, std::int64_t position) {
    place(plane.data(), 0, 8 * plane.size_bytes(), 8 * position);
  }

  void place_codes(const ScatteredMap& map, std::int64_t row) {
    for (std::int64_t col = 0; col < spec_.stored_cols(); ++col) {
      const std::int64_t tile = layout_.tile_at(row / kTile.rows, col / kTile.cols);
      const auto [run, slot] = ScatteredMap::slot_of(static_cast<int>(row % kTile.rows),
                                                     static_cast<int>(col % kTile.cols));
      for (int bit = 0; bit < map.bits(); ++bit) {
        const int position = map.bit_of(slot, bit);
        const std::int64_t word = ScatteredMap::word_of(run, position / 32);
        place(&planes_.codes[row * spec_.code_stride()], (col * map.bits()) + bit, 1,
              (8 * tile) + (32 * word) + (position % 32));
      }
    }
  }

  void place_records(std::int64_t row) {
    const RecordShape record = layout_.record;
    const std::int64_t start = layout_.records_at(row / kTile.rows);
    const std::int64_t lane = row % kTile.rows;
    const std::int64_t scale_bits = std::int64_t{8} * spec_.format.scale_bytes();
    for (std::int64_t group = 0; group < spec_.groups(); ++group) {
      const std::int64_t index = (row * spec_.groups()) + group;
      const std::int64_t at = 8 * (start + record.record_at(group));
      place(planes_.scales.data(), index * scale_bits, scale_bits, at + (lane * scale_bits));
      place(planes_.offsets.data(), index * 8 * spec_.format.offset_bytes(), record.offset_bits,
            at + (kTile.rows * scale_bits) + (lane * record.offset_bits));
    }
    for (std::int64_t block = 0; block < spec_.blocks(); ++block) {
      const std::int64_t index = (row * spec_.blocks()) + block;
      const std::int64_t at = start + record.header_at(block * kBlockCols / spec_.format.group);
      place_plane(planes_.block_scales.subspan(index, 1), at + (2 * lane));
      if (planes_.block_mins.empty()) continue;
      place_plane(planes_.block_mins.subspan(index, 1), at + (2 * (kTile.rows + lane)));
    }
  }

  MatrixSpec spec_;
  Planes planes_;
  PackedLayout layout_;
  Bytes bytes_;
  std::vector<std::uint8_t> claimed_;
  int collisions_ = 0;
};

void check_packing(const MatrixSpec& spec, bool bit_planes, const Context& context = {}) {
  const QuantizedMatrix matrix = random_matrix(spec, 1);
  const ScatteredMap map = {spec.format.bits, bit_planes};
  const ExpectedBuffer expected(matrix, map);
  EXPECT_EQ(expected.collisions(), 0);

  // The memory starts as poison, so equality also shows that all padding is written.
  const GuardedMemory memory(Device{}, expected.bytes().size(), bit_planes ? 64 : 0);
  const TileOrder order(map);
  pack_matrix(matrix, order, memory.span(), context);
  EXPECT_TRUE(memory.read() == expected.bytes());
  EXPECT_TRUE(memory.surroundings_are_intact());
  EXPECT_TRUE(unpack_matrix(spec, order, memory.span(), context) == matrix);
}

TEST(Layout, EveryElementLandsOnceAndNothingElseIsTouched) {
  for (const Family& family : all_families()) {
    for (const auto& [rows, cols] : {std::pair{1, 1}, {6, 64}, {7, 33}, {13, 530}}) {
      SCOPED_TRACE(testing::Message() << family << " [" << rows << "," << cols << "]");
      check_packing(family.spec(rows, cols), false);
      check_packing(family.spec(rows, cols), true);
    }
  }
}

TEST(Layout, PiecesMayBePackedOnAnyThreads) {
  const MatrixSpec spec = Family{"int2-g16-zp"}.spec(301, 2000);
  BackwardPool backward(3);
  SpawningPool spawning;
  check_packing(spec, false, {.pool = &backward});
  check_packing(spec, false, {.pool = &spawning});
  EXPECT_GT(backward.tasks_run(), 1);
}

TEST(Layout, SectionsStartOnCacheLines) {
  for (const Family& family : all_families()) {
    const PackedLayout layout(family.spec(7, 33), kTile);
    for (const std::int64_t position :
         {layout.records, layout.code_table, layout.nested_table, layout.nested_scales,
          layout.row_factors, layout.permutation, layout.size}) {
      EXPECT_EQ(position % 64, 0) << family;
    }
  }
}

TEST(Layout, PositionsDoNotWrapAt32Bits) {
  const PackedLayout layout(Family{"int8-g32-f32"}.spec(6 << 20, 1 << 20), kTile);
  constexpr std::int64_t kCodes = std::int64_t{6} << 40;
  EXPECT_EQ(layout.tile_at(layout.panels - 1, layout.tiles - 1), kCodes - layout.tile_bytes);
  EXPECT_EQ(layout.size, kCodes + (kCodes / 32 * 4));
}

}  // namespace
}  // namespace nybble::test
