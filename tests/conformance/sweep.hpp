#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "support/product.hpp"

namespace nybble::test {

/// One M for each kind of loop that a back end is likely to have.
inline constexpr std::initializer_list<std::int64_t> kFewAndManyRows = {1, 7, 70};

/// `base` with each type of activations, each precision and each M. D and C have A's type.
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

inline void expect_all_pass(std::span<const Case> cases) {
  for (const Case& test : cases) EXPECT_TRUE(passes(test));
}

}  // namespace nybble::test
