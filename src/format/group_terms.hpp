#pragma once

#include <cstdint>
#include <vector>

#include "nybble/quantized_matrix.hpp"

namespace nybble {

/// S, Z and B of the canonical formula.
struct GroupTerms {
  double scale = 0;
  double zero = 0;
  double bias = 0;
};

GroupTerms group_terms(const QuantizedMatrix& matrix, std::int64_t row, std::int64_t group);

/// V(q) for each code q.
std::vector<float> code_values(const QuantizedMatrix& matrix);

}  // namespace nybble
