// What only the CUDA back end has, on a GPU: its many plans, streams and graphs.

#include <cuda_runtime_api.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <vector>

#include "backend/cuda/experts.hpp"
#include "backend/cuda/gpu.hpp"
#include "backend/cuda/runtime.hpp"
#include "build_config.hpp"
#include "cuda/scaled_loop.hpp"
#include "nybble/device_group.hpp"
#include "support/grid.hpp"
#include "support/product.hpp"

namespace nybble::cuda {
namespace {

using test::Case;
using test::Product;
using test::test_device;

const Gpu& gpu() {
  static const Gpu kGpu(test_device().index);
  return kGpu;
}

/// Has `run` compute a product with an even sample of the plans that could be chosen for a job.
void expect_plans_right(Product& product, const Job& job, std::size_t sample,
                        const std::function<void(const Plan&)>& run) {
  std::vector<Plan> plans;
  for_each_candidate(gpu().capabilities(), job, [&](const Plan& plan) { plans.push_back(plan); });
  if (plans.empty() && !kTunedForEveryFormat) return;
  EXPECT_EQ(!plans.empty(), build_info().tuned_gpu_kernels) << product.describe();
  // Racecheck takes seconds for each.
  sample = std::min({sample, plans.size(), std::stoul(test::setting("NYBBLE_TEST_PLANS", "1000"))});
  for (std::size_t i = 0; i < sample; ++i) {
    const Plan& plan = plans[((2 * i) + 1) * plans.size() / (2 * sample)];
    product.reset();
    run(plan);
    EXPECT_TRUE(product.verify()) << "with " << plan.name() << " in "
                                  << plan.tiling.row_tiles.pieces() << " row tiles";
  }
}

void expect_candidates_right(const Case& test, std::size_t sample) {
  Product product(test);
  expect_plans_right(
      product, gpu().job_of(product.problem(), product.options()), sample,
      [&](const Plan& plan) { gpu().run(plan, product.problem(), product.options()); });
}

/// The same for groups, with the product as the only expert. Its plan expects `typical` tokens.
void expect_grouped_candidates_right(const Case& test, int typical, std::size_t sample) {
  Product product(test);
  const Problem& dense = product.problem();
  const MatrixSpec& spec = dense.b->spec();
  const PackedExperts packed = pack({&product.weights(), 1}, test_device());
  const std::array<std::int32_t, 2> offsets = {0, static_cast<std::int32_t>(test.m)};
  const Buffer memory(test_device(), sizeof offsets);
  auto* integers = static_cast<std::int32_t*>(memory.data());
  copy(test_device(), integers, offsets.data(), sizeof offsets);
  const ExpertProblem problem = {dense.a, &packed, dense.d, {test.m, 1, 1, integers}};
  const Buffer workspace(test_device(), kExpertWorkspaceBytes);
  const Options options{.workspace = {static_cast<std::byte*>(workspace.data()), workspace.size()}};
  expect_plans_right(product, group_job(spec, test.a, typical, typical, 1, false), sample,
                     [&](const Plan& plan) { run_experts(gpu(), plan, problem, options); });
}

TEST(Plans, EveryShapeOfTeamsIsRight) {
  for (const std::int64_t m : {3, 29, 100, 131, 330}) {
    expect_candidates_right({.m = m, .n = 298, .k = 1160, .a = DType::bf16, .bias = DType::f32},
                            60);
  }
}

TEST(Plans, EveryShapeOfTeamsIsRightWithANormOrInF32) {
  for (const std::int64_t m : {1, 3, 4}) {
    expect_candidates_right({.m = m, .n = 298, .k = 1160, .a = DType::f16, .norm = DType::f16}, 20);
  }
  for (const std::int64_t m : {3, 19})
    expect_candidates_right({.m = m, .n = 298, .k = 1160, .a = DType::f32}, 20);
}

TEST(Decoding, F32ActivationsKeepEveryBit) {
  // Row i of B picks column i of A, whose sizes lie far apart.
  constexpr std::int64_t kWidth = 256;
  const Case test{.family = {"int8-f32"}, .m = 2, .n = kWidth, .k = kWidth, .a = DType::f32};
  Product product(
      test, QuantizedMatrix(test.family.spec(kWidth, kWidth), [](const MutablePlanes& planes) {
        std::ranges::fill(planes.codes, 128);
        for (std::int64_t i = 0; i < kWidth; ++i) {
          planes.codes[i * (kWidth + 1)] = 129;
          store(planes.scales.data(), i, 1.0F);
        }
      }));
  std::vector<float> values = test::gaussian(2 * kWidth, 3);
  for (int i = 0; i < 2 * kWidth; ++i) values[i] = std::ldexp(values[i], (i % 150) - 50);
  product.a().write(values);
  product.run();
  EXPECT_EQ(product.d().values(), values);
}

TEST(Plans, EveryFamilyIsRightWithKCutInManyWays) {
  for (const test::Family& family : test::all_families()) {
    expect_candidates_right({.family = family, .m = 5, .n = 70, .k = 1792, .a = DType::f16}, 4);
    expect_candidates_right({.family = family, .m = 70, .n = 70, .k = 1792, .a = DType::bf16}, 4);
  }
}

TEST(Plans, EveryShapeOfTeamsIsRightInAGroup) {
  for (const int typical : {3, 8, 16, 29, 131}) {
    expect_grouped_candidates_right({.m = typical + 6, .n = 298, .k = 648, .a = DType::bf16},
                                    typical, 30);
  }
}

TEST(Plans, EveryFamilyIsRightInAGroup) {
  for (const test::Family& family : test::all_families()) {
    expect_grouped_candidates_right({.family = family, .m = 19, .n = 70, .k = 768, .a = DType::f16},
                                    8, 3);
    expect_grouped_candidates_right(
        {.family = family, .m = 70, .n = 70, .k = 768, .a = DType::bf16}, 200, 2);
  }
}

TEST(Plans, EveryHeightOfTileIsRightInAGroup) {
  for (const int m : {33, 64, 75, 96, 107, 128, 450})
    expect_grouped_candidates_right({.m = m, .n = 300, .k = 200, .a = DType::bf16}, 200, 1);
}

// Blocks look through 128 members at a time, and take many items each.
TEST(Plans, HundredsOfMembersAreRightInAGroup) {
  std::deque<Product> products;
  std::vector<Problem> problems;
  for (std::int64_t i = 0; i < 300; ++i) {
    const Case test{.family = {"int4-g64-bias"},
                    .m = i % 7,
                    .n = 1 + (i % 40),
                    .k = 16 + (i % 50),
                    .a = DType::bf16,
                    .seed = static_cast<std::uint64_t>(i)};
    problems.push_back(products.emplace_back(test).problem());
  }
  matmul(problems);
  for (Product& product : products) EXPECT_TRUE(product.verify());
}

TEST(Plans, FastPrecisionInFp8KeepsItsBound) {
  if (gpu().capabilities().loop != Loop::tma) GTEST_SKIP() << "only Hopper's loop has fp8";
  const auto expect_right = [](Case test) {
    test.precision = Precision::fast;
    Product product(test);
    int count = 0;
    for_each_candidate(gpu().capabilities(), gpu().job_of(product.problem(), product.options()),
                       [&](const Plan& plan) {
                         if (!plan.kernel().uses_fp8() || count++ % 7 != 0) return;
                         product.reset();
                         gpu().run(plan, product.problem(), product.options());
                         EXPECT_TRUE(product.verify()) << "with " << plan.name();
                       });
    EXPECT_GT(count, 0) << test;
  };
  for (const char* format :
       {"int4-g128", "int4-g128-zp", "q4_0", "q4_k", "int8", "nf4", "nvfp4", "mxfp4", "mxfp8"}) {
    expect_right(
        {.family = {format}, .m = 300, .n = 130, .k = 1024, .a = DType::bf16, .outliers = true});
  }
  expect_right({.m = 200,
                .n = 97,
                .k = 333,
                .a = DType::f16,
                .placement = {.gap = 1, .shifted = true},
                .beta = 1,
                .activation = Activation::relu});
  expect_right({.m = 200, .n = 64, .k = 32768, .a = DType::f16});
  for (const char* format : {"fp8", "nvfp4"}) {
    expect_right({.family = {format},
                  .m = 300,
                  .n = 130,
                  .k = 1000,
                  .d = DType::bf16,
                  .scaled_a = test::Scaling{format}});
  }
}

TEST(Fp8Loop, KeepsTheBoundOfAnyResult) {
  if (!gpu().capabilities().has_fp8_loop) GTEST_SKIP() << "only Hopper has it";
  const auto expect_right = [](const Case& test) {
    Product product(test);
    EXPECT_THAT(kernel_name(product.problem()), testing::HasSubstr("/fp8-wgmma/")) << test;
    EXPECT_TRUE(product.run_and_verify());
  };
  using test::Scaling;
  for (const char* a : {"fp8", "fp8-g256", "fp8-block"}) {
    for (const char* b : {"fp8", "fp8-block"})
      expect_right({.family = {b}, .m = 270, .n = 2070, .k = 1168, .scaled_a = Scaling{a}});
  }
  for (const DType d : {DType::f32, DType::bf16}) {
    expect_right({.family = {"fp8"},
                  .m = 129,
                  .n = 4100,
                  .k = 4352,
                  .d = d,
                  .outliers = true,
                  .scaled_a = Scaling{"fp8"}});
  }
  // Blocks that take several tiles, and the kernels around the loop.
  expect_right({.family = {"fp8", RowFactor::multiplies},
                .m = 2100,
                .n = 2200,
                .k = 128,
                .d = DType::f16,
                .beta = 1,
                .activation = Activation::relu,
                .device_rows = 2000,
                .scaled_a = Scaling{"fp8"}});
  expect_right({.m = 260,
                .n = 2080,
                .k = 256,
                .scaled_a = Scaling{"fp8-g128"},
                .scaled_b = Scaling{"fp8-block"},
                .scaled_d = Scaling{"mxfp8"}});
}

TEST(Plans, BlocksThatTakeManyUnevenTilesAreRight) {
  expect_candidates_right({.m = 1100, .n = 5000, .k = 128, .a = DType::bf16}, 5);
}

TEST(Plans, TheTunedLoopOfThisPathRuns) {
  if (!build_info().tuned_gpu_kernels) GTEST_SKIP() << "built without tuned kernels";
  const std::string path = device_info(test_device()).path;
  for (const std::int64_t m : {1, 8, 512}) {
    Product product({.m = m, .n = 4096, .k = 1024, .a = DType::bf16});
    const char* hopper = m <= 8 ? "/tma-mma/" : "/tma-wgmma/";
    EXPECT_THAT(
        kernel_name(product.problem()),
        testing::StartsWith("cuda/" + path + (path == "sm_90" ? hopper : "/mma/") + "int4_g128/"));
  }
  EXPECT_THAT(kernel_name(Product({.m = 1, .n = 4096, .k = 1024, .a = DType::f32}).problem()),
              testing::HasSubstr(path == "sm_90" ? "/tma-f32/" : "/mma-f32/"));
}

TEST(Decoding, AWeightThatIsNotFiniteSpoilsItsColumnAlone) {
  for (const char* format : {"mxfp8", "mxfp8-e5m2"}) {
    const Case test{.family = {format}, .m = 2, .n = 8, .k = 128, .a = DType::bf16};
    Product product(
        test, QuantizedMatrix(test.family.spec(test.n, test.k), [](const MutablePlanes& planes) {
          std::ranges::fill(planes.scales, 127);
          planes.codes[(3 * 128) + 77] = 0xFF;
        }));
    product.run();
    const std::vector<float> d = product.d().values();
    for (std::size_t i = 0; i < d.size(); ++i)
      EXPECT_EQ(std::isnan(d[i]), i % 8 == 3) << format << ", output " << i;
  }
}

TEST(Decoding, TheScaleOfAGroupOfZerosCostsTheOthersNoPrecision) {
  for (const DType type : {DType::f16, DType::bf16}) {
    const Case test{
        .family = {"mxfp8-e5m2-g128-f32"}, .m = 8, .n = 64, .k = 256, .a = type, .d = DType::f32};
    Product product(
        test, QuantizedMatrix(test.family.spec(test.n, test.k), [](const MutablePlanes& planes) {
          for (std::size_t i = 0; i < planes.codes.size(); ++i)
            planes.codes[i] = i % 256 < 128 ? 0 : 0x60 + (i % 23);
          for (std::int64_t group = 0; group < 128; ++group)
            store(planes.scales.data(), group, group % 2 == 0 ? 1.0F : 3e-7F);
        }));
    EXPECT_TRUE(product.run_and_verify());
  }
}

TEST(Decoding, NestedScalesMakeNothingOfPadding) {
  const Case test{.family = {"nf4-dq"}, .m = 8, .n = 64, .k = 192, .a = DType::f16};
  Product product(
      test, QuantizedMatrix(test.family.spec(test.n, test.k), [](const MutablePlanes& planes) {
        std::ranges::fill(planes.codes, 0x4C);
        std::ranges::fill(planes.code_table, 1.0F);
        std::ranges::fill(planes.scales, 1);
        planes.nested_table[0] = -1;
        planes.nested_scales[0] = 5;
        planes.nested_offset[0] = 0.02F;
      }));
  EXPECT_TRUE(product.run_and_verify());
}

class Streams : public testing::Test {
 public:
  Streams() {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
  }
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  ~Streams() override { cudaStreamDestroy(stream_); }

  /// The context of a stream that does not wait for the default one, once that is idle.
  [[nodiscard]] Context context() const {
    synchronize(test_device());
    return {.stream = stream_};
  }

  /// Captures `work`, which must add only kernels, and returns what replays it.
  [[nodiscard]] std::function<void()> capture(const std::function<void()>& work,
                                              bool kernels_only = true) {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "capturing");
    work();
    check(cudaStreamEndCapture(stream_, &graph), "capturing");
    std::vector<cudaGraphNode_t> nodes(64);
    std::size_t count = nodes.size();
    check(cudaGraphGetNodes(graph, nodes.data(), &count), "listing nodes");
    nodes_ = count;
    for (std::size_t i = 0; i < count && kernels_only; ++i) {
      cudaGraphNodeType type{};
      check(cudaGraphNodeGetType(nodes[i], &type), "reading a node");
      EXPECT_EQ(type, cudaGraphNodeTypeKernel);
    }
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph), "instantiating");
    cudaGraphDestroy(graph);
    return [this, owner = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
      const Context side = context();
      check(cudaGraphLaunch(owner.get(), stream_), "replaying");
      synchronize(test_device(), side);
    };
  }

  [[nodiscard]] std::size_t captured_nodes() const { return nodes_; }

 private:
  cudaStream_t stream_ = nullptr;
  std::size_t nodes_ = 0;
};

constexpr test::Family kNvfp4{"nvfp4", RowFactor::multiplies};
constexpr test::Family kActOrder{"int4-g128-zp", RowFactor::none, test::Permutation::shuffled};

TEST_F(Streams, AGraphSeesNewActivationsAndNewWeights) {
  for (const test::Family& family : {kNvfp4, kActOrder}) {
    for (const std::int64_t m : {1, 40}) {
      Case test{.family = family, .m = m, .n = 300, .k = 2048, .a = DType::bf16};
      Product product(test);
      const Buffer workspace(test_device(), workspace_size(product.problem()));
      const Options options{
          .context = context(),
          .workspace = {static_cast<std::byte*>(workspace.data()), workspace.size()}};
      const auto replay = capture([&] { matmul(product.problem(), options); });

      product.a().write(test::gaussian(m * test.k, 99));
      replay();
      EXPECT_TRUE(product.verify());

      ++test.seed;
      Product other(test);
      const PackedMatrix& weights = *other.problem().b;
      copy(test_device(), product.packed_memory().span().data(), weights.data(), weights.size());
      product.a().write(other.a().values());
      replay();
      EXPECT_EQ(product.d().bytes(), other.run()) << product.describe();
    }
  }
}

TEST_F(Streams, ACallWithoutAWorkspaceCanBeCapturedToo) {
  Product product({.family = kActOrder, .m = 7, .n = 300, .k = 512, .a = DType::f16});
  const Options options{.context = context()};
  capture([&] { matmul(product.problem(), options); }, false)();
  EXPECT_TRUE(product.verify());
}

TEST_F(Streams, AGraphOfOneMainLoopSeesNewMembers) {
  std::deque<Product> products;
  for (const auto& [m, n, k] : {std::array{3, 64, 128}, {40, 300, 96}, {17, 40, 520}})
    products.emplace_back(Case{.m = m, .n = n, .k = k, .a = DType::bf16});
  const Buffer table(test_device(), 2 * sizeof(GroupMember));
  DeviceGroup group{};
  group.members = static_cast<const GroupMember*>(table.data());
  group.count = 2;
  group.pattern = products[0].problem();
  group.max_m = group.max_n = group.max_k = 520;
  const Buffer workspace(test_device(), workspace_size(group));
  const Options options{.context = context(),
                        .workspace = {static_cast<std::byte*>(workspace.data()), workspace.size()}};
  const auto replay = capture([&] { matmul(group, options); });
  EXPECT_EQ(captured_nodes(), 2) << "one kernel lists the members, and one multiplies";

  for (const int first : {0, 1}) {
    const std::array members = {GroupMember::of(products[first].problem()),
                                GroupMember::of(products[first + 1].problem())};
    copy(test_device(), table.data(), members.data(), sizeof members);
    for (Product& product : products) product.reset();
    replay();
    EXPECT_TRUE(products[first].verify());
    EXPECT_TRUE(products[first + 1].verify());
  }
}

TEST_F(Streams, ProblemsOnTheHostShareTheirLaunches) {
  std::deque<Product> products;
  std::vector<Problem> problems;
  for (std::int64_t i = 1; i <= 9; ++i) {
    const test::Scaling nvfp4;
    const Case test{.m = 3 * i,
                    .n = 16 * i,
                    .k = 32 * i,
                    .scaled_a = nvfp4,
                    .scaled_b = nvfp4,
                    .scaled_d = nvfp4};
    problems.push_back(products.emplace_back(test).problem());
  }
  const Buffer workspace(test_device(), workspace_size(problems));
  const Options options{.context = context(),
                        .workspace = {static_cast<std::byte*>(workspace.data()), workspace.size()}};
  capture([&] { matmul(problems, options); })();
  if (test::has_scaled_loop()) {
    EXPECT_EQ(captured_nodes(), 3) << "listing, restaging and multiplying";
  } else {
    EXPECT_EQ(captured_nodes(), 5) << "listing, packing B, decoding A, multiplying and rounding D";
  }
  for (Product& product : products) EXPECT_TRUE(product.verify());
}

TEST_F(Streams, EachHalfOfAnMlpIsOneLaunch) {
  if (gpu().capabilities().loop != Loop::tma) GTEST_SKIP() << "other loops add one to split K";
  for (const std::int64_t m : {1, 200}) {
    const Case down{.m = m, .n = 512, .k = 1024, .a = DType::bf16, .beta = 1, .bias = DType::bf16};
    Case gate_up = down;
    gate_up.beta = 0;
    gate_up.activation = Activation::silu;
    gate_up.gated = true;
    if (m == 1) gate_up.norm = DType::bf16;  // More rows are normalized by a kernel of its own.
    for (const Case& test : {gate_up, down}) {
      Product product(test);
      const Options options{.context = context()};
      capture([&] { matmul(product.problem(), options); })();
      EXPECT_EQ(captured_nodes(), 1) << product.describe();
      EXPECT_TRUE(product.verify());
    }
  }
}

// Each kernel starts while the one before it still runs, and must not read ahead of it.
TEST_F(Streams, AChainOfCallsEqualsTheSameCallsOneByOne) {
  constexpr std::int64_t kSize = 2048;
  for (const std::int64_t m : {1, 48}) {
    Product product({.m = m, .n = kSize, .k = kSize, .a = DType::bf16});
    const auto run_chain = [&](bool waiting) {
      product.a().write(test::gaussian(m * kSize, 5));
      const Options options{.context = context()};
      MutableMatrixView from = product.a().view();
      MutableMatrixView to = product.d().view();
      for (int i = 0; i < 31; ++i, std::swap(from, to)) {
        matmul({from, product.problem().b, to}, options);
        if (waiting) synchronize(test_device(), options.context);
      }
      synchronize(test_device(), options.context);
      return product.d().bytes();
    };
    EXPECT_EQ(run_chain(false), run_chain(true)) << product.describe();
  }
}

// The one kernel that we know releases its successor early is our own. So it writes the weights
// here: with an identity for B, D is a copy of A, whatever finite numbers A's bytes are read as.
TEST_F(Streams, WeightsThatTheKernelBeforeWritesAreSeen) {
  constexpr std::int64_t kWidth = 512;
  const QuantizedMatrix identity({Format::parse("int4-g128"), kWidth, kWidth},
                                 [](const MutablePlanes& planes) {
                                   std::ranges::fill(planes.codes, 0x88);
                                   for (std::int64_t i = 0; i < kWidth; ++i)
                                     planes.codes[i * (kWidth + 1) / 2] = i % 2 == 0 ? 0x89 : 0x98;
                                   for (std::size_t i = 0; i < planes.scales.size(); ++i)
                                     planes.scales[i] = i % 2 == 0 ? 0x80 : 0x3F;
                                 });
  const PackedMatrix copier = pack(identity, test_device());
  const Case test{.m = 1, .n = 1024, .k = 4096, .a = DType::bf16};
  Product product(test);
  const std::int64_t rows = test.n * test.k / 2 / (2 * kWidth);  // The codes come first.
  const MutableMatrixView codes{product.packed_memory().span().data(), DType::bf16, rows, kWidth};
  test::Operand source(test_device(), DType::bf16, rows, kWidth);
  for (int round = 0; round < 8; ++round) {
    source.write(test::gaussian(rows * kWidth, round));
    const Options options{.context = context()};
    matmul({source.view(), &copier, codes}, options);
    matmul(product.problem(), options);
    synchronize(test_device(), options.context);
    const test::Bytes at_once = product.d().bytes();
    EXPECT_EQ(at_once, product.run());
  }
}

TEST_F(Streams, NoRowsLaunchNothing) {
  Product product({.m = 0, .n = 64, .k = 128, .a = DType::bf16});
  const Options options{.context = context()};
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream_of(options.context), cudaStreamCaptureModeGlobal),
        "capturing");
  matmul(product.problem(), options);
  check(cudaStreamEndCapture(stream_of(options.context), &graph), "capturing");
  std::size_t nodes = 1;
  check(cudaGraphGetNodes(graph, nullptr, &nodes), "counting nodes");
  cudaGraphDestroy(graph);
  EXPECT_EQ(nodes, 0);
}

TEST(Memory, RunningOutIsAnErrorAfterWhichCallsWork) {
  EXPECT_THAT([] { Buffer(test_device(), std::size_t{1} << 42); },
              testing::Throws<Error>(testing::Property(&Error::kind, ErrorKind::out_of_memory)));
  EXPECT_TRUE(test::passes({.m = 2, .n = 64, .k = 256, .a = DType::f16}));
}

// D has over 2^31 elements, so its last rows are reached only with 64-bit offsets.
TEST(Memory, OffsetsAreWide) {
  constexpr std::int64_t kTokens = 29500;
  constexpr std::int64_t kTail = 4;
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for free memory");
  if (free < (std::size_t{6} << 30)) GTEST_SKIP() << "needs 6 GiB";
  Product tail({.m = kTail, .n = 73448, .k = 128, .a = DType::bf16});
  const std::int64_t n = tail.weights().rows();
  test::Operand a(test_device(), DType::bf16, kTokens, 128);
  std::vector<float> values(kTokens * 128);
  std::ranges::copy(tail.a().values(), values.end() - (kTail * 128));
  a.write(values);
  const Buffer d(test_device(), 2 * kTokens * n);
  matmul({a.view(), tail.problem().b, {d.data(), DType::bf16, kTokens, n}});
  copy(test_device(), tail.d().view().data,
       static_cast<std::uint16_t*>(d.data()) + ((kTokens - kTail) * n), 2 * kTail * n);
  EXPECT_TRUE(tail.verify());
}

}  // namespace
}  // namespace nybble::cuda
