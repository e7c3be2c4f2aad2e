// Block-scaled operands, quantizing on the device, and what else is done to A and D on the way.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "conformance/allocation_count.hpp"
#include "conformance/sweep.hpp"
#include "nybble/quantize.hpp"
#include "support/pools.hpp"

namespace nybble::test {
namespace {

constexpr ScaleLayout kSwizzled = ScaleLayout::swizzled;
constexpr std::array kByteScaled = {"nvfp4",      "mxfp4", "mxfp6",     "mxfp6-e2m3",
                                    "mxfp8-e5m2", "mxfp8", "nvfp4-e8m0"};

/// The same product with a packed and with an unpacked B.
void expect_both_pass(Case test, const Scaling& b) {
  test.family = {b.format, test.seed % 2 == 0 ? RowFactor::none : RowFactor::multiplies};
  EXPECT_TRUE(passes(test));
  test.scaled_b = b;
  EXPECT_TRUE(passes(test));
}

TEST(Scaled, EveryPairOfFormats) {
  std::uint64_t seed = 0;
  for (const char* a : kByteScaled) {
    for (const char* b : kByteScaled) {
      ++seed;
      expect_both_pass({.m = seed % 3 == 0 ? 35 : 4,
                        .n = 72,
                        .k = 160,
                        .scaled_a = varied(a, seed),
                        .seed = seed},
                       varied(b, seed / 2));
    }
  }
}

TEST(Scaled, Fp8WithRowAndBlockScales) {
  std::uint64_t seed = 0;
  for (const auto& [a, b] :
       {std::pair{"fp8", "fp8"}, {"fp8-g128", "fp8-block"}, {"fp8-block", "fp8"}}) {
    for (const std::int64_t m : {2, 130}) {
      ++seed;
      expect_both_pass({.m = m,
                        .n = 140,
                        .k = 272,
                        .d = kDTypes.at(seed % 3),
                        .scaled_a = varied(a, seed),
                        .seed = seed},
                       varied(b, seed + 1));
    }
  }
}

TEST(Scaled, AnyWeightTakesAScaledA) {
  for (Case& test : sweep_families({.n = 40, .k = 256}, {7, 40})) {
    test.a = DType::f32;
    test.scaled_a = varied(kWritable.at(test.seed % kWritable.size()), test.seed);
    EXPECT_TRUE(passes(test));
  }
}

TEST(Scaled, FloatsTakeAnUnpackedB) {
  for (Case& test : sweep({.n = 130, .k = 200}, {2, 20})) {
    test.scaled_b = varied(kWritable.at(test.seed % kWritable.size()), test.seed);
    EXPECT_TRUE(passes(test));
  }
}

TEST(Scaled, AnyShapeAndPlacement) {
  std::uint64_t seed = 0;
  for (const auto& [m, n, k] :
       {std::array{0, 8, 32}, {1, 1, 1}, {3, 17, 15}, {5, 33, 49}, {129, 31, 101}, {2, 257, 530}}) {
    for (const char* format : {"nvfp4", "mxfp6", "mxfp8"}) {
      ++seed;
      Case test = {.m = m,
                   .n = n,
                   .k = k,
                   .placement = {3, true},
                   .scaled_a = varied(format, seed),
                   .seed = seed};
      expect_both_pass(test, varied(format, seed + 1));
      test.scaled_d = varied(format, seed + 2);
      expect_both_pass(test, varied(format, seed + 1));
    }
  }
}

TEST(Scaled, TheEpilogueApplies) {
  for (const DType d : kDTypes) {
    const Case base = {.m = 20,
                       .n = 48,
                       .k = 128,
                       .d = d,
                       .alpha = 30,
                       .device_alpha = 0.5F,
                       .beta = -2,
                       .scaled_a = Scaling{}};
    Case in_place = base;
    in_place.addend = Addend::in_place;
    in_place.device_rows = 13;
    expect_both_pass(in_place, {});
    Case gated = base;
    gated.bias = DType::f16;
    gated.activation = Activation::silu;
    gated.gated = true;
    expect_both_pass(gated, {});
  }
}

TEST(Scaled, DIsRoundedRightly) {
  std::uint64_t seed = 0;
  for (const char* format : kWritable) {
    for (const std::int64_t m : {2, 37}) {
      ++seed;
      Case test = {.m = m,
                   .n = 300,
                   .k = 64,
                   .alpha = 4,
                   .beta = 0.5F,
                   .c = DType::f16,
                   .gated = seed % 3 == 0,
                   .scaled_d = varied(format, seed),
                   .seed = seed};
      if (seed % 4 == 0) test.device_rows = 30;
      EXPECT_TRUE(passes(test));
      test.scaled_a = Scaling{};
      expect_both_pass(test, {});
    }
  }
}

TEST(Scaled, TheReferenceNoticesAWrongCodeOrScale) {
  for (const bool code : {true, false}) {
    Product product({.m = 4, .n = 128, .k = 64, .scaled_d = Scaling{"mxfp8"}});
    ASSERT_TRUE(product.run_and_verify());
    const MutableScaledView& d = product.scaled_d().view();
    const MutableScaledView host = product.scaled_d().fetch();
    const std::byte wrong =
        *static_cast<const std::byte*>(code ? host.codes : host.scales) ^ std::byte{2};
    copy(test_device(), code ? d.codes : d.scales, &wrong, 1);
    EXPECT_FALSE(product.verify());
  }
}

TEST(Scaled, OneProductFeedsTheNext) {
  const Scaling between = {"nvfp4", kSwizzled, 2, true, true};
  Product first({.m = 20, .n = 96, .k = 64, .scaled_d = between});
  Product second({.family = {"nvfp4"}, .m = 20, .n = 40, .k = 96, .scaled_a = between});
  first.problem().scaled_d = second.scaled_a().view();
  matmul(first.problem());
  EXPECT_TRUE(second.run_and_verify());
  const std::vector<float> y = second.d().values();
  EXPECT_EQ(std::ranges::count(y, 0.0F), 0);
}

TEST(Scaled, AWorkspaceLeavesNothingToAllocate) {
  Product product({.m = 20,
                   .n = 70,
                   .k = 200,
                   .scaled_a = Scaling{"mxfp8"},
                   .scaled_b = Scaling{"mxfp6"},
                   .scaled_d = Scaling{}});
  const Bytes without = product.run();
  BackwardPool pool(3);
  product.options().context.pool = &pool;
  const GuardedMemory workspace(test_device(), workspace_size(product.problem(), product.options()),
                                1);
  product.options().workspace = workspace.span();
  EXPECT_TRUE(product.run() == without);
  EXPECT_EQ(allocations_of([&] { matmul(product.problem(), product.options()); }), 0);
  EXPECT_TRUE(workspace.surroundings_are_intact());
}

/// Rows of very different sizes, with a group of zeros.
std::vector<float> spread_values(std::int64_t rows, std::int64_t cols) {
  std::vector<float> values = gaussian(rows * cols, cols);
  for (std::int64_t i = 0; i < rows * cols; ++i)
    values[i] = std::ldexp(values[i], static_cast<int>(i / cols * 7 % 25) - 14);
  std::fill_n(values.begin(), std::min<std::int64_t>(cols, 32), 0.0F);
  return values;
}

TEST(Quantizing, GivesTheBitsOfTheHostsQuantizer) {
  std::uint64_t turn = 0;
  for (const char* format : kWritable) {
    for (const ScaleRule rule : {ScaleRule::cutlass, ScaleRule::torchao}) {
      for (const auto& [rows, cols] : {std::pair{9, 512}, {131, 45}, {2, 4400}, {1, 1100}}) {
        ++turn;
        const Placement placement = {cols % 2, cols % 2 == 1};
        Operand x(test_device(), kDTypes.at(turn % 3), rows, cols, placement);
        x.write(spread_values(rows, cols));
        const bool has_global = Format::parse(format).scale == Scale::e4m3;
        Scaling scaling = varied(format, turn / 2);
        scaling.global = has_global ? 0.37F : 1;
        scaling.divides = false;
        ScaledOperand result(test_device(), scaling, rows, cols, placement);
        quantize_into(x.view(), result.view(), rule);
        const auto global = has_global ? std::optional(scaling.global) : std::nullopt;
        EXPECT_TRUE(from_view(result.fetch()) ==
                    quantize(x.written(), Format::parse(format), {rule, global}))
            << scaling << " turn " << turn;
        EXPECT_TRUE(result.holds_only(rows)) << scaling << " turn " << turn;
      }
    }
  }
}

TEST(Quantizing, NaNAndInfinityStayInTheirRowsOfAProduct) {
  for (const char* format : {"nvfp4", "mxfp4", "mxfp8", "fp8"}) {
    constexpr std::int64_t kCols = 96;
    Product product({.family = {format}, .m = 4, .n = 40, .k = kCols, .scaled_a = Scaling{format}});
    std::vector<float> x = gaussian(4 * kCols, 1);
    x[kCols] = std::numeric_limits<float>::quiet_NaN();
    x[(3 * kCols) - 1] = -std::numeric_limits<float>::infinity();
    product.a().write(x);
    quantize_into(product.a().view(), product.scaled_a().view());
    product.run();
    const std::vector<float> y = product.d().values();
    for (std::size_t i = 0; i < y.size(); ++i)
      ASSERT_EQ(std::isnan(y[i]), i / 40 == 1 || i / 40 == 2) << format << " at " << i;
  }
}

TEST(Quantizing, FindsTheGlobalScaleOfTheFiniteValues) {
  const Format format = Format::parse("nvfp4");
  Operand found(test_device(), DType::f32, 1, 1);
  const auto find = [&](const Operand& x) {
    find_global_scale(test_device(), x.view(), format, static_cast<float*>(found.view().data));
    return found.values()[0];
  };
  for (const DType type : kDTypes) {
    const std::int64_t rows = type == DType::f16 ? 70 : 200;
    Operand x(test_device(), type, rows, 333, {1, true});
    std::vector<float> values = gaussian(rows * 333, 1);
    values[5] = std::numeric_limits<float>::infinity();
    values[600] = std::numeric_limits<float>::quiet_NaN();
    values.back() = -21;
    x.write(values);
    EXPECT_EQ(find(x), 21.0F / (6 * 448));
    x.write(std::vector<float>(values.size()));
    EXPECT_EQ(find(x), 1);
  }
  EXPECT_EQ(find(Operand(test_device(), DType::f32, 0, 16)), 1);
}

TEST(Fused, RmsNorm) {
  for (Case& test : sweep_families({.n = 40, .k = 200, .placement = {3, true}})) {
    test.norm = kDTypes.at(test.seed % 3);
    EXPECT_TRUE(passes(test));
  }
  EXPECT_TRUE(passes({.m = 3,
                      .n = 200,
                      .k = 1024,
                      .a = DType::bf16,
                      .outliers = true,
                      .activation = Activation::silu,
                      .gated = true,
                      .norm = DType::bf16}));
  EXPECT_TRUE(passes({.m = 2, .n = 32, .k = 4400, .a = DType::f16, .norm = DType::f16}));
}

// Codes that count from 0 have a large mean, which a bias cancels only if both meet the same
// numbers.
TEST(Fused, RmsNormBeforeWeightsWithBiases) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    EXPECT_TRUE(passes({.family = {seed % 2 == 0 ? "q4_1" : "int4-bias"},
                        .m = 1,
                        .n = 256,
                        .k = 512,
                        .a = DType::bf16,
                        .norm = DType::bf16,
                        .seed = seed}));
  }
}

TEST(Fused, ClampedSwiglu) {
  expect_all_pass(sweep_families({.n = 600,
                                  .k = 64,
                                  .bias = DType::f32,
                                  .activation = Activation::clamped_swiglu,
                                  .gated = true},
                                 {1, 20}));
}

}  // namespace
}  // namespace nybble::test
