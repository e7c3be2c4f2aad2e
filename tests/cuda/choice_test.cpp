// The CUDA back end's layout and choice of kernel, for GPUs that need not be present.

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <vector>

#include "backend/cuda/plan.hpp"
#include "backend/cuda/route.hpp"
#include "cuda/known_gpus.hpp"
#include "support/families.hpp"

namespace nybble::cuda {
namespace {

constexpr std::array kTensorCoreGpus = {kH100, kA100, kRtx3090, kRtx5090};

TEST(FragmentMap, EveryBitOfEveryCodeLandsOnce) {
  for (const auto& [name, scheme] : kSchemes) {
    const FragmentMap map = scheme.map();
    std::vector<int> landed(std::size_t{8} * map.tile_bytes());
    for (int code = 0; code < kTile.rows * kTile.cols; ++code) {
      const auto [run, slot] = FragmentMap::slot_of(code / kTile.cols, code % kTile.cols);
      for (int bit = 0; bit < map.bits(); ++bit) {
        const int position = map.bit_of(slot, bit);
        ++landed.at((map.word_of(run, position / 32) * 32) + (position % 32));
      }
    }
    EXPECT_EQ(std::set(landed.begin(), landed.end()), std::set{1}) << name;
  }
}

TEST(Divisor, IsExactOverItsRange) {
  constexpr int kLargest = (1 << 27) - 1;
  for (const int divisor : {1, 2, 3, 7, 8, 57, 1000, (1 << 26) - 1, 1 << 26}) {
    for (const int value :
         {0, divisor - 1, divisor, (kLargest / divisor * divisor) - 1, kLargest}) {
      EXPECT_EQ(Divisor(divisor).divide(value), value / divisor) << value << " / " << divisor;
    }
  }
}

TEST(Choice, EveryFormatHasATensorCorePlanThatFitsTheDevice) {
  for (const Capabilities& gpu : kTensorCoreGpus) {
    for (const test::Family& family : test::all_families()) {
      for (const auto& [m, n, k] :
           {std::array{1, 1, 32}, {9, 4096, 4096}, {300, 33, 20000}, {5000, 73448, 576}}) {
        const Plan plan = choose(gpu, {family.spec(n, k), DType::f16, m});
        EXPECT_EQ(plan.loop, gpu.loop) << family << " on sm_" << gpu.architecture << " at M=" << m;
        EXPECT_LE(plan.shared_bytes, gpu.shared_bytes) << plan.name();
        EXPECT_GE(resident_blocks(gpu, plan), 1) << plan.name();
      }
    }
  }
}

// The workspace is sized before a plan is chosen, and the plain kernel needs more of it.
TEST(Choice, NoJobForTensorCoresIsLeftToThePlainKernel) {
  std::mt19937 random(7);
  const auto draw = [&](std::initializer_list<int> values) {
    return std::data(values)[random() % values.size()];
  };
  for (const test::Family& family : test::all_families()) {
    for (int i = 0; i < 200; ++i) {
      const Capabilities& gpu = i % 2 == 0 ? kH100 : kTensorCoreGpus.at(random() % 4);
      Job job{family.spec(draw({1, 32, 33, 97, 1000}), draw({32, 128, 384, 640, 4096})),
              draw({0, 1, 1}) == 0 ? DType::f32 : DType::bf16, draw({1, 2, 3, 4, 4, 17, 300}),
              draw({0, 0, 0, 1}) == 1};
      if (!runs_on_tensor_cores(gpu, job)) continue;
      job.normalizes = may_normalize(gpu, job);
      ASSERT_EQ(choose(gpu, job).loop, gpu.loop)
          << family << " on sm_" << gpu.architecture << " at " << job.tokens << 'x' << job.b.rows
          << 'x' << job.b.cols << ", case " << i;
    }
  }
}

TEST(Choice, ASliceOfAGpuGetsOnlyTheClustersThatItHasRoomFor) {
  Capabilities slice = kH100;
  slice.multiprocessors = 14;
  slice.clusters = {0, 14, 7, 4, 2, 2, 2, 2, 0};
  int largest = 0;
  for_each_candidate(
      slice, {{Format::parse("int4-g128"), 64, 8192}, DType::bf16, 1},
      [&](const Plan& plan) { largest = std::max(largest, plan.tiling.cluster_size()); });
  EXPECT_EQ(largest, 4);
}

TEST(Choice, EveryFormatHasAPlanForGroupsThatFitsTheDevice) {
  for (const Capabilities& gpu : kTensorCoreGpus) {
    for (const test::Family& family : test::all_families()) {
      for (const int m : {1, 70, 5000}) {
        const Plan plan =
            choose(gpu, group_job(family.spec(1536, 2048), DType::bf16, m, m, 128, false));
        EXPECT_TRUE(plan.grouped && plan.tiling.splits == 1) << plan.name();
        const bool has_tile = m > 1 || !kSchemes.at(plan.scheme).scheme.is_general();
        EXPECT_EQ(plan.loop, gpu.architecture == 90 && has_tile ? Loop::bulk : Loop::mma) << family;
        EXPECT_GE(resident_blocks(gpu, plan), 1) << plan.name();
      }
    }
  }
}

TEST(Choice, AScaledAIsDecodedToTheNarrowestTypeThatKeepsTheBound) {
  const auto route = [](const char* a, const char* b, DType d,
                        Precision precision = Precision::exact) {
    const Pattern pattern = {.a = {.scaled = true, .format = Format::parse(a)},
                             .b = {.format = Format::parse(b)},
                             .d = {.type = d}};
    const Route chosen = choose_route(kH100, pattern, {pattern.b.format, 4096, 4096}, precision);
    return std::pair(chosen.type, chosen.finishes);
  };
  EXPECT_EQ(route("nvfp4", "nvfp4", DType::f32), std::pair(DType::bf16, false));
  EXPECT_EQ(route("nvfp4", "nvfp4", DType::f16), std::pair(DType::f16, false));
  EXPECT_EQ(route("mxfp8", "mxfp6", DType::bf16), std::pair(DType::bf16, false));
  EXPECT_EQ(route("fp8", "fp8", DType::f32), std::pair(DType::bf16, true));
  EXPECT_EQ(route("fp8-g128", "fp8-block", DType::bf16), std::pair(DType::f16, true));
  EXPECT_EQ(route("mxfp8", "int4-g128", DType::f16), std::pair(DType::f16, true));
  EXPECT_EQ(route("mxfp8", "int4-g128", DType::f32), std::pair(DType::f32, false));
  EXPECT_EQ(route("mxfp8", "int4-g128", DType::f32, Precision::fast),
            std::pair(DType::bf16, false));
}

TEST(Choice, TheBlockScaledLoopTakesOnlyWhatItsInstructionMultiplies) {
  Capabilities blackwell = kRtx5090;
  blackwell.has_scaled_loop = true;
  const auto bits = [](const Capabilities& gpu, const char* a, const char* b,
                       std::int64_t permuted_cols = 0) {
    const Pattern pattern = {.a = {.scaled = true, .format = Format::parse(a)},
                             .b = {.format = Format::parse(b)},
                             .d = {}};
    const MatrixSpec spec = {pattern.b.format, 4096, 4096, RowFactor::none, permuted_cols};
    return scaled_route(gpu, pattern, spec, 512, false).value_or(Route{}).scaled_bits;
  };
  EXPECT_EQ(bits(blackwell, "nvfp4", "nvfp4"), 4);
  EXPECT_EQ(bits(blackwell, "mxfp4", "mxfp6"), 8);
  EXPECT_EQ(bits(kH100, "nvfp4", "nvfp4"), 0);
  EXPECT_EQ(bits(blackwell, "nvfp4", "nvfp4", 4096), 0);
  for (const auto& [a, b] : {std::pair{"nvfp4", "mxfp4"},
                             {"nvfp4-e8m0", "nvfp4-e8m0"},
                             {"mxfp8", "fp8"},
                             {"mxfp8", "int8-g32"}})
    EXPECT_EQ(bits(blackwell, a, b), 0) << a << " x " << b;
}

TEST(Choice, CommonFormatsHaveKernelsOfTheirOwn) {
  for (const char* name : {"int4-g128", "int4-g32-zp", "int4-f32", "int8-g128", "nf4", "nvfp4",
                           "mxfp4", "mxfp8", "fp8", "fp8-block", "q4_0", "q4_k", "q8_0"}) {
    const Plan plan = choose(kH100, {{Format::parse(name), 4096, 4096}, DType::bf16, 1});
    EXPECT_FALSE(kSchemes.at(plan.scheme).scheme.is_general()) << name;
  }
}

TEST(Choice, Fp8IsUsedOnlyWhereAllowedAndQuicker) {
  const auto uses_fp8 = [](int m, Precision precision, bool batch_invariant) {
    const Job job{
        {Format::parse("int4-g128"), 4096, 4096}, DType::bf16, m, batch_invariant, precision};
    return choose(kH100, job).kernel().uses_fp8();
  };
  EXPECT_TRUE(uses_fp8(4096, Precision::fast, false));
  EXPECT_FALSE(uses_fp8(4096, Precision::exact, false));
  EXPECT_FALSE(uses_fp8(4096, Precision::fast, true));
  EXPECT_FALSE(uses_fp8(16, Precision::fast, false));
}

TEST(Choice, ThePlainKernelServesWhatIsLeft) {
  const Job job{{Format::parse("int4-g128"), 4096, 4096}, DType::bf16, 8};
  Capabilities reduced = kH100;
  reduced.schemes = 1U << scheme_index("e2m1_nv");
  EXPECT_EQ(choose(reduced, job).name(), "plain/int4");
  EXPECT_EQ(choose(kT4, job).name(), "plain/int4");
  EXPECT_EQ(choose(kH100, {{job.b.format, 11, 9}, DType::bf16, 8}).name(), "plain/int4");
  EXPECT_EQ(choose(kH100, {{Format::parse("nf4"), 4096, 4096}, DType::f32, 8}).name(),
            "plain/table");
}

TEST(Choice, BatchInvarianceCutsKAlikeAtEveryM) {
  for (const Capabilities& gpu : kTensorCoreGpus) {
    for (const test::Family& family : test::sample_families()) {
      for (const auto& [n, k] : {std::array{40, 300}, {4096, 14336}}) {
        std::set<std::tuple<Loop, bool, int, int>> orders;
        for (const int m : {1, 12, 33, 300, 20000}) {
          const Plan plan = choose(gpu, {family.spec(n, k), DType::bf16, m, true});
          orders.emplace(plan.loop, plan.kernel().uses_wgmma(), plan.tiling.k_teams,
                         plan.tiling.splits);
        }
        ASSERT_EQ(orders.size(), 1) << family << " on sm_" << gpu.architecture << ", N=" << n;
        EXPECT_EQ(std::get<Loop>(*orders.begin()), gpu.loop) << family;
      }
    }
  }
}

}  // namespace
}  // namespace nybble::cuda
