#include "nybble/quantize.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "format/group_terms.hpp"
#include "format/values.hpp"

namespace nybble::test {
namespace {

constexpr std::int64_t kRows = 5;
constexpr std::int64_t kCols = 203;  // Ends inside a group of every size.

constexpr std::array kFormats = {"int2-g16",
                                 "int3-g32-zp",
                                 "int4",
                                 "int4-g128",
                                 "int4-g32-zp-f16",
                                 "int4-g48-fzp-f32",
                                 "int5-g64-bias",
                                 "int6-g32",
                                 "int8",
                                 "int8-g64-zp",
                                 "nf4",
                                 "nvfp4",
                                 "mxfp4",
                                 "mxfp6",
                                 "mxfp6-e2m3",
                                 "mxfp8",
                                 "mxfp8-e5m2",
                                 "fp8",
                                 "fp8-block",
                                 "fp8-g32-r2",
                                 "q4_0",
                                 "q4_1",
                                 "q5_0",
                                 "q5_1",
                                 "q8_0"};
constexpr std::array kRules = {ScaleRule::standard, ScaleRule::no_clipping, ScaleRule::least_error};

/// Gaussian rows, but for one that is all positive, one of zeros and one with an outlier.
std::vector<float> sample_weights(std::int64_t rows = kRows) {
  std::mt19937 engine(1);
  std::normal_distribution<float> normal(0, 0.02F);
  std::vector<float> weights(rows * kCols);
  for (float& weight : weights) weight = normal(engine);
  for (std::int64_t k = 0; k < kCols; ++k) weights[kCols + k] += 0.1F;
  std::fill_n(weights.begin() + (2 * kCols), kCols, 0.0F);
  weights[(3 * kCols) + 5] = -0.7F;
  return weights;
}

QuantizedMatrix quantized(const std::vector<float>& weights, const char* format,
                          const QuantizeOptions& options = {}) {
  return quantize({weights.data(), DType::f32, std::ssize(weights) / kCols, kCols},
                  Format::parse(format), options);
}

/// Every value that a weight of this group could have been given.
std::vector<double> choices(const QuantizedMatrix& matrix, std::int64_t row, std::int64_t group) {
  const auto [scale, zero, bias] = group_terms(matrix, row, group);
  const double factor = matrix.planes().row_factors.empty() ? 1 : matrix.planes().row_factors[row];
  std::vector<double> values;
  for (const float value : code_values(matrix)) {
    if (std::isfinite(value)) values.push_back(factor * ((scale * (value - zero)) + bias));
  }
  std::ranges::sort(values);
  return values;
}

/// Calls `check(weight, its rounded value, the group's choices)` on each weight.
void for_each_weight(const char* format, ScaleRule rule,
                     const std::function<bool(double, double, const std::vector<double>&)>& check) {
  const std::vector<float> weights = sample_weights();
  const QuantizedMatrix matrix = quantized(weights, format, {rule});
  const std::vector<float> rounded = values_of(matrix);
  std::vector<double> values;
  for (std::int64_t i = 0; i < kRows * kCols; ++i) {
    const std::int64_t group_cols = matrix.spec().group_cols();
    if (i % kCols % group_cols == 0) values = choices(matrix, i / kCols, i % kCols / group_cols);
    ASSERT_TRUE(check(weights[i], rounded[i], values))
        << format << " at " << i << ": " << weights[i] << " became " << rounded[i];
  }
}

double squared_error(const std::vector<float>& weights, const QuantizedMatrix& matrix) {
  const std::vector<float> rounded = values_of(matrix);
  double sum = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) sum += std::pow(rounded[i] - weights[i], 2);
  return sum;
}

TEST(Quantize, PicksTheNearestCode) {
  for (const char* format : kFormats) {
    for (const ScaleRule rule : kRules) {
      if (rule == ScaleRule::standard && Format::parse(format).ggml)
        continue;  // ggml's own rounding.
      for_each_weight(
          format, rule, [](double weight, double rounded, const std::vector<double>& values) {
            const auto above = std::lower_bound(values.begin() + 1, values.end() - 1, weight);
            const double least =
                std::min(std::fabs(*above - weight), std::fabs(*(above - 1) - weight));
            return std::fabs(rounded - weight) <= least + (1e-6 * (values.back() - values.front()));
          });
    }
  }
}

TEST(Quantize, KeepsIntegersWithinHalfAStep) {
  for (const char* format : {"int2", "int4-g32", "int4-g32-zp", "int8", "int8-g16-zp-f16"}) {
    for_each_weight(format, ScaleRule::standard,
                    [](double weight, double rounded, const std::vector<double>& values) {
                      return std::fabs(rounded - weight) <= 0.5001 * (values[1] - values[0]);
                    });
  }
}

TEST(Quantize, ClipsNothingIfToldSo) {
  for (const char* format : kFormats) {
    // A float offset is rounded to the scales' type, and shifts the codes by that much.
    const double slack = Format::parse(format).offset >= Offset::float_zero ? 1e-2 : 1e-6;
    for_each_weight(format, ScaleRule::no_clipping,
                    [=](double weight, double, const std::vector<double>& values) {
                      const double margin = slack * (values.back() - values.front());
                      return weight >= values.front() - margin && weight <= values.back() + margin;
                    });
  }
}

TEST(Quantize, SearchBeatsBothOtherRules) {
  const std::vector<float> weights = sample_weights();
  for (const char* format : kFormats) {
    const double searched =
        squared_error(weights, quantized(weights, format, {ScaleRule::least_error}));
    // Wide codes and power-of-two scales leave little to gain.
    const bool gains =
        Format::parse(format).bits <= 4 && Format::parse(format).scale != Scale::e8m0;
    const double margin = gains ? 0.995 : 1.00001;
    for (const ScaleRule rule : {ScaleRule::standard, ScaleRule::no_clipping}) {
      EXPECT_LE(searched, margin * squared_error(weights, quantized(weights, format, {rule})))
          << format;
    }
  }
}

TEST(Quantize, StaysFiniteAtTheEndsOfTheFloatRange) {
  for (const char* format : kFormats) {
    const bool f16 = Format::parse(format).scale == Scale::f16;
    for (const float size : {0.0F, 1e-42F, 1e-30F, f16 ? 1e4F : 1e37F}) {
      std::vector<float> weights = sample_weights();
      for (float& weight : weights) weight *= size;
      for (const ScaleRule rule : kRules) {
        const std::vector<float> rounded = values_of(quantized(weights, format, {rule}));
        EXPECT_TRUE(std::ranges::all_of(rounded, [=](float x) { return std::fabs(x) <= 2 * size; }))
            << format << " at " << size;
      }
    }
  }
}

TEST(Quantize, GivesTheSameBitsForAnyTypeStrideAndThreadCount) {
  constexpr std::int64_t kManyRows = 150;
  std::vector<float> weights = sample_weights(kManyRows);
  const MutableMatrixView floats{weights.data(), DType::f32, kManyRows, kCols};
  for (const DType dtype : {DType::f16, DType::bf16}) {
    std::vector<std::uint16_t> halves(kManyRows * (kCols + 3));
    const MutableMatrixView strided{halves.data(), dtype, kManyRows, kCols, kCols + 3};
    convert(floats, strided);
    convert(strided, floats);
    for (const char* format : {"int4-g32-zp", "nvfp4", "fp8-block", "q8_0"}) {
      set_num_threads(1);
      const QuantizedMatrix expected = quantized(weights, format);
      set_num_threads(3);
      EXPECT_TRUE(quantize(strided, Format::parse(format)) == expected) << format;
    }
  }
  set_num_threads(0);
}

TEST(Quantize, SetsTheGlobalScaleOfNvfp4) {
  const std::vector<float> weights = sample_weights();
  EXPECT_EQ(quantized(weights, "nvfp4").planes().row_factors[0], 0.7F / (6 * 448));
  const QuantizedMatrix given = quantized(weights, "nvfp4", {.global_scale = 0.001F});
  EXPECT_EQ(given.planes().row_factors[kRows - 1], 0.001F);
  EXPECT_LT(squared_error(weights, given),
            1.5 * squared_error(weights, quantized(weights, "nvfp4")));
}

TEST(Quantize, NamesWhatItCannotDo) {
  std::vector<float> weights = sample_weights();
  EXPECT_TRUE(refuses([&] { quantized(weights, "q4_k"); }, {"q4_k", "no quantizer"},
                      ErrorKind::unsupported));
  EXPECT_TRUE(refuses([&] { quantized(weights, "int4", {.global_scale = 1}); }, {"global scale"}));
  EXPECT_TRUE(refuses([&] { quantized(weights, "nvfp4", {.global_scale = 0}); }, {"positive"}));
  EXPECT_TRUE(refuses([&] { quantized(weights, "nvfp4", {.global_scale = 26880}); },
                      {"underflow", "multiplies"}));
  EXPECT_TRUE(refuses([&] { quantized(weights, "nvfp4", {.global_scale = 1e-6F}); }, {"saturate"}));
  EXPECT_TRUE(refuses([] { parse_scale_rule("best"); }, {"best", "least-error"}));
  weights[kCols + 7] = 1e9;
  EXPECT_TRUE(refuses([&] { quantized(weights, "q4_0"); }, {"too large for f16"}));
  EXPECT_TRUE(refuses([&] { quantized(weights, "int4-f16"); }, {"too large for f16"}));
  weights[kCols + 7] = std::nanf("");
  EXPECT_TRUE(refuses([&] { quantized(weights, "int4"); }, {"[1,7]", "finite"}));
}

}  // namespace
}  // namespace nybble::test
