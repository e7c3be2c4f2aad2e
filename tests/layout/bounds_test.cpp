#include <gtest/gtest.h>

#include <array>
#include <tuple>

#include "layout/packed_layout.hpp"
#include "support/grid.hpp"

namespace nybble {
namespace {

constexpr const char* kAssertion = "ssertion";

TEST(BoundsDeathTest, AGridRefusesWhatLiesOutsideItsShape) {
  std::array<int, 8> elements = {0, 1, 2, 3, 4, 5, 6, 7};
  const Grid grid(elements.data(), 2, 3, 4);
  EXPECT_EQ(grid(1, 2), 6);
  EXPECT_DEATH(grid(0, 3), kAssertion);  // In the gap between rows, where no sanitizer looks.
  EXPECT_DEATH(grid(1, -1), kAssertion);
  EXPECT_DEATH(std::ignore = grid.row(2), kAssertion);
}

TEST(BoundsDeathTest, ALayoutRefusesTilesAndPanelsThatItLacks) {
  const PackedLayout layout({Format{}, 9, 65}, {8, 64});
  EXPECT_EQ(layout.tile_at(1, 1), 3 * 8 * 64 / 2);
  EXPECT_DEATH(std::ignore = layout.tile_at(0, 2), kAssertion);
  EXPECT_DEATH(std::ignore = layout.tile_at(2, 0), kAssertion);
  EXPECT_DEATH(std::ignore = layout.records_at(2), kAssertion);
}

}  // namespace
}  // namespace nybble
