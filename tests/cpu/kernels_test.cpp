// Where the CPU's loops could go wrong unseen by random products. Runs on each path.

#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "backend/cpu/row_kernels.hpp"
#include "conformance/sweep.hpp"
#include "format/code_stream.hpp"
#include "support/pools.hpp"

namespace nybble::test {
namespace {

/// Weights with scales of 1, whose row i is all `codes[i]`.
QuantizedMatrix rows_of_codes(const char* name, const std::vector<std::uint8_t>& codes,
                              std::int64_t k) {
  Format format = Format::parse(name);
  format.scale = Scale::f32;
  const MatrixSpec spec = {format, std::ssize(codes), k};
  const QuantizedMatrix with_table = random_matrix(spec, 1);
  return {spec, [&](const MutablePlanes& planes) {
            std::ranges::copy(with_table.planes().code_table, planes.code_table.begin());
            const std::vector<float> ones(planes.scales.size() / sizeof(float), 1);
            std::memcpy(planes.scales.data(), ones.data(), planes.scales.size());
            for (std::size_t row = 0; row < codes.size(); ++row) {
              compress_codes(std::vector(k, codes[row]), format.bits,
                             planes.codes.subspan(row * spec.code_stride()));
            }
          }};
}

bool same(float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// Infinities and NaNs among them. The largest codes also meet the largest activations here, which
// would saturate 16-bit sums.
TEST(Codes, EveryOneDecodesExactlyInEveryLoop) {
  constexpr std::int64_t kDepth = 32;
  for (const char* format : {"int2", "int3", "int4", "int5", "int6", "int8", "iq4_nl", "mxfp4",
                             "mxfp6", "mxfp6-e2m3", "mxfp8", "mxfp8-e5m2"}) {
    std::vector<std::uint8_t> codes(std::size_t{1} << Format::parse(format).bits);
    for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = i;
    const QuantizedMatrix b = rows_of_codes(format, codes, kDepth);
    std::vector<float> weights(codes.size() * kDepth);
    b.dequantize(weights);
    const Case base = {.n = b.rows(), .k = kDepth};
    for (Case& test : sweep(base, {1, 9, 40})) {
      if (test.a != DType::bf16) continue;  // The type that reaches every arithmetic.
      test.d = DType::f32;
      const float x = test.m == 1 ? 127 : -127;
      Product product(test, b);
      product.a().write(std::vector(test.m * kDepth, x));
      product.run();
      const std::vector<float> y = product.d().values();
      for (std::size_t i = 0; i < y.size(); ++i) {
        ASSERT_PRED2(same, y[i], kDepth * x * weights[i % codes.size() * kDepth])
            << format << ", code " << i % codes.size() << ": " << product.describe();
      }
    }
  }
}

// Small enough for an emulator, where the conformance suite is too slow.
TEST(Formats, EachMatchesTheReferenceInEveryLoop) {
  const std::int64_t many = device_info({}).path == "avx512bf16" ? 37 : 13;
  std::size_t count = 0;
  for (const Family& family : all_families()) {
    for (const Precision precision : kPrecisions) {
      for (const std::int64_t m : {1 + (count % 6), many + (count % 10)}) {
        const DType dtype = kDTypes.at(++count % kDTypes.size());
        EXPECT_TRUE(passes({.family = family,
                            .m = m,
                            .n = 18,
                            .k = m < many ? 550 : 150,
                            .a = dtype,
                            .precision = precision,
                            .bias = dtype,
                            .gated = count % 7 == 0}));
      }
    }
    ++count;
  }
}

// AMX adds a block's products to the sums a step or two late, so every count of blocks and of
// steps starts and ends that queue differently.
TEST(Blocks, OfEveryHeightAndDepthMatchTheReference) {
  const bool amx = device_info({}).path == "amx";
  std::size_t count = 0;
  for (const std::int64_t m : {9, 17, 33, 64, 75}) {
    for (const std::int64_t k : {32, 96, 256, 330, 700}) {
      for (const Precision precision : kPrecisions) {
        constexpr std::array kFormats = {
            "int4-g128", "int8-g128-zp-f16", "int5-g128-fzp", "int2-g256-bias",
            "int8",      "int3-g128-zp",     "int6"};
        Product product({.family = {kFormats.at(count++ % kFormats.size())},
                         .m = m,
                         .n = 50,
                         .k = k,
                         .a = DType::bf16,
                         .precision = precision});
        EXPECT_TRUE(product.run_and_verify());
        if (!amx) continue;
        EXPECT_EQ(
            kernel_name(product.problem(), product.options()),
            precision == Precision::fast ? "cpu/amx/long_steps/int8" : "cpu/amx/many_rows/bf16");
      }
    }
  }
}

TEST(Blocks, GiveARowTheBitsThatItHasAlone) {
  for (const Family& family : all_families()) {
    Product product({.family = family,
                     .m = 41,
                     .n = 20,
                     .k = 300,
                     .precision = Precision::fast,
                     .batch_invariant = true});
    const Bytes together = product.run();
    Problem last_row = product.problem();
    last_row.a = cpu::rows_of(last_row.a, 40);
    last_row.d = cpu::rows_of(last_row.d, 40);
    matmul(last_row, product.options());
    EXPECT_TRUE(product.d().bytes() == together) << product.describe();
  }
}

// With A the identity, D is the weights as they were multiplied.
TEST(Weights, RoundToANeighbourInBf16WithoutBias) {
  constexpr std::int64_t kSize = 64;
  Product product({.family = {"int8-g16-f32"},
                   .m = kSize,
                   .n = kSize,
                   .k = kSize,
                   .a = DType::bf16,
                   .d = DType::f32});
  std::vector<float> identity(kSize * kSize);
  for (std::int64_t i = 0; i < kSize; ++i) identity[i * (kSize + 1)] = 1;
  product.a().write(identity);
  product.run();
  const std::vector<float> y = product.d().values();
  std::vector<float> weights(y.size());
  product.weights().dequantize(weights);
  double bias = 0;
  for (std::size_t i = 0; i < y.size(); ++i) {
    const float weight = weights[(i % kSize * kSize) + (i / kSize)];
    const float step = weight == 0 ? 0 : std::ldexp(1.0F, std::ilogb(weight) - 7);
    ASSERT_NEAR(y[i], weight, 0.73F * step) << product.describe();
    if (weight != 0) bias += (y[i] / weight) - 1;
  }
  // Four times what chance gives. Cutting the low bits off would give 3e-3.
  EXPECT_LT(std::fabs(bias) / (kSize * kSize), 1.2e-4) << product.describe();
}

// With so few outputs each must keep the bound, which two roundings to bf16 would not.
TEST(Weights, KeepTheirPrecisionInShortRows) {
  for (std::uint64_t seed = 0; seed < 20; ++seed)
    EXPECT_TRUE(passes({.m = 15, .n = 16, .k = 2, .a = DType::bf16, .seed = seed}));
}

/// Passes `values` through the epilogue as the bias of a product that is 0.
std::vector<float> through_epilogue(const std::vector<float>& values, DType d,
                                    Activation activation) {
  Product product({.n = std::ssize(values), .d = d, .alpha = 0, .activation = activation});
  product.problem().epilogue.bias = {values.data(), DType::f32, std::ssize(values)};
  product.run();
  return product.d().values();
}

TEST(Outputs, RoundToNearestEven) {
  // Ties and their neighbours for both types, at every exponent, with infinities and NaNs.
  std::vector<float> values;
  for (std::uint32_t top = 0; top < 512; ++top) {
    for (const std::uint32_t mantissa : {0x0, 0x1000, 0x1001, 0x3000, 0x8000, 0x8001, 0x18000,
                                         0x200000, 0x400000, 0x7FEFFF, 0x7FF000, 0x7FFFFF}) {
      values.push_back(std::bit_cast<float>((top << 23) | mantissa));
    }
  }
  for (const DType d : kDTypes) {
    const std::vector<float> y = through_epilogue(values, d, Activation::none);
    for (std::size_t i = 0; i < y.size(); ++i) {
      ASSERT_PRED2(same, y[i], rounded(values[i], d)) << name_of(d) << " of " << values[i];
    }
  }
}

TEST(Outputs, ActivationsAreAccurateInTheirTailsToo) {
  const auto exact = [](Activation activation, double x) {
    if (activation == Activation::gelu) return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    const double inner = std::sqrt(8 / std::numbers::pi) * (x + (0.044715 * x * x * x));
    return x / (1 + std::exp(activation == Activation::silu ? -x : -inner));
  };
  std::vector<float> values;
  for (int i = -700; i <= 700; ++i) values.push_back(static_cast<float>(i) / 100);
  for (const Activation activation : {Activation::gelu, Activation::gelu_tanh, Activation::silu}) {
    const std::vector<float> y = through_epilogue(values, DType::f32, activation);
    for (std::size_t i = 0; i < y.size(); ++i) {
      const double expected = exact(activation, values[i]);
      ASSERT_NEAR(y[i], expected, 1e-5 * std::fabs(expected)) << "at " << values[i];
    }
    EXPECT_TRUE(std::isnan(through_epilogue({std::nanf("")}, DType::f32, activation)[0]));
  }
}

TEST(Activations, MayBeOfAnyMagnitude) {
  for (const float size : {1e-30F, 1e30F}) {
    for (const Case& test : sweep_families({.n = 8, .k = 128}, {1, 25})) {
      if (test.a == DType::f16) continue;
      Product product(test);
      std::vector<float> x = gaussian(test.m * test.k, 1);
      for (float& value : x) value *= size;
      product.a().write(x);
      EXPECT_TRUE(product.run_and_verify());
    }
  }
}

// Rows too long to stay in cache, so that a block has several strips; then so many that A takes
// several passes.
TEST(Large, BlocksOfEveryShapeMatchTheReference) {
  BackwardPool pool(2);
  for (const Precision precision : kPrecisions) {
    for (Case test : {Case{.m = 90, .n = 3100, .k = 2100}, Case{.m = 1100, .n = 3, .k = 9000}}) {
      test.precision = precision;
      Product product(test);
      product.options().context.pool = &pool;
      EXPECT_TRUE(product.run_and_verify());
    }
  }
}

/// Multiplies something else before it runs its tasks, as a pool that steals work may.
class BusyPool : public BackwardPool {
 public:
  explicit BusyPool(Product& other) : BackwardPool(2), other_(other) {}
  void run(int count, Task task, void* argument) override {
    other_.run();
    BackwardPool::run(count, task, argument);
  }

 private:
  Product& other_;
};

TEST(Large, ACallMayStartInsideAnother) {
  Product inner({.m = 8, .n = 8, .k = 1024, .seed = 2});
  Product outer({.m = 8, .n = 256, .k = 1024});
  BusyPool pool(inner);
  outer.options().context.pool = &pool;
  EXPECT_TRUE(outer.run_and_verify());
  EXPECT_GT(pool.tasks_run(), 0);
}

#ifdef __x86_64__
TEST(Threads, KeepTheirOwnConfigurationOfAmx) {
  if (device_info({}).path != "amx") GTEST_SKIP() << "no other path touches it";
  std::array<std::uint8_t, 64> before = {1};  // One tile, of 8 rows of 32 bytes.
  before[16] = 32;
  before[48] = 8;
  asm volatile("ldtilecfg %0" : : "m"(before));
  for (const Precision precision : kPrecisions)
    EXPECT_TRUE(passes({.m = 20, .n = 16, .k = 128, .a = DType::bf16, .precision = precision}));
  std::array<std::uint8_t, 64> after{};
  asm volatile("sttilecfg %0\n\ttilerelease" : "=m"(after));
  EXPECT_EQ(after, before);
}
#endif

TEST(Threads, ASmallLayerWakesNone) {
  Product product({.m = 1, .n = 256, .k = 512});
  BackwardPool pool(16);
  product.options().context.pool = &pool;
  EXPECT_TRUE(product.run_and_verify());
  EXPECT_EQ(pool.tasks_run(), 0);
}

}  // namespace
}  // namespace nybble::test
