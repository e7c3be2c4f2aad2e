#pragma once

#include <array>
#include <cstdint>
#include <ostream>
#include <span>

#include "nybble/format.hpp"
#include "nybble/matmul.hpp"

namespace nybble::test {

enum class Permutation : std::uint8_t { none, shuffled, padded };

/// A kind of weight: a `MatrixSpec` without its shape.
struct Family {
  const char* format = "int4-g128";
  RowFactor row_factor = RowFactor::none;
  Permutation permutation = Permutation::none;

  [[nodiscard]] MatrixSpec spec(std::int64_t rows, std::int64_t cols) const;
};
std::ostream& operator<<(std::ostream& out, const Family& family);

/// Every named format, and every kind of group, scale, offset, row factor and permutation.
std::span<const Family> all_families();
/// A few that differ as much as can be, for tests that vary something else.
std::span<const Family> sample_families();

inline constexpr std::array kDTypes = {DType::f32, DType::f16, DType::bf16};
inline constexpr std::array kPrecisions = {Precision::exact, Precision::fast};

}  // namespace nybble::test
