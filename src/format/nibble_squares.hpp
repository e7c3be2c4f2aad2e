#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace nybble {

/// Sixteen 8 x 8 squares of nibbles side by side: a cache line from each of eight rows.
struct NibbleSquares {
  static constexpr std::size_t kCount = 16;
  using Line = std::array<std::uint32_t, kCount>;

  std::array<Line, 8> lines{};

  /// Nibble j of line i becomes nibble i of line j, in every square.
  void transpose() {
    swap_quarters<4, 0x0000FFFF>();
    swap_quarters<2, 0x00FF00FF>();
    swap_quarters<1, 0x0F0F0F0F>();
  }

 private:
  /// Swaps the off-diagonal quarters of each square of side 2 * kSide.
  template <int kSide, std::uint32_t kMask>
  void swap_quarters() {
    for (int pair = 0; pair < 4; ++pair) {
      Line& upper = lines[(pair / kSide * 2 * kSide) + (pair % kSide)];
      Line& lower = lines[(pair / kSide * 2 * kSide) + (pair % kSide) + kSide];
#pragma omp simd
      for (std::size_t i = 0; i < kCount; ++i) {
        const std::uint32_t change = ((upper[i] >> (4 * kSide)) ^ lower[i]) & kMask;
        upper[i] ^= change << (4 * kSide);
        lower[i] ^= change;
      }
    }
  }
};

}  // namespace nybble
