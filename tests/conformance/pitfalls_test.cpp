// Inputs on which quantized kernels are known to go wrong.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "conformance/sweep.hpp"
#include "nybble/rearrange.hpp"
#include "nybble/reference.hpp"

namespace nybble::test {
namespace {

using Fill = std::function<void(const MutablePlanes&)>;

// Bytes that hold two equal 4-bit codes.
constexpr std::uint8_t kInt4Ones = 0x99;
constexpr std::uint8_t kE2M1Ones = 0x22;
constexpr std::uint8_t kE2M1Sixes = 0x77;
constexpr std::uint8_t kE4M3One = 0x38;
constexpr std::uint8_t kE4M3Largest = 0x7E;  // 448

void set_scales(const MutablePlanes& planes, DType dtype, const std::vector<float>& scales) {
  convert({scales.data(), DType::f32, 1, std::ssize(scales)},
          {planes.scales.data(), dtype, 1, std::ssize(scales)});
}

/// Multiplies rows that are all `x` by the weights that `fill` writes, and returns D.
std::vector<float> multiply(const Case& test, const Fill& fill, const std::vector<float>& x) {
  Product product(test, {test.family.spec(test.n, test.k), fill});
  std::vector<float> rows;
  for (std::int64_t row = 0; row < test.m; ++row) rows.insert(rows.end(), x.begin(), x.end());
  product.a().write(rows);
  product.run();
  return product.d().values();
}

/// Expects every row of D to be `y`, rounded once; `fast` may miss by a rounding of A's scale.
void expect_rows(const Case& test, const Fill& fill, const std::vector<float>& x,
                 const std::vector<float>& y) {
  const std::vector<float> d = multiply(test, fill, x);
  for (std::size_t i = 0; i < d.size(); ++i) {
    const float expected = rounded(y[i % y.size()], test.d);
    const double slack =
        test.precision == Precision::fast ? error_bound(test.a, test.d, test.precision) : 0x1p-22;
    ASSERT_NEAR(d[i], expected, std::fabs(expected) * slack)
        << "at column " << i % y.size() << " of " << Product(test).describe();
  }
}

std::vector<float> ones(std::int64_t count) {
  std::vector<float> values(count, 1);
  return values;
}

TEST(Pitfalls, DepthsThatAreNoMultipleOfATile) {
  for (const std::int64_t k : {10944, 7392}) expect_all_pass(sweep({.n = 8, .k = k}, {1, 33}));
  expect_all_pass(sweep({.family = {"int4-g64"}, .n = 64, .k = 192}));
}

TEST(Pitfalls, APartialLastGroup) {
  const Family family = {"int4-g32-zp-f32"};
  EXPECT_TRUE(passes({.family = family, .m = 1, .n = 1152, .k = 4304, .a = DType::f16}));
  expect_all_pass(sweep({.family = family, .n = 2, .k = 48}));
}

/// Cuts the weights along K. Each shard's product is added to the last in place, as f32.
void expect_shards_add_up(Case whole, const std::vector<std::int64_t>& cuts) {
  whole.d = DType::f32;
  Product product(whole);
  Problem problem = product.problem();
  std::int64_t begin = 0;
  for (const std::int64_t end : cuts) {
    const PackedMatrix shard = pack(slice_cols(product.weights(), begin, end), test_device());
    problem.a.data = static_cast<std::byte*>(product.a().view().data) + (begin * size_of(whole.a));
    problem.a.cols = end - begin;
    problem.b = &shard;
    matmul(problem, product.options());
    synchronize(test_device());
    problem.epilogue = {.beta = 1, .c = problem.d};
    begin = end;
  }
  EXPECT_TRUE(product.verify());
}

TEST(Pitfalls, ShardsAddUpToTheWhole) {
  const Family act_order = {"int4-g128-zp-f16", RowFactor::none, Permutation::shuffled};
  const Case base = {.family = act_order, .n = 16, .k = 256};
  for (const Case& test : sweep(base, {1, 35})) {
    expect_shards_add_up(test, {128, 256});
  }
  for (const Case& test : sweep({.family = {"fp8-block"}, .n = 16, .k = 768}, {1, 35})) {
    expect_shards_add_up(test, {64, 576, 768});
  }
  for (const Case& test : sweep({.family = {"mxfp4"}, .n = 16, .k = 2880}, {16})) {
    expect_shards_add_up(test, {360, 720, 1080, 1440, 1800, 2160, 2520, 2880});
  }
}

TEST(Pitfalls, EachGroupHasItsOwnSignedScale) {
  for (const auto& [format, group] : {std::pair{"int4-g16", 16},
                                      {"int4-g32", 32},
                                      {"int4-g48", 48},
                                      {"int4-g64", 64},
                                      {"int4-g128", 128}}) {
    const Fill fill = [](const MutablePlanes& planes) {
      std::ranges::fill(planes.codes, kInt4Ones);
      set_scales(planes, DType::bf16, {1, -1});
    };
    std::vector<float> x = ones(group);
    x.resize(2 * x.size(), 4);
    const Case base = {.family = {format}, .k = std::ssize(x)};
    for (const Case& test : sweep(base)) {
      expect_rows(test, fill, x, {-3.0F * static_cast<float>(group)});
    }
  }
}

TEST(Pitfalls, ASumBeyondF16IsScaledBeforeItIsNarrowed) {
  const Fill fill = [](const MutablePlanes& planes) {
    std::ranges::fill(planes.codes, kE2M1Sixes);
    std::ranges::fill(planes.scales, kE4M3Largest);
    planes.row_factors[0] = 1e-3F;
  };
  for (const Case& test : sweep({.family = {"nvfp4", RowFactor::multiplies}, .k = 32})) {
    expect_rows(test, fill, ones(32), {86.016F});
  }
}

TEST(Pitfalls, FusedProjectionsKeepTheirGlobalScales) {
  const Fill fill = [](const MutablePlanes& planes) {
    std::ranges::fill(planes.codes, kE2M1Ones);
    std::ranges::fill(planes.scales, kE4M3One);
    std::ranges::copy(std::array{1.0F, 2.0F}, planes.row_factors.begin());
  };
  for (const Case& test : sweep({.family = {"nvfp4", RowFactor::divides}, .n = 2, .k = 32})) {
    expect_rows(test, fill, ones(32), {32, 16});
  }
}

/// Row i of the weights is all `scales[i]`. Unpacking must bring each back exactly. So must one
/// activation of 1, unless A's type, to which a scale may be rounded, cannot hold it.
void expect_scales_survive(const char* format, const Fill& fill, const std::vector<float>& scales) {
  const QuantizedMatrix weights(Family{format}.spec(std::ssize(scales), 32), fill);
  std::vector<float> decoded(scales.size() * 32);
  unpack(pack(weights, test_device())).dequantize(decoded);
  for (std::size_t i = 0; i < decoded.size(); ++i)
    ASSERT_EQ(decoded[i], scales[i / 32]) << "in row " << i / 32;

  std::vector<float> x(32);
  x[0] = 1;
  const Case base = {.family = {format}, .n = std::ssize(scales), .k = 32};
  for (Case& test : sweep(base)) {
    if (test.precision == Precision::fast) continue;
    test.d = DType::f32;
    const std::vector<float> d = multiply(test, fill, x);
    // x86's bf16 instructions take numbers below 2^-126 as 0, whatever the program asks for.
    const bool flushes = Product(test).describe().ends_with("_rows/bf16");
    for (std::size_t i = 0; i < scales.size(); ++i) {
      if (rounded(scales[i], test.a) != scales[i]) continue;
      if (flushes && std::fpclassify(scales[i]) == FP_SUBNORMAL) continue;
      ASSERT_EQ(d[i], scales[i]) << "in row " << i << " of " << Product(test).describe();
    }
  }
}

TEST(Pitfalls, EveryE4M3ScaleDecodesExactly) {
  std::vector<float> scales;
  for (int code = 0; code <= kE4M3Largest; ++code) {
    const int significand = code < 8 ? code : 8 + (code % 8);
    scales.push_back(std::ldexp(static_cast<float>(significand), std::max(code / 8, 1) - 10));
  }
  const Fill fill = [](const MutablePlanes& planes) {
    std::ranges::fill(planes.codes, kE2M1Ones);
    for (std::size_t i = 0; i < planes.scales.size(); ++i) planes.scales[i] = i / 2;
  };
  expect_scales_survive("nvfp4", fill, scales);
}

TEST(Pitfalls, EveryE8M0ScaleDecodesExactly) {
  std::vector<float> scales(255);
  for (int code = 0; code < 255; ++code) scales[code] = std::ldexp(1.0F, code - 127);
  const Fill fill = [](const MutablePlanes& planes) {
    std::ranges::fill(planes.codes, kE2M1Ones);
    for (std::size_t i = 0; i < planes.scales.size(); ++i) planes.scales[i] = i;
  };
  expect_scales_survive("mxfp4", fill, scales);
}

TEST(Pitfalls, F16ScalesKeepTheirSubnormalsAndLowBits) {
  const std::vector<float> scales = {0x1p-24F, 0x3p-24F, -0x1p-20F, 0x3FFp-24F, 0x401p-10F, 4096};
  const Fill fill = [&](const MutablePlanes& planes) {
    std::ranges::fill(planes.codes, kInt4Ones);
    set_scales(planes, DType::f16, scales);
  };
  expect_scales_survive("q4_0", fill, scales);
}

TEST(Pitfalls, ABlockSumBeyondF16StaysFinite) {
  for (const Case& test : sweep({.family = {"q4_1"}, .n = 3, .k = 32})) {
    Product product(test);
    product.a().write(std::vector<float>(test.m * test.k, 2100));
    EXPECT_TRUE(product.run_and_verify());
  }
}

TEST(Pitfalls, ACodeEqualToItsZeroPointIsExactlyZero) {
  const Fill fill = [](const MutablePlanes& planes) {
    std::ranges::fill(planes.codes, 0xFF);
    planes.offsets[0] = 15;
    set_scales(planes, DType::f16, {5000});
  };
  for (const Case& test : sweep({.family = {"int4-g128-zp-f16"}, .k = 128})) {
    expect_rows(test, fill, gaussian(128, 1), {0});
  }
}

TEST(Pitfalls, ZeroPointsKeepTheirWholeRange) {
  for (const char* format : {"int2-g32-zp", "int3-g32-zp", "int4-g32-zp", "int8-g32-zp"}) {
    std::vector<float> y(std::size_t{1} << Format::parse(format).bits);
    for (std::size_t zero = 0; zero < y.size(); ++zero) y[zero] = -32.0F * static_cast<float>(zero);
    const Fill fill = [](const MutablePlanes& planes) {
      set_scales(planes, DType::bf16, ones(std::ssize(planes.offsets)));
      for (std::size_t i = 0; i < planes.offsets.size(); ++i) planes.offsets[i] = i;
    };
    const Case base = {.family = {format}, .n = std::ssize(y), .k = 32};
    for (const Case& test : sweep(base, {1, 35})) {
      expect_rows(test, fill, ones(32), y);
    }
  }
}

TEST(Pitfalls, ActivationsAreNotQuantizedByDefault) {
  const Fill fill = [](const MutablePlanes& planes) {
    std::ranges::fill(planes.codes, kInt4Ones);
    planes.codes[0] = 0x98;  // The outlier's weight is 0.
    set_scales(planes, DType::f16, {1});
  };
  std::vector<float> x = ones(32);
  x[0] = 1000;
  for (const Case& test : sweep({.family = {"q4_0"}, .k = 32})) {
    if (test.precision == Options{}.precision) expect_rows(test, fill, x, {31});
  }
}

TEST(Pitfalls, NothingToDoIsASuccess) {
  const PackedMatrix b = pack(random_matrix(Family{}.spec(8, 128), 1), test_device());
  const Problem empty = {{nullptr, DType::f16, 0, 128}, &b, {nullptr, DType::f16, 0, 8}};
  EXPECT_NO_THROW(matmul(empty));
  EXPECT_NO_THROW(matmul(std::span<const Problem>{}));
  EXPECT_EQ(kernel_name(empty), "none");
}

TEST(Pitfalls, MoreColumnsThanAGridHasBlocks) {
  EXPECT_TRUE(passes({.m = 2, .n = 73448, .k = 32, .a = DType::f16}));
  EXPECT_TRUE(passes({.m = 66000, .n = 2, .k = 16, .a = DType::f16}));
}

// A and D are column ranges of one array of over 2^31 elements, of which little is touched.
TEST(Pitfalls, RowOffsetsBeyond32Bits) {
  constexpr std::int64_t kElements = std::int64_t{1} << 31;
  constexpr std::int64_t kWidth = 128;
  const Buffer array(test_device(), 2 * (kElements + (100 * kWidth)));
  auto* const start = static_cast<std::uint16_t*>(array.data());
  for (const Case& test : sweep({.n = kWidth, .k = kWidth}, {2, 33})) {
    if (test.a == DType::f32) continue;
    Product product(test);
    const std::int64_t stride = (kElements / (test.m - 1)) + kWidth;
    const auto copy_rows = [&](MutableMatrixView to, MatrixView from) {
      for (std::int64_t row = 0; row < test.m; ++row) {
        copy(test_device(), static_cast<std::uint16_t*>(to.data) + (row * to.stride),
             static_cast<const std::uint16_t*>(from.data) + (row * from.stride), 2 * kWidth);
      }
    };
    const MutableMatrixView a = {start, test.a, test.m, kWidth, stride};
    const MutableMatrixView d = {start + kWidth, test.d, test.m, kWidth, stride};
    copy_rows(a, product.a().view());
    copy_rows(d, product.d().view());
    matmul({a, product.problem().b, d}, product.options());
    copy_rows(product.d().view(), d);
    EXPECT_TRUE(product.verify());
  }
}

TEST(Pitfalls, CountsBeyond32Bits) {
  if (setting("NYBBLE_TEST_LARGE").empty()) GTEST_SKIP() << "takes 20 GB; set NYBBLE_TEST_LARGE";
  EXPECT_TRUE(passes({.m = 1, .n = 66000, .k = 65536, .a = DType::bf16}));
  EXPECT_TRUE(passes({.m = 33000, .n = 66000, .k = 16, .a = DType::bf16}));
}

}  // namespace
}  // namespace nybble::test
