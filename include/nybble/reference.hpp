#pragma once

#include <cstdint>

#include "nybble/export.h"
#include "nybble/matmul.hpp"
#include "nybble/quantized_matrix.hpp"
#include "nybble/view.hpp"

namespace nybble {

struct Comparison {
  /// |D - ref| / |ref| in the 2-norm. Below 256 outputs cancellation dominates that ratio, so
  /// there it is the largest error of one output over the sum of its terms' magnitudes.
  double error = 0;
  std::int64_t outputs = 0;  ///< How many were compared.
};

/// Compares D with the same product in float64. Everything is in host memory. If that would take
/// more than `max_products` multiplications, it compares evenly spread rows and columns, the
/// first and last among them.
NYBBLE_API Comparison compare_with_reference(MatrixView a, const QuantizedMatrix& b, MatrixView d,
                                             const Epilogue& epilogue = {},
                                             std::int64_t max_products = std::int64_t{1} << 28);

/// The error that nybble promises to stay within, for Gaussian activations.
NYBBLE_API double error_bound(DType a, DType d, Precision precision, Device device = {});

}  // namespace nybble
