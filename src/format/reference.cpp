// The oracle: float64 on the decoded weights, sharing nothing with any kernel.

#include "nybble/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <optional>
#include <vector>

#include "format/element.hpp"
#include "format/group_terms.hpp"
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

Output linear_output(std::span<const double> x, std::span<const double> w, const Epilogue& epilogue,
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

Output gated_output(const Epilogue& epilogue, Output gate, Output up) {
  if (epilogue.activation != Activation::clamped_swiglu)
    return {activate(epilogue.activation, gate.value) * up.value, gate.magnitude * up.magnitude};
  const double g = std::min<double>(gate.value, epilogue.limit);
  const double u = std::clamp<double>(up.value, -epilogue.limit, epilogue.limit);
  return {g / (1 + std::exp(-1.702 * g)) * (u + 1), gate.magnitude * (up.magnitude + 1)};
}

void normalize(std::span<double> x, const RmsNorm& norm) {
  const double squares = std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
  const double root = std::sqrt((squares / static_cast<double>(x.size())) + norm.epsilon);
  for (std::int64_t k = 0; k < std::ssize(x); ++k)
    x[k] *=
        (double{load_float(norm.weight.data, norm.weight.dtype, k)} + norm.weight_offset) / root;
}

/// Those rows of A, as the product takes them.
std::vector<double> activations(const Problem& problem, std::span<const std::int64_t> rows,
                                std::int64_t cols) {
  const auto scaled = problem.scaled_a ? std::optional(from_view(*problem.scaled_a)) : std::nullopt;
  std::vector<double> values(rows.size() * cols);
  const Grid<double> x(values, std::ssize(rows));
  parallel_rows({}, x.rows(), cols, [&](std::int64_t i) {
    if (scaled) {
      scaled->dequantize_row(rows[i], x.row(i));
    } else {
      for (std::int64_t k = 0; k < cols; ++k) x(i, k) = element(problem.a, rows[i], k);
    }
    if (problem.norm) normalize(x.row(i), *problem.norm);
  });
  return values;
}

struct Interval {
  double low;
  double high;

  /// The magnitudes that round to a code of `type`.
  static Interval around(const Minifloat& type, unsigned code) {
    const double value = type.decode(code);
    return {code == 0 ? 0 : (type.decode(code - 1) + value) / 2,
            code == type.largest_code() ? HUGE_VAL : (value + type.decode(code + 1)) / 2};
  }
  /// From `value` to the interval times `unit`.
  [[nodiscard]] double distance(double value, double unit) const {
    if (std::isnan(value + unit)) return HUGE_VAL;
    return std::max({(low * unit) - value, value - (high * unit), 0.0});
  }
};

/// The errors of one group of a block-scaled D. Its scale's goes to its largest output.
void rounding_errors(const QuantizedMatrix& d, std::int64_t row, std::int64_t group,
                     std::span<const Output> expected, std::span<double> errors) {
  const MatrixSpec& spec = d.spec();
  const Minifloat& type = *minifloat_of(spec.format.code);
  double global = spec.row_factor == RowFactor::none ? 1 : d.planes().row_factors[row];
  if (spec.row_factor == RowFactor::divides) global = 1 / global;
  const double scale = group_terms(d, row, group).scale;
  for (std::int64_t i = 0; i < std::ssize(expected); ++i) {
    const unsigned code = read_field(Grid(d.planes().codes, spec.rows).row(row), spec.format.bits,
                                     (group * spec.group_cols()) + i);
    const double value = (code & type.sign_bit()) != 0 ? -expected[i].value : expected[i].value;
    errors[i] =
        scale == 0
            ? 0
            : Interval::around(type, code & ~type.sign_bit()).distance(value, scale * global);
  }

  Interval wanted = {scale, scale};
  if (spec.format.scale == Scale::e8m0) wanted.low = scale == decode_e8m0(0) ? 0 : scale / 2;
  if (spec.format.scale == Scale::e4m3)
    wanted = Interval::around(kE4M3, d.planes().scales[(row * spec.groups()) + group]);
  const auto peak =
      std::ranges::max_element(expected, {}, [](Output x) { return std::fabs(x.value); });
  const double top = type.decode(type.largest_code());
  errors[peak - expected.begin()] += wanted.distance(std::fabs(peak->value), top * global);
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

void check_shapes(const Problem& problem, const QuantizedMatrix& b) {
  const Epilogue& epilogue = problem.epilogue;
  const std::int64_t m = problem.m();
  const std::int64_t k = problem.scaled_a ? problem.scaled_a->cols : problem.a.cols;
  const std::int64_t d_rows = problem.scaled_d ? problem.scaled_d->rows : problem.d.rows;
  const std::int64_t d_cols = problem.scaled_d ? problem.scaled_d->cols : problem.d.cols;
  require(m >= 0 && k == b.cols() && d_rows == m && d_cols * (epilogue.gated ? 2 : 1) == b.rows(),
          "A is [", m, ",", k, "], B [", b.rows(), ",", b.cols(), "] and D [", d_rows, ",", d_cols,
          "]; expected [M,K], [N,K] and [M,N]");
  require(epilogue.beta == 0 || (epilogue.c.rows == m && epilogue.c.cols == b.rows()), "C is [",
          epilogue.c.rows, ",", epilogue.c.cols, "]; expected [M,N]");
  require(epilogue.bias.size == 0 || epilogue.bias.size == b.rows(), "the bias has ",
          epilogue.bias.size, " elements; expected N = ", b.rows());
  require(!problem.norm || problem.norm->weight.size == k, "the norm's weight is not of K = ", k,
          " elements");
}

/// The outputs that are compared: some rows, and some runs of columns that share a scale.
struct Sample {
  std::int64_t run_cols;
  std::vector<std::int64_t> rows;
  std::vector<std::int64_t> cols;

  Sample(const Problem& problem, const QuantizedMatrix& b, std::int64_t max_products)
      : run_cols(problem.scaled_d ? problem.scaled_d->group_cols() : 1) {
    const std::int64_t width = b.rows() / (problem.epilogue.gated ? 2 : 1);
    const std::int64_t budget = std::max(max_products / b.cols(), 4 * kOutputsForNorm);
    const auto side = static_cast<std::int64_t>(std::sqrt(budget));
    rows = spread(problem.m(), std::max(std::min(side, budget / run_cols), budget / width));
    for (const auto run : spread(ceil_div(width, run_cols), budget / std::ssize(rows) / run_cols)) {
      for (auto col = run * run_cols; col < std::min((run + 1) * run_cols, width); ++col)
        cols.push_back(col);
    }
  }
};

std::vector<Output> expected_outputs(const Problem& problem, const QuantizedMatrix& b,
                                     const Sample& sample) {
  const Epilogue& epilogue = problem.epilogue;
  const std::vector<double> values = activations(problem, sample.rows, b.cols());
  const Grid<const double> x(values, std::ssize(sample.rows));
  std::vector<Output> outputs(sample.rows.size() * sample.cols.size());
  const Grid<Output> expected(outputs, x.rows());
  parallel_rows({}, expected.cols(), x.rows() * x.cols(), [&](std::int64_t j) {
    std::vector<double> w(b.cols());
    const std::int64_t n = epilogue.gated ? 2 * sample.cols[j] : sample.cols[j];
    b.dequantize_row(n, w);
    for (std::int64_t i = 0; i < x.rows(); ++i)
      expected(i, j) = linear_output(x.row(i), w, epilogue, sample.rows[i], n);
    if (epilogue.gated) b.dequantize_row(n + 1, w);
    for (std::int64_t i = 0; i < x.rows(); ++i) {
      Output& output = expected(i, j);
      if (epilogue.gated) {
        output = gated_output(epilogue, output,
                              linear_output(x.row(i), w, epilogue, sample.rows[i], n + 1));
      } else {
        output.value = activate(epilogue.activation, output.value);
      }
    }
  });
  return outputs;
}

/// Below 2^-14 an f16 has a fixed step, so even the nearest one misses any relative bound.
double float_error(double found, double expected, DType dtype) {
  const double error = std::fabs(found - expected);
  const bool subnormal = dtype == DType::f16 && std::fabs(expected) < 0x1p-14;
  return subnormal ? std::fdim(error, 0x1p-25) : error;
}

std::vector<double> errors_of(const Problem& problem, const Sample& sample,
                              std::span<const Output> outputs) {
  const auto scaled = problem.scaled_d ? std::optional(from_view(*problem.scaled_d)) : std::nullopt;
  std::vector<double> all(outputs.size());
  const Grid expected(outputs, std::ssize(sample.rows));
  const Grid<double> errors(all, expected.rows());
  for (std::int64_t i = 0; i < expected.rows(); ++i) {
    for (std::int64_t j = 0; j < expected.cols(); j += sample.run_cols) {
      const std::int64_t count = std::min(sample.run_cols, expected.cols() - j);
      if (scaled) {
        rounding_errors(*scaled, sample.rows[i], sample.cols[j] / sample.run_cols,
                        expected.row(i).subspan(j, count), errors.row(i).subspan(j, count));
      } else {
        errors(i, j) = float_error(element(problem.d, sample.rows[i], sample.cols[j]),
                                   expected(i, j).value, problem.d.dtype);
      }
    }
  }
  return all;
}

}  // namespace

double compare_with_reference(const Problem& problem, const QuantizedMatrix& b,
                              std::int64_t max_products) {
  check_shapes(problem, b);
  if (problem.m() == 0) return 0;
  const Sample sample(problem, b, max_products);
  const std::vector<Output> outputs = expected_outputs(problem, b, sample);
  const std::vector<double> errors = errors_of(problem, sample, outputs);

  double squared_error = 0;
  double squared_size = 0;
  double worst = 0;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    squared_error += errors[i] * errors[i];
    squared_size += outputs[i].value * outputs[i].value;
    worst = std::max(worst, ratio(errors[i], outputs[i].magnitude));
  }
  if (std::ssize(outputs) < kOutputsForNorm) return worst;
  return ratio(std::sqrt(squared_error), std::sqrt(squared_size));
}

double compare_with_reference(MatrixView a, const QuantizedMatrix& b, MatrixView d,
                              const Epilogue& epilogue, std::int64_t max_products) {
  // A problem's D is there to be written, but here it is only read.
  const MutableMatrixView result = {const_cast<void*>(d.data), d.dtype, d.rows, d.cols, d.stride};
  return compare_with_reference({a, nullptr, result, epilogue}, b, max_products);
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

double error_bound(const Problem& problem, Precision precision) {
  constexpr double kFp8Sums = 1e-3;  // Hopper keeps fewer bits in them.
  const Device device = problem.device();
  const bool fp8_sums =
      device.kind == DeviceKind::cuda && problem.scaled_a && problem.scaled_a->format.bits == 8;
  const double linear =
      (fp8_sums ? kFp8Sums : 0) + error_bound(problem.scaled_a ? DType::f32 : problem.a.dtype,
                                              problem.scaled_d ? DType::f32 : problem.d.dtype,
                                              precision, device);
  return problem.epilogue.gated ? 2 * linear : linear;  // The errors of two factors add up.
}

}  // namespace nybble
