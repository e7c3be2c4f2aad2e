// Every kind of problem, against the float64 reference.

#include <gtest/gtest.h>

#include <algorithm>
#include <cctype>
#include <deque>
#include <random>

#include "conformance/sweep.hpp"

namespace nybble::test {
namespace {

constexpr std::array kActivations = {Activation::none, Activation::relu, Activation::gelu,
                                     Activation::gelu_tanh, Activation::silu};

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class Range>
  auto among(const Range& items) {
    return items[engine_() % items.size()];
  }
  /// On, or one away from, a multiple of a power of two from 16 to 256.
  int near_edge(int limit) {
    const int tile = 16 << between(0, 4);
    const int edge = tile * between(1, std::max(limit / tile, 1));
    return std::min(edge + between(-1, 1), limit);
  }

 private:
  std::mt19937_64 engine_;
};

class EveryFamily : public testing::TestWithParam<std::size_t> {};

// The shapes differ from case to case, so that the families between them meet many edges.
TEST_P(EveryFamily, MatchesTheReference) {
  Dice dice(GetParam());
  const Case base = {.family = all_families()[GetParam()], .seed = 100 * GetParam()};
  for (Case& test : sweep(base, {1, 8, 32, 130})) {
    const auto most_rows = static_cast<int>(test.m);
    test.m = dice.between((most_rows / 4) + 1, most_rows);
    // At least 256 outputs, so that the tighter measure of error applies.
    test.n = (256 / test.m) + dice.between(9, 40);
    test.k = dice.one_in(2) ? 32 * dice.between(9, 12) : dice.between(257, 400);
    EXPECT_TRUE(passes(test));
  }
}

std::string family_label(const testing::TestParamInfo<std::size_t>& info) {
  std::string label = testing::PrintToString(all_families()[info.param]);
  std::ranges::replace_if(label, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return label;
}

INSTANTIATE_TEST_SUITE_P(, EveryFamily, testing::Range(std::size_t{0}, all_families().size()),
                         family_label);

TEST(Shapes, RowsOnEitherSideOfTileEdges) {
  expect_all_pass(sweep_families({.n = 130, .k = 256}, {2, 3, 4, 5, 6, 8, 9, 12, 13, 15, 16, 17}));
  expect_all_pass(sweep_families({.n = 34, .k = 160},
                                 {24, 31, 32, 33, 48, 63, 64, 65, 127, 128, 129, 256, 257, 300}));
}

TEST(Shapes, ColumnsOnEitherSideOfTileEdges) {
  for (const std::uint16_t n : {1, 2, 15, 16, 17, 63, 64, 65, 128, 129, 256, 257}) {
    expect_all_pass(sweep_families({.n = n, .k = 128, .seed = n}, {3, 40}));
  }
}

TEST(Shapes, DepthsTooShortToFillAPipeline) {
  for (const std::uint16_t k : {1, 2, 7, 16, 31, 33, 64, 127, 129}) {
    expect_all_pass(sweep_families({.n = 260, .k = k, .seed = k}, {1, 35}));
  }
}

// With few outputs, each must be right on its own, also where its weight's offset nearly cancels.
TEST(Shapes, ASingleColumnWithOffsets) {
  for (const char* format : {"q4_1", "q5_k"}) {
    for (std::uint64_t seed = 0; seed < 16; ++seed) {
      EXPECT_TRUE(passes({.family = {format}, .n = 250, .seed = seed}));
    }
  }
}

TEST(Shapes, SeveralTilesEveryWay) {
  expect_all_pass(sweep({.n = 270, .k = 1100}, {4}));
  expect_all_pass(sweep_families({.n = 260, .k = 576}, {140}));
}

TEST(Operands, AnyStrideAndAnyElementAlignedPointer) {
  for (const Placement placement : {Placement{1, false}, {8, false}, {0, true}, {3, true}}) {
    expect_all_pass(
        sweep_families({.n = 72, .k = 256, .placement = placement, .beta = 1, .bias = DType::f16}));
  }
}

TEST(Operands, AStrideOfZeroRepeatsARowOfA) {
  for (const Case& test : sweep_families({.n = 40, .k = 128}, {7, 70})) {
    Product product(test);
    std::vector<float> rows = gaussian(test.m * test.k, 0);
    for (std::int64_t i = test.k; i < std::ssize(rows); ++i) rows[i] = rows[i - test.k];
    product.a().write(rows);
    product.problem().a.stride = 0;
    EXPECT_TRUE(product.run_and_verify());
  }
}

TEST(Operands, EachHasItsOwnType) {
  for (std::size_t d = 0; d < kDTypes.size(); ++d) {
    for (Case& test : sweep_families({.n = 44, .k = 128, .beta = 0.5F})) {
      test.d = kDTypes.at(d);
      test.c = kDTypes.at((d + test.seed) % 3);
      test.bias = kDTypes.at((d + (test.seed / 2)) % 3);
      EXPECT_TRUE(passes(test));
    }
  }
}

TEST(Accuracy, HoldsOverLongRowsWithAndWithoutOutliers) {
  for (const bool outliers : {false, true}) {
    expect_all_pass(sweep_families({.n = 64, .k = 4096, .outliers = outliers}, {4}));
    expect_all_pass(sweep_families({.n = 16, .k = 4096, .outliers = outliers}, {40}));
  }
}

TEST(Epilogue, ScalesFromTheHostAndFromTheDevice) {
  expect_all_pass(sweep_families({.n = 70, .k = 128, .alpha = -0.75F, .device_alpha = 3}));
  expect_all_pass(sweep_families({.n = 70, .k = 128, .alpha = 0, .bias = DType::f32}));
}

TEST(Epilogue, AddsCFromAnywhere) {
  for (const Addend addend : {Addend::separate, Addend::in_place, Addend::one_row}) {
    expect_all_pass(sweep_families({.n = 70, .k = 128, .beta = -0.5F, .addend = addend}));
  }
  // So deep that K is split or blocked, and a partial sum in D would overwrite C.
  expect_all_pass(sweep({.n = 8, .k = 8320, .beta = 2, .addend = Addend::in_place}, {2, 33}));
}

TEST(Epilogue, LeavesCUnreadWhenBetaIsZero) {
  for (const Case& test : sweep({.n = 40, .k = 128})) {
    Product product(test);
    const Operand poison(test_device(), test.d, test.m, test.n);
    product.problem().epilogue.c = poison.view();
    EXPECT_TRUE(product.run_and_verify());
  }
}

TEST(Epilogue, EveryActivationPlainAndGated) {
  for (const Activation activation : kActivations) {
    for (const bool gated : {false, true}) {
      expect_all_pass(sweep_families({.n = 134,
                                      .k = 64,
                                      .alpha = 8,
                                      .beta = gated ? 0.5F : 0,
                                      .bias = DType::bf16,
                                      .activation = activation,
                                      .gated = gated,
                                      .seed = static_cast<std::uint64_t>(activation)},
                                     {5, 35}));
    }
  }
}

TEST(Epilogue, ActivationsStayFiniteFarFromZero) {
  for (const Activation activation : kActivations) {
    expect_all_pass(sweep({.n = 128, .k = 32, .alpha = 4000, .activation = activation}, {8}));
  }
}

TEST(DeviceRows, LimitWhatIsWritten) {
  for (const std::int32_t rows : {0, 1, 5, 66, 70}) {
    for (Case& test : sweep_families({.n = 40, .k = 256})) {
      test.device_rows = std::min<std::int64_t>(rows, test.m);
      EXPECT_TRUE(passes(test));
    }
  }
}

TEST(DeviceRows, OutOfRangeReachNothingOutsideD) {
  for (const std::int32_t rows : {-1, 1000}) {
    expect_all_pass(sweep({.n = 40, .k = 128, .device_rows = rows}));
  }
}

TEST(Groups, MixFormatsShapesAndEmptyProblems) {
  for (const Precision precision : kPrecisions) {
    std::deque<Product> products;
    std::vector<Problem> problems;
    for (Case& test : sweep_families({.bias = DType::f32}, {0, 3, 0, 40})) {
      test.precision = precision;
      test.n = 20 + test.seed;
      test.k = 600 - (16 * test.seed);
      problems.push_back(products.emplace_back(test).problem());
    }
    Options options = {.precision = precision};
    const GuardedMemory workspace(test_device(), workspace_size(problems, options));
    options.workspace = workspace.span();
    matmul(problems, options);
    for (Product& product : products) EXPECT_TRUE(product.verify());
    EXPECT_TRUE(workspace.surroundings_are_intact());
  }
}

Case random_case(std::uint64_t seed) {
  Dice dice(seed);
  const bool many_rows = dice.one_in(3);
  const DType a = dice.among(kDTypes);
  Case test = {.family = dice.among(all_families()),
               .m = many_rows ? dice.near_edge(300) : dice.between(1, 20),
               .n = dice.one_in(2) ? dice.near_edge(300) : dice.between(1, 100),
               .k = dice.one_in(2) ? dice.near_edge(many_rows ? 300 : 1100) : dice.between(16, 300),
               .a = a,
               .d = dice.one_in(2) ? a : dice.among(kDTypes),
               .precision = dice.among(kPrecisions),
               .batch_invariant = dice.one_in(4),
               .placement = {dice.one_in(2) ? dice.between(1, 9) : 0, dice.one_in(3)},
               .seed = seed};
  if (dice.one_in(3)) test.alpha = -1.5F;
  if (dice.one_in(4)) test.device_alpha = 0.75F;
  if (dice.one_in(2)) test.bias = dice.among(kDTypes);
  if (dice.one_in(3)) test.activation = dice.among(kActivations);
  if (dice.one_in(5)) test.device_rows = dice.between(0, static_cast<int>(test.m));
  test.gated = test.n % 2 == 0 && dice.one_in(3);
  if (dice.one_in(3)) {
    test.beta = 0.25F;
    test.addend = static_cast<Addend>(dice.between(0, 2));
    if (test.gated && test.addend == Addend::in_place) test.addend = Addend::separate;
    if (test.addend != Addend::in_place) test.c = dice.among(kDTypes);
  }
  const auto scaling = [&] { return varied(dice.among(kWritable), dice.between(0, 209)); };
  if (dice.one_in(6)) {
    test.scaled_a = scaling();
  } else if (dice.one_in(8)) {
    test.norm = dice.among(kDTypes);
  }
  // Neither random codes nor normalized activations with random weights are Gaussian.
  if (test.scaled_a || test.norm) test.precision = Precision::exact;
  if (dice.one_in(8)) test.scaled_b = scaling();
  if (test.addend != Addend::in_place && dice.one_in(8)) test.scaled_d = scaling();
  return test;
}

TEST(Property, RandomProblemsMatchTheReference) {
  const std::uint64_t count = std::stoull(setting("NYBBLE_TEST_CASES", "200"));
  for (std::uint64_t seed = 0; seed < count; ++seed) EXPECT_TRUE(passes(random_case(seed)));
}

}  // namespace
}  // namespace nybble::test
