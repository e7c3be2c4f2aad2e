#pragma once

#include <cstdint>

#include "nybble/export.h"
#include "nybble/matmul.hpp"
#include "nybble/quantized_matrix.hpp"
#include "nybble/view.hpp"

namespace nybble {

inline constexpr std::int64_t kReferenceProducts = std::int64_t{1} << 28;

/// Compares D with the same product in float64, and returns |D - ref| / |ref| in the 2-norm. Below
/// 256 outputs cancellation dominates that ratio, so there it is the largest error of one output
/// over the sum of its terms' magnitudes.
///
/// Everything is in host memory, and `b` stands for the problem's B. If the reference would take
/// more than `max_products` multiplications, it compares evenly spread rows and columns, the first
/// and last among them.
///
/// The error of a block-scaled D is how far the reference lies outside the range of values that
/// round to its codes and scales, so rounding itself counts for nothing.
NYBBLE_API double compare_with_reference(const Problem& problem, const QuantizedMatrix& b,
                                         std::int64_t max_products = kReferenceProducts);
NYBBLE_API double compare_with_reference(MatrixView a, const QuantizedMatrix& b, MatrixView d,
                                         const Epilogue& epilogue = {},
                                         std::int64_t max_products = kReferenceProducts);

/// The error that nybble promises to stay within, for Gaussian activations.
NYBBLE_API double error_bound(DType a, DType d, Precision precision, Device device = {});
/// The same for any problem. Block-scaled operands count as f32, and gating doubles the bound.
NYBBLE_API double error_bound(const Problem& problem, Precision precision);

}  // namespace nybble
