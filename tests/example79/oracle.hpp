#pragma once

// What an installed CUTLASS says, as plain data. Nothing of nybble's takes part.

#include <cstddef>
#include <cstdint>
#include <vector>

namespace oracle {

using Bytes = std::vector<std::byte>;

struct Setting {
  int m;
  int n;
  int k;
  float alpha = 1;
  float beta = 0;
  float norm_constant = 1;
};

/// Rows of codes without gaps, and swizzled scales. A matrix of floats has no scales.
struct Matrix {
  Bytes elements;
  Bytes scales;
};

/// Seeded small integers, and what the host reference makes of them.
struct Example {
  Matrix a;
  Matrix b;
  Matrix c;
  Matrix d;
};

/// `part` is 'a' to 'd', of example 79.
Example run_example(char part, const Setting& setting, std::uint32_t seed);

/// The elements that a lane holds, in the order of its registers' bits.
struct LaneElements {
  struct Place {
    int row;  ///< Of the operand, so a column of the sums for B.
    int column;
  };
  std::vector<Place> a;
  std::vector<Place> b;
  std::vector<Place> sums;
  int a_scale_row;
  int b_scale_row;
};

/// For the block-scaled instruction whose codes have 4 or 8 bits.
LaneElements lane_elements(int bits, int lane);

}  // namespace oracle
