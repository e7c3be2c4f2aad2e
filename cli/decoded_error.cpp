#include "decoded_error.hpp"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace nybble::cli {

double decoded_error(const QuantizedMatrix& matrix, MatrixView original) {
  std::vector<float> decoded(matrix.rows() * matrix.cols());
  matrix.dequantize(decoded);
  std::vector<float> row(matrix.cols());
  double squared_error = 0;
  double squared_size = 0;
  for (std::int64_t n = 0; n < matrix.rows(); ++n) {
    const auto* start = static_cast<const std::byte*>(original.data) +
                        n * original.stride * size_of(original.dtype);
    convert({start, original.dtype, 1, original.cols}, {row.data(), DType::f32, 1, matrix.cols()});
    for (std::int64_t k = 0; k < matrix.cols(); ++k) {
      const double weight = row[k];
      const double error = decoded[n * matrix.cols() + k] - weight;
      squared_error += error * error;
      squared_size += weight * weight;
    }
  }
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_size);
}

}  // namespace nybble::cli
