#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "support/product.hpp"

namespace nybble::test {

/// One M for each kind of loop that a back end is likely to have.
inline constexpr std::initializer_list<std::int64_t> kFewAndManyRows = {1, 7, 70};

/// `base` with each type of activations, each precision and each M. D and C have A's type.
/// GCC 16.2 crashes on a `base` that is not constant and is made within a range-for's head.
inline std::vector<Case> sweep(const Case& base,
                               std::initializer_list<std::int64_t> row_counts = kFewAndManyRows) {
  std::vector<Case> cases;
  for (const DType dtype : kDTypes) {
    for (const Precision precision : kPrecisions) {
      for (const std::int64_t m : row_counts) {
        Case& test = cases.emplace_back(base);
        test.a = test.d = test.c = dtype;
        test.precision = precision;
        test.m = m;
        test.seed += cases.size();
      }
    }
  }
  return cases;
}

/// The same, with the sample families in turn.
inline std::vector<Case> sweep_families(
    const Case& base, std::initializer_list<std::int64_t> row_counts = kFewAndManyRows) {
  std::vector<Case> cases = sweep(base, row_counts);
  for (Case& test : cases) test.family = sample_families()[test.seed % sample_families().size()];
  return cases;
}

/// The formats that a block-scaled D may have.
inline constexpr std::array kWritable = {"nvfp4", "nvfp4-e8m0", "mxfp4",
                                         "mxfp6", "mxfp6-e2m3", "mxfp8-e5m2",
                                         "mxfp8", "fp8",        "fp8-g128"};

/// Layouts and global scales in turn.
inline Scaling varied(const char* format, std::uint64_t turn) {
  const bool swizzled = turn % 2 == 1 && Format::parse(format).scale_bytes() == 1;
  return {format, swizzled ? ScaleLayout::swizzled : ScaleLayout::plain, turn % 3 == 0 ? 1 : 0.37F,
          turn % 5 < 2, turn % 7 < 3};
}

inline void expect_all_pass(std::span<const Case> cases) {
  for (const Case& test : cases) EXPECT_TRUE(passes(test));
}

}  // namespace nybble::test
