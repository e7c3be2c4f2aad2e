#include "support/families.hpp"

#include <vector>

namespace nybble::test {

MatrixSpec Family::spec(std::int64_t rows, std::int64_t cols) const {
  MatrixSpec spec{Format::parse(format), rows, cols, row_factor};
  if (permutation == Permutation::shuffled) spec.permuted_cols = cols;
  if (permutation == Permutation::padded) {
    spec.permuted_cols =
        spec.format.group != 0 ? (spec.groups() + 1) * spec.group_cols() : cols + 5;
  }
  return spec;
}

std::ostream& operator<<(std::ostream& out, const Family& family) {
  constexpr std::array kFactors = {"", " multiplied", " divided"};
  constexpr std::array kPermutations = {"", " shuffled", " padded"};
  return out << family.format << kFactors.at(static_cast<std::size_t>(family.row_factor))
             << kPermutations.at(static_cast<std::size_t>(family.permutation));
}

std::span<const Family> all_families() {
  static const std::vector<Family> families = {
      // Integers: each width, group size, scale and offset.
      {"int2-g64"},
      {"int2-g16-zp-f16"},
      {"int3-g128-zp-f16"},
      {"int4"},
      {"int4-zp-f32"},
      {"int4-g16"},
      {"int4-g32-zp"},
      {"int4-g32-fzp-f32"},
      {"int4-g48-zp-f16"},
      {"int4-g64-fzp-f16"},
      {"int4-g64-bias"},
      {"int4-g96-f32"},
      {"int4-g128"},
      {"int4-g128-zp-f16"},
      {"int4-g256-f16"},
      {"int5-g64-zp"},
      {"int6-g32-fzp"},
      {"int8"},
      {"int8-g16-bias-f32"},
      {"int8-g32-e8m0"},
      {"int8-g128-zp-f16"},
      // Tables and small floats.
      {"nf4"},
      {"nf4-dq"},
      {"table4-g128-dq"},
      {"table4-g32-f16"},
      {"nvfp4"},
      {"mxfp4"},
      {"mxfp6"},
      {"mxfp6-e2m3"},
      {"mxfp8"},
      {"mxfp8-e5m2"},
      {"fp8"},
      {"fp8-block"},
      {"fp8-g128-bf16"},
      // GGUF.
      {"q4_0"},
      {"q4_1"},
      {"q5_0"},
      {"q5_1"},
      {"q8_0"},
      {"q2_k"},
      {"q3_k"},
      {"q4_k"},
      {"q5_k"},
      {"q6_k"},
      {"iq4_nl"},
      {"iq4_xs"},
      // Global scales and act-order.
      {"nvfp4", RowFactor::multiplies},
      {"nvfp4", RowFactor::divides},
      {"int4-g128-zp-f16", RowFactor::none, Permutation::shuffled},
      {"int4-g32-zp-f16", RowFactor::none, Permutation::padded},
      {"int8", RowFactor::multiplies, Permutation::padded},
      {"q4_1", RowFactor::divides, Permutation::padded},
  };
  return families;
}

std::span<const Family> sample_families() {
  static const std::vector<Family> families = {
      {"int4-g128"},
      {"int8-g32-zp-f16", RowFactor::none, Permutation::padded},
      {"nvfp4", RowFactor::divides},
      {"q5_k"},
      {"fp8"},
  };
  return families;
}

}  // namespace nybble::test
