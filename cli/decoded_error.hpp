#pragma once

#include "nybble/quantized_matrix.hpp"
#include "nybble/view.hpp"

namespace nybble::cli {

/// |decoded - original| / |original| in the 2-norm: 0 only if every weight is equal.
double decoded_error(const QuantizedMatrix& matrix, MatrixView original);

}  // namespace nybble::cli
