// What holds of every call besides its accuracy.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <limits>
#include <thread>

#include "conformance/allocation_count.hpp"
#include "conformance/sweep.hpp"
#include "nybble/quantize.hpp"
#include "support/pools.hpp"

namespace nybble::test {
namespace {

/// The same problem on `count` of its rows.
Problem some_rows(Problem problem, std::int64_t first, std::int64_t count) {
  problem.a.data = static_cast<const std::byte*>(problem.a.data) +
                   (first * problem.a.stride * size_of(problem.a.dtype));
  problem.d.data = static_cast<std::byte*>(problem.d.data) +
                   (first * problem.d.stride * size_of(problem.d.dtype));
  problem.a.rows = problem.d.rows = count;
  return problem;
}

TEST(Repeatable, TwelveCallsGiveTheSameBits) {
  for (const Case& test : sweep_families({.n = 40, .k = 2304}, {1, 20})) {
    Product product(test);
    const Bytes first = product.run();
    for (int call = 1; call < 12; ++call) ASSERT_TRUE(product.run() == first) << product.describe();
  }
}

class OnTheCpu : public testing::Test {
 protected:
  void SetUp() override {
    if (test_device().kind != DeviceKind::cpu) GTEST_SKIP() << "threads are the CPU's concern";
  }
  void TearDown() override { set_num_threads(0); }
};

TEST_F(OnTheCpu, ThreadsAndPoolsDoNotChangeTheBits) {
  BackwardPool few(3);
  BackwardPool many(64);
  SpawningPool spawning;
  for (const Case& test : sweep_families({.n = 200, .k = 1100}, {1, 7, 40})) {
    Product product(test);
    set_num_threads(1);
    const Bytes alone = product.run();
    set_num_threads(5);
    for (ThreadPool* pool : std::array<ThreadPool*, 4>{nullptr, &few, &many, &spawning}) {
      product.options().context.pool = pool;
      EXPECT_TRUE(product.run() == alone) << product.describe();
    }
  }
}

TEST_F(OnTheCpu, TheCallersPoolDoesTheWork) {
  for (const std::int64_t m : {1, 20}) {
    Product product({.m = m, .n = 1024, .k = 2048 / m});
    BackwardPool pool(4);
    product.options().context.pool = &pool;
    EXPECT_TRUE(product.run_and_verify());
    EXPECT_GT(pool.tasks_run(), 1) << product.describe();
  }
}

TEST_F(OnTheCpu, AForkedChildMultipliesWithoutItsParentsThreads) {
  set_num_threads(2);
  Product product({.m = 4, .n = 1024, .k = 1024});
  const Bytes expected = product.run();
  EXPECT_EXIT(std::_Exit(product.run() == expected ? 0 : 1), testing::ExitedWithCode(0), "");
  EXPECT_TRUE(product.run() == expected);
}

TEST_F(OnTheCpu, AnyAllocationMayFailAndTheNextCallStillWorks) {
  constexpr std::int64_t kRows = 5;
  constexpr std::int64_t kSize = 512;
  const std::vector<float> w = gaussian(kSize * kSize, 1);
  std::vector<float> y(kRows * kSize);
  set_num_threads(2);
  const auto job = [&] {
    const QuantizedMatrix q =
        quantize({w.data(), DType::f32, kSize, kSize}, Format::parse("int4-g32-zp"));
    const PackedMatrix b = pack(unpack(pack(q)));
    matmul({{w.data(), DType::f32, kRows, kSize}, &b, {y.data(), DType::f32, kRows, kSize}});
  };
  job();
  const std::vector<float> expected = y;
  std::int64_t refusals = 0;
  for (bool refused = true; refused; ++refusals) {
    std::ranges::fill(y, 0);
    const std::int64_t number = allocation_count() + refusals + 1;
    refuse_allocation(number);
    try {
      job();
      refused = allocation_count() >= number;
    } catch (const std::bad_alloc&) {
      job();
    }
    refuse_allocation(0);
    ASSERT_TRUE(y == expected) << "after allocation " << refusals << " failed";
  }
  EXPECT_GT(refusals, 5);
}

TEST(BatchInvariant, ARowKeepsItsBitsInAnyBatch) {
  const Case base = {.n = 24, .k = 2100, .batch_invariant = true, .bias = DType::f32};
  for (Case& test : sweep_families(base, {300})) {
    test.d = DType::f32;  // A narrow D would round most differences away.
    Product product(test);
    const Bytes together = product.run();
    product.reset();
    std::int64_t first = 0;
    for (const std::int64_t count : {1, 2, 3, 8, 9, 16, 33, 65, 162, 1}) {
      matmul(some_rows(product.problem(), first, count), product.options());
      first += count;
    }
    EXPECT_TRUE(product.d().bytes() == together) << product.describe();
  }
}

TEST(Isolation, NaNAndInfinityStayInTheirRows) {
  for (const Case& test : sweep_families({.n = 40, .k = 200}, {4, 70})) {
    Product product(test);
    product.run();
    std::vector<float> clean = product.d().values();
    std::vector<float> x = product.a().values();
    // At the rows' ends, where a neighbour's padding would read them.
    x[test.k] = std::numeric_limits<float>::quiet_NaN();
    x[(3 * test.k) - 1] = std::numeric_limits<float>::infinity();
    product.a().write(x);
    product.run();
    const std::vector<float> y = product.d().values();
    const auto spoilt = std::span(y).subspan(test.n, 2 * test.n);
    EXPECT_TRUE(std::ranges::none_of(spoilt, [](float value) { return std::isfinite(value); }))
        << product.describe();
    std::ranges::copy(spoilt, clean.begin() + test.n);
    EXPECT_EQ(std::memcmp(clean.data(), y.data(), y.size() * sizeof(float)), 0)
        << product.describe();
  }
}

TEST(Isolation, ARowOfZerosGivesZeros) {
  for (const Case& test : sweep_families({.n = 40, .k = 200})) {
    Product product(test);
    product.a().write(std::vector<float>(test.m * test.k));
    EXPECT_TRUE(product.run_and_verify());
  }
}

TEST(Workspace, MayBeDirtyAndUnalignedAndServesEverySmallerM) {
  for (const Case& test : sweep_families({.n = 24, .k = 2100}, {130})) {
    Product product(test);
    Options lent = product.options();
    const std::size_t size = workspace_size(product.problem(), lent);
    for (std::int64_t m = 0; m < test.m; ++m) {
      ASSERT_LE(workspace_size(some_rows(product.problem(), 0, m), lent), size) << test << " " << m;
    }
    const GuardedMemory workspace(test_device(), size, test.seed % 2);
    lent.workspace = workspace.span();
    for (const std::int64_t m : {130, 1, 16, 5, 33}) {
      const Problem problem = some_rows(product.problem(), 0, m);
      matmul(problem, product.options());
      const Bytes expected = product.d().bytes();
      product.reset();
      matmul(problem, lent);
      EXPECT_TRUE(product.d().bytes() == expected) << product.describe() << " at M=" << m;
      product.reset();
    }
    EXPECT_TRUE(workspace.surroundings_are_intact()) << product.describe();
  }
}

TEST(Workspace, SizeNeedsNoPointers) {
  for (const Case& test : sweep({.n = 40, .k = 512, .placement = {3, true}})) {
    Product product(test);
    const Problem shapes = {
        {nullptr, test.a, test.m, test.k}, product.problem().b, {nullptr, test.d, test.m, test.n}};
    EXPECT_EQ(workspace_size(shapes, product.options()),
              workspace_size(product.problem(), product.options()))
        << product.describe();
  }
}

TEST(Workspace, LeavesNothingToAllocate) {
  for (const Case& test : sweep_families({.n = 130, .k = 520})) {
    Product product(test);
    BackwardPool pool(3);
    product.options().context.pool = &pool;
    const GuardedMemory workspace(test_device(),
                                  workspace_size(product.problem(), product.options()));
    product.options().workspace = workspace.span();
    product.run();
    EXPECT_EQ(allocations_of([&] { matmul(product.problem(), product.options()); }), 0)
        << product.describe();
  }
}

TEST(Concurrency, CallsMayShareAPackedMatrix) {
  for (const Case& test : sweep_families({.n = 70, .k = 1024}, {2, 20})) {
    std::deque<Product> products;
    for (int i = 0; i < 3; ++i) {
      Case own = test;
      own.seed += i;
      Product& product = products.emplace_back(
          own, i == 0 ? random_matrix(test.family.spec(test.n, test.k), 0) : products[0].weights());
      product.problem().b = products[0].problem().b;
    }
    std::vector<std::thread> threads;
    threads.reserve(products.size());
    for (Product& product : products) {
      threads.emplace_back([&product] {
        for (int call = 0; call < 3; ++call) matmul(product.problem(), product.options());
      });
    }
    for (std::thread& thread : threads) thread.join();
    for (Product& product : products) EXPECT_TRUE(product.verify());
  }
}

TEST(Packing, IsExactlyUndoneAndStaysInItsBuffer) {
  for (const Family& family : all_families()) {
    for (const auto& [n, k] : {std::pair{1, 1}, {131, 530}}) {
      const QuantizedMatrix matrix = random_matrix(family.spec(n, k), 1);
      const GuardedMemory memory(test_device(), packed_size(matrix.spec(), test_device()),
                                 n == 1 ? 0 : PackedMatrix::kAlignment);
      EXPECT_TRUE(unpack(pack_into(matrix, test_device(), memory.span())) == matrix) << family;
      EXPECT_TRUE(memory.surroundings_are_intact()) << family;
    }
  }
}

TEST(Packing, AddsAtMostFivePercent) {
  for (const Family& family : all_families()) {
    // Whole tiles and whole groups, since padding is exempt. So are row factors and permutations.
    const MatrixSpec spec = Family{family.format}.spec(256, 1536);
    const QuantizedMatrix matrix(spec, [](const MutablePlanes&) {});
    EXPECT_LE(packed_size(spec, test_device()), matrix.size() * 105 / 100) << family;
  }
}

TEST(Packing, MovesBetweenDevices) {
  for (const Family& family : sample_families()) {
    const QuantizedMatrix matrix = random_matrix(family.spec(70, 300), 1);
    const PackedMatrix moved = pack(unpack(pack(matrix, Device{})), test_device());
    EXPECT_TRUE(unpack(pack(unpack(moved), Device{})) == matrix) << family;
  }
}

TEST(Packing, BuffersAreRelocatable) {
  for (const Family& family : all_families()) {
    Product product({.family = family, .m = 2, .n = 130, .k = 128, .a = DType::f16});
    const Bytes bytes = product.packed_memory().read();
    const GuardedMemory elsewhere(test_device(), bytes.size(), PackedMatrix::kAlignment);
    elsewhere.write(bytes);
    product.packed_memory().write(Bytes(bytes.size(), kPoison));
    const PackedMatrix view(product.weights().spec(), test_device(), elsewhere.span());
    product.problem().b = &view;
    EXPECT_TRUE(product.run_and_verify());
  }
}

TEST(Ordering, ACallSeesWhatWasWrittenJustBeforeIt) {
  for (const Case& test : sweep_families({.n = 70, .k = 256})) {
    Case other = test;
    other.seed += 1000;
    Product stale(other);
    Product fresh(test);
    const Bytes expected = fresh.run();
    const auto weights = stale.packed_memory().span();

    matmul(stale.problem(), stale.options());
    copy(test_device(), stale.a().view().data, fresh.a().view().data,
         test.m * test.k * size_of(test.a));
    copy(test_device(), weights.data(), fresh.packed_memory().span().data(), weights.size());
    matmul(stale.problem(), stale.options());
    EXPECT_TRUE(stale.d().bytes() == expected) << fresh.describe();

    pack_into(stale.weights(), test_device(), weights);
    stale.a().write(gaussian(test.m * test.k, 0));
    matmul(stale.problem(), stale.options());
    EXPECT_TRUE(stale.verify());
  }
}

}  // namespace
}  // namespace nybble::test
