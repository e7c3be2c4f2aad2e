// The oracle: float64 on the decoded weights, sharing nothing with any kernel.

#include "nybble/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

#include "format/element.hpp"
#include "support/fail.hpp"
#include "support/grid.hpp"
#include "support/parallel.hpp"

namespace nybble {
namespace {

constexpr std::int64_t kOutputsForNorm = 256;

/// An exact output, and the sum of the magnitudes of its terms.
struct Output {
  double value = 0;
  double magnitude = 0;
};

double element(MatrixView matrix, std::int64_t row, std::int64_t col) {
  return load_float(matrix.data, matrix.dtype, (row * matrix.stride) + col);
}

double activate(Activation activation, double x) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::relu: return x < 0 ? 0 : x;
    case Activation::gelu: return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + (0.044715 * x * x * x))));
    case Activation::silu: return x / (1 + std::exp(-x));
    default: return x;
  }
}

Output linear_output(std::span<const float> x, std::span<const double> w, const Epilogue& epilogue,
                     std::int64_t m, std::int64_t n) {
  Output sum;
  for (std::size_t k = 0; k < x.size(); ++k) {
    sum.value += x[k] * w[k];
    sum.magnitude += std::fabs(x[k] * w[k]);
  }
  const double alpha =
      double{epilogue.alpha} * (epilogue.device_alpha != nullptr ? *epilogue.device_alpha : 1);
  const double c = epilogue.beta != 0 ? epilogue.beta * element(epilogue.c, m, n) : 0;
  const double bias =
      epilogue.bias.size != 0 ? load_float(epilogue.bias.data, epilogue.bias.dtype, n) : 0;
  return {(alpha * sum.value) + c + bias,
          (std::fabs(alpha) * sum.magnitude) + std::fabs(c) + std::fabs(bias)};
}

/// `count` indices spread over [0, size), both ends included.
std::vector<std::int64_t> spread(std::int64_t size, std::int64_t count) {
  std::vector<std::int64_t> indices(std::min(size, std::max<std::int64_t>(count, 2)));
  for (std::int64_t i = 1; i < std::ssize(indices); ++i) {
    indices[i] = i * (size - 1) / (std::ssize(indices) - 1);
  }
  return indices;
}

double ratio(double error, double size) {
  if (std::isnan(error)) return std::numeric_limits<double>::infinity();
  return error == 0 ? 0 : error / size;
}

void check_shapes(MatrixView a, const QuantizedMatrix& b, MatrixView d, const Epilogue& epilogue) {
  require(a.rows >= 0 && a.cols == b.cols() && d.rows == a.rows &&
              d.cols * (epilogue.gated ? 2 : 1) == b.rows(),
          "A is [", a.rows, ",", a.cols, "], B [", b.rows(), ",", b.cols(), "] and D [", d.rows,
          ",", d.cols, "]; expected [M,K], [N,K] and [M,N]");
  require(epilogue.beta == 0 || (epilogue.c.rows == a.rows && epilogue.c.cols == b.rows()),
          "C is [", epilogue.c.rows, ",", epilogue.c.cols, "]; expected [M,N]");
  require(epilogue.bias.size == 0 || epilogue.bias.size == b.rows(), "the bias has ",
          epilogue.bias.size, " elements; expected N = ", b.rows());
}

}  // namespace

Comparison compare_with_reference(MatrixView a, const QuantizedMatrix& b, MatrixView d,
                                  const Epilogue& epilogue, std::int64_t max_products) {
  check_shapes(a, b, d, epilogue);
  if (d.rows == 0) return {};
  const std::int64_t budget = std::max(max_products / b.cols(), 4 * kOutputsForNorm);
  const auto side = static_cast<std::int64_t>(std::sqrt(budget));
  const auto rows = spread(d.rows, std::max(side, budget / d.cols));
  const auto cols = spread(d.cols, budget / std::ssize(rows));

  std::vector<float> activations(rows.size() * b.cols());
  const Grid<float> x(activations, std::ssize(rows));
  parallel_rows({}, x.rows(), x.cols(), [&](std::int64_t i) {
    for (std::int64_t k = 0; k < x.cols(); ++k)
      x(i, k) = static_cast<float>(element(a, rows[i], k));
  });

  std::vector<Output> outputs(rows.size() * cols.size());
  const Grid<Output> expected(outputs, x.rows());
  parallel_rows({}, expected.cols(), x.rows() * x.cols(), [&](std::int64_t j) {
    std::vector<double> w(b.cols());
    const std::int64_t n = epilogue.gated ? 2 * cols[j] : cols[j];
    b.dequantize_row(n, w);
    for (std::int64_t i = 0; i < x.rows(); ++i) {
      expected(i, j) = linear_output(x.row(i), w, epilogue, rows[i], n);
      expected(i, j).value = activate(epilogue.activation, expected(i, j).value);
    }
    if (!epilogue.gated) return;
    b.dequantize_row(n + 1, w);
    for (std::int64_t i = 0; i < x.rows(); ++i) {
      const Output up = linear_output(x.row(i), w, epilogue, rows[i], n + 1);
      expected(i, j) = {expected(i, j).value * up.value, expected(i, j).magnitude * up.magnitude};
    }
  });

  double squared_error = 0;
  double squared_size = 0;
  double worst = 0;
  for (std::int64_t i = 0; i < expected.rows(); ++i) {
    for (std::int64_t j = 0; j < expected.cols(); ++j) {
      const auto [value, magnitude] = expected(i, j);
      const double error = std::fabs(element(d, rows[i], cols[j]) - value);
      squared_error += error * error;
      squared_size += value * value;
      worst = std::max(worst, ratio(error, magnitude));
    }
  }
  const std::int64_t count = std::ssize(outputs);
  return {
      count < kOutputsForNorm ? worst : ratio(std::sqrt(squared_error), std::sqrt(squared_size)),
      count};
}

double error_bound(DType a, DType d, Precision precision, Device device) {
  if (precision == Precision::fast)
    return device.kind == DeviceKind::cpu ? 1e-2 : 5e-2;  // int8, fp8
  const auto rounding = [](DType dtype) {
    if (dtype == DType::f32) return 1e-5;
    return dtype == DType::f16 ? 6e-4 : 4e-3;
  };
  return std::max(rounding(a), rounding(d));
}

}  // namespace nybble
