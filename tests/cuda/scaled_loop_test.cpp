// The block-scaled loop: on Blackwell GeForce with its instruction, and elsewhere with the model.

#include "cuda/scaled_loop.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "backend/cuda/queue.hpp"
#include "nybble/device_group.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

constexpr ScaleLayout kSwizzled = ScaleLayout::swizzled;
constexpr Scaling kNvfp4 = {"nvfp4", kSwizzled};

testing::AssertionResult passes_on_scaled_loop(const Case& test, const std::string& form = "") {
  Product product(test);
  if (!takes_scaled_loop(product.problem(), product.options()) ||
      !product.describe().ends_with(form))
    return testing::AssertionFailure() << product.describe() << ": expected scaled-mma/" << form;
  return product.run_and_verify();
}

/// B unpacked, and then packed. With `batch_invariant`, that takes the loop for few tokens too.
void expect_both_pass(Case test, const Scaling& b, const std::string& form = "") {
  test.scaled_b = b;
  EXPECT_TRUE(passes_on_scaled_loop(test, form));
  test.scaled_b.reset();
  test.family = {b.format, static_cast<RowFactor>(test.seed % 3)};
  test.batch_invariant = true;
  EXPECT_TRUE(passes_on_scaled_loop(test, form));
}

std::vector<Problem> problems_of(std::deque<Product>& products) {
  std::vector<Problem> problems(products.size());
  std::ranges::transform(products, problems.begin(), &Product::problem);
  return problems;
}

TEST(ScaledLoop, EachPairOfFormatsHasItsInstruction) {
  struct Pair {
    const char* a;
    const char* b;
    const char* form;
  };
  std::uint64_t seed = 0;
  for (const auto& [a, b, form] : {Pair{"nvfp4", "nvfp4", "e2m1_e2m1_ue4m3"},
                                   {"mxfp4", "mxfp4", "e2m1_e2m1_ue8m0"},
                                   {"mxfp8", "mxfp6", "e4m3_e4m3_ue8m0"},
                                   {"mxfp6", "mxfp4", "e4m3_e4m3_ue8m0"},
                                   {"mxfp4", "mxfp8", "e4m3_e4m3_ue8m0"},
                                   {"mxfp6-e2m3", "mxfp8-e5m2", "e4m3_e5m2_ue8m0"},
                                   {"mxfp8-e5m2", "mxfp6-e2m3", "e5m2_e4m3_ue8m0"},
                                   {"mxfp8-e5m2", "mxfp8-e5m2", "e5m2_e5m2_ue8m0"}}) {
    expect_both_pass(
        {.m = 128, .n = 128, .k = 256, .scaled_a = Scaling{a, kSwizzled}, .seed = ++seed},
        {b, kSwizzled}, form);
  }
}

TEST(ScaledLoop, TheRingTurnsMoreThanOnce) {
  for (const auto& [format, k] : {std::pair{"nvfp4", 1408}, {"mxfp4", 768}, {"mxfp8", 896}}) {
    const Scaling both = {format, kSwizzled};
    EXPECT_TRUE(
        passes_on_scaled_loop({.m = 100, .n = 120, .k = k, .scaled_a = both, .scaled_b = both}));
  }
}

TEST(ScaledLoop, ItemsCoverEveryBandOfTokens) {
  EXPECT_TRUE(passes_on_scaled_loop(
      {.m = 2200, .n = 130, .k = 128, .d = DType::bf16, .scaled_a = kNvfp4, .scaled_b = kNvfp4}));
}

TEST(ScaledLoop, WhatCannotBeReadInPlaceIsRestaged) {
  std::uint64_t seed = 0;
  for (const char* format : {"nvfp4", "mxfp8"}) {
    for (const auto& [k, placement] :
         {std::pair{128, Placement{16}}, {128, {8}}, {128, {0, true}}, {77, {}}}) {
      const Scaling a = {format, ++seed % 2 == 0 ? kSwizzled : ScaleLayout::plain, 0.37F, true,
                         true};
      const Scaling b = {format, seed % 2 == 0 ? ScaleLayout::plain : kSwizzled, 3};
      EXPECT_TRUE(passes_on_scaled_loop({.m = 3,
                                         .n = 131,
                                         .k = k,
                                         .placement = placement,
                                         .scaled_a = a,
                                         .scaled_b = b,
                                         .seed = seed}));
    }
  }
  expect_both_pass({.m = 131, .n = 135, .k = 200, .scaled_a = Scaling{"mxfp6"}}, {"mxfp6"});
}

TEST(ScaledLoop, DIsRoundedInTheLoopOrAfterIt) {
  std::uint64_t seed = 0;
  for (const char* format : {"nvfp4", "nvfp4-e8m0", "mxfp6", "mxfp8", "fp8"}) {
    const bool swizzled = ++seed != 3 && Format::parse(format).scale_bytes() == 1;
    expect_both_pass(
        {.m = 40,
         .n = 150,
         .k = 64,
         .alpha = 4,
         .device_alpha = 0.5F,
         .beta = 0.5F,
         .c = DType::f16,
         .bias = DType::bf16,
         .activation = seed == 2 ? Activation::silu : Activation::none,
         .gated = seed == 2,
         .device_rows = 33,
         .scaled_a = kNvfp4,
         .scaled_d = Scaling{format, swizzled ? kSwizzled : ScaleLayout::plain, 2, true},
         .seed = seed},
        kNvfp4);
  }
}

TEST(ScaledLoop, APackedBTakesItForManyTokensAndOneWorkspaceServesAll) {
  // With all rows the first two share the loop, and with 64 none takes it.
  std::deque<Product> most;
  std::deque<Product> fewer;
  for (const int m : {65, 130, 3, 64}) {
    Case test = {
        .family = {"nvfp4"}, .m = m, .n = 70, .k = 128, .d = DType::bf16, .scaled_a = kNvfp4};
    EXPECT_EQ(takes_scaled_loop(most.emplace_back(test).problem()), m > 64);
    test.m = std::min(m, 64);
    fewer.emplace_back(test);
  }
  const GuardedMemory workspace(test_device(), workspace_size(problems_of(most)), 1);
  for (std::deque<Product>* products : {&most, &fewer}) {
    matmul(problems_of(*products), {.workspace = workspace.span()});
    for (Product& product : *products) EXPECT_TRUE(product.verify());
  }
  EXPECT_TRUE(workspace.surroundings_are_intact());
}

/// A configuration of CUTLASS's example 79d, in which K, alpha and beta are drawn for each member.
void expect_group_passes(int count, int m, int n) {
  std::mt19937 engine(count);
  std::deque<Product> products;
  for (int i = 0; i < count; ++i) {
    products.emplace_back(Case{.m = m,
                               .n = n,
                               .k = 32 * static_cast<int>(1 + (engine() % 64)),
                               .alpha = static_cast<float>(1 + (engine() % 5)),
                               .beta = static_cast<float>(engine() % 5),
                               .c = DType::f16,
                               .scaled_a = kNvfp4,
                               .scaled_b = kNvfp4,
                               .scaled_d = kNvfp4,
                               .seed = engine()});
  }
  matmul(problems_of(products));
  for (Product& product : products) EXPECT_TRUE(product.verify());
}

TEST(ScaledLoop, TenSmallMembers) { expect_group_passes(10, 256, 128); }
TEST(ScaledLoop, FiftySmallMembers) { expect_group_passes(50, 128, 128); }

TEST(ScaledLoop, ADeviceGroupHasTheBitsOfItsMembersAlone) {
  // More items than blocks, among empty members. The 16-bit loops would add in another order.
  const int count = (cuda::kMostWaves * device_info(test_device()).cores * 5 / 4) + 1;
  const Scaling both = {"mxfp8-e5m2", kSwizzled};
  std::deque<Product> products;
  std::vector<GroupMember> members;
  for (int i = 0; i < count; ++i) {
    const Case test = {.m = i % 9,
                       .n = 16 + (i % 50),
                       .k = 32 * (1 + (i % 4)),
                       .scaled_a = both,
                       .scaled_b = both,
                       .seed = 1U + i};
    members.push_back(GroupMember::of(products.emplace_back(test).problem()));
  }
  const GuardedMemory table(test_device(), members.size() * sizeof(GroupMember));
  table.write(std::as_bytes(std::span(members)));
  matmul(DeviceGroup{reinterpret_cast<const GroupMember*>(table.span().data()), count,
                     products[1].problem(), 8, 70, 128});
  for (Product& product : products) EXPECT_TRUE(product.verify());
  for (const int i : {7, count - 1}) {
    const Bytes together = products[i].result();
    EXPECT_TRUE(products[i].run() == together);
  }
}

}  // namespace
}  // namespace nybble::test
