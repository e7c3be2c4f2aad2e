// Tuning, its cache, and how winners take part in choosing.

#include "nybble/tuning.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>

#include "backend/cuda/gpu.hpp"
#include "backend/cuda/plan_timer.hpp"
#include "conformance/allocation_count.hpp"
#include "cuda/known_gpus.hpp"
#include "support/product.hpp"

namespace nybble::cuda {
namespace {

namespace fs = std::filesystem;
using test::Product;
using test::test_device;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Keeps this program away from the user's cache, from before the library looks for it.
const struct CacheFolder {
  fs::path path = fs::temp_directory_path() / concat("nybble-tuning-", std::random_device{}());

  CacheFolder() { setenv("NYBBLE_CACHE_DIR", path.c_str(), 1); }
  CacheFolder(const CacheFolder&) = delete;
  CacheFolder& operator=(const CacheFolder&) = delete;
  ~CacheFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
} kFolder;

Job job_at(int tokens, const char* format = "int4-g128") {
  return {.b = {Format::parse(format), 4096, 4096}, .tokens = tokens};
}

Winner as_winner(const Job& job, const Plan& plan) {
  return {job, plan.name(), plan.tiling.row_tiles.pieces()};
}

/// The plan that the cost model likes least, among those with the tile height of its choice.
Winner outsider(const Capabilities& gpu, const Job& job) {
  std::vector<EstimatedPlan> plans = promising_plans(gpu, job, 100);
  const int height = choose(gpu, job).tiling.tokens;
  std::erase_if(plans,
                [&](const EstimatedPlan& each) { return each.plan.tiling.tokens != height; });
  return as_winner(job, std::ranges::max(plans, {}, &EstimatedPlan::microseconds).plan);
}

TEST(Winners, ServeTheirMAndThoseBelowWithAsManyTiles) {
  for (const Capabilities& gpu : {kH100, kRtx3090}) {
    const Winners winners = {outsider(gpu, job_at(2048)), outsider(gpu, job_at(8))};
    const auto chosen = [&](int tokens) { return choose(gpu, job_at(tokens), winners).name(); };
    for (const int tokens : {5, 8}) EXPECT_EQ(chosen(tokens), winners[1].plan) << tokens;
    for (const int tokens : {2040, 2048}) EXPECT_EQ(chosen(tokens), winners[0].plan) << tokens;
    for (const int tokens : {9, 100, 1024, 2049})
      EXPECT_EQ(chosen(tokens), choose(gpu, job_at(tokens)).name()) << tokens;
  }
}

TEST(Winners, ServeOnlyTheirKindOfProduct) {
  const Winners winners = {outsider(kH100, job_at(8))};
  EXPECT_EQ(choose(kH100, job_at(8, "int4-g128-f16"), winners).name(), winners[0].plan);
  std::vector<Job> others(6, job_at(8));
  others[0].b.rows += 32;
  others[1].b.cols += 128;
  others[2].b.format = Format::parse("int4-g256");
  others[3].type = DType::f16;
  others[4].batch_invariant = true;
  others[5].members = 4;
  for (const Job& job : others)
    EXPECT_EQ(choose(kH100, job, winners).name(), choose(kH100, job).name());
}

TEST(Winners, ThatAreNoCandidatesAreIgnored) {
  Job fast = job_at(4096);
  fast.precision = Precision::fast;
  const Plan fp8 = choose(kH100, fast);
  ASSERT_TRUE(fp8.kernel().uses_fp8());
  const Job job = job_at(4096);
  for (const Winner& winner : {as_winner(job, fp8), outsider(kRtx3090, job), Winner{job, "?", -1}})
    EXPECT_EQ(choose(kH100, job, {winner}).name(), choose(kH100, job).name()) << winner.plan;
}

TEST(Cache, KeepsTheLatestWinnerOfEachJobAcrossProcesses) {
  const fs::path path = kFolder.path / "new" / "cache.txt";
  TuningCache first(path);
  TuningCache second(path);
  EXPECT_TRUE(first.winners().empty());
  first.add(Winners{{job_at(1), "old", 1}, {job_at(2, "nvfp4"), "kept", 2}});
  second.add(Winners{{job_at(1), "new", 3}});
  const TuningCache later(path);
  EXPECT_THAT(later.winners(),
              testing::ElementsAre(testing::FieldsAre(job_at(2, "nvfp4"), "kept", 2),
                                   testing::FieldsAre(job_at(1), "new", 3)));
  EXPECT_EQ(std::distance(fs::directory_iterator(path.parent_path()), {}), 1);
}

TEST(Cache, SkipsWhatMakesNoSense) {
  fs::create_directories(kFolder.path);
  const fs::path path = kFolder.path / "damaged.txt";
  std::ofstream(path, std::ios::binary) << "\xFF\xFE\n"
                                           "int9 4096 4096 bf16 exact 1 plan 1\n"
                                           "int4 4096 4096 f64 exact 1 plan 1\n"
                                           "int4 4096 4096 bf16 quick 1 plan 1\n"
                                           "int4 4096 4096 bf16 exact 99999999999 plan 1\n"
                                           "\n  int4-g128\t4096 4096 bf16 exact 7 sound 1\r\n"
                                           "int4 4096 4096 bf16 exact 1 pl";
  const TuningCache damaged(path);
  EXPECT_THAT(damaged.winners(), testing::ElementsAre(testing::FieldsAre(job_at(7), "sound", 1)));
  EXPECT_TRUE(TuningCache(kFolder.path).winners().empty());

  TuningCache unwritable(path / "below a file");
  EXPECT_THAT([&] { unwritable.add(damaged.winners()); },
              ThrowsMessage<Error>(HasSubstr("cannot be written; set NYBBLE_CACHE_DIR")));
}

TEST(Cache, IsOneFileForEachGpuPathAndBuild) {
  const fs::path path = tuning_cache_path("NVIDIA H100/80GB", kH100);
  EXPECT_EQ(path,
            kFolder.path / concat("tuning-NVIDIA-H100-80GB-132-sm_90-", build_digest(), ".txt"));
  EXPECT_NE(path, tuning_cache_path("NVIDIA H100/80GB", h100_forced_to(80)));
}

TEST(Tune, FindsWinnersThatMatmulThenUses) {
  Product product({.m = 8, .n = 64, .k = 256, .a = DType::f16});
  const std::string untuned = kernel_name(product.problem());
  EXPECT_TRUE(product.run_and_verify());
  EXPECT_FALSE(fs::exists(tuning_cache(test_device()))) << "a call must not tune";

  const auto results = tune(test_device(), {product.weights().spec(), {8}, DType::f16});
  ASSERT_EQ(results.size(), 1);
  const auto& [m, candidates, standard, winner] = results[0];
  EXPECT_EQ(candidates > 1, build_info().tuned_gpu_kernels);
  EXPECT_EQ(standard.name, untuned);
  EXPECT_GT(winner.microseconds, 0);
  EXPECT_LE(winner.microseconds, standard.microseconds);
  EXPECT_EQ(kernel_name(product.problem()), winner.name);
  EXPECT_TRUE(product.run_and_verify());
  EXPECT_EQ(TuningCache(tuning_cache(test_device())).winners().size(), 1);
}

TEST(Tune, RefusesWhatItCannotTime) {
  const MatrixSpec b = job_at(1).b;
  EXPECT_THAT([&] { tune({}, {b, {1}}); },
              ThrowsMessage<Error>(HasSubstr("nothing to tune on cpu")));
  EXPECT_THAT([&] { tune(test_device(), {b, {0}}); }, ThrowsMessage<Error>(HasSubstr("M is 0")));
  EXPECT_THAT([&] { tune(test_device(), {b, {}}); }, ThrowsMessage<Error>(HasSubstr("no rows")));
}

// The winner that cuts K most needs the most workspace, and its M is below the one asked for.
TEST(Tune, AWinnerFromTheFileKeepsThePromisesOfACall) {
  if (!build_info().tuned_gpu_kernels) GTEST_SKIP() << "built without tuned kernels";
  Product product({.m = 7, .n = 96, .k = 2048, .a = DType::bf16});
  const Gpu before(test_device().index);
  Job job = before.job_of(product.problem(), {});
  job.tokens = 8;
  const auto cuts = [](const EstimatedPlan& each) {
    return std::pair(each.plan.tiling.splits, each.microseconds);
  };
  const Plan plan =
      std::ranges::max(promising_plans(before.capabilities(), job, 100), {}, cuts).plan;
  const Options invariant{.batch_invariant = true};
  const std::string invariant_name = before.plan_for(product.problem(), invariant).name();
  TuningCache(before.tuning_cache().path()).add(Winners{as_winner(job, plan)});

  const Gpu gpu(test_device().index);
  EXPECT_EQ(gpu.plan_for(product.problem(), {}).name(), plan.name());
  EXPECT_EQ(gpu.plan_for(product.problem(), invariant).name(), invariant_name);
  EXPECT_EQ(test::allocations_of([&] { std::ignore = gpu.plan_for(product.problem(), {}); }), 0);

  Problem larger = product.problem();
  larger.a.rows = larger.d.rows = 9;
  const test::GuardedMemory workspace(test_device(), gpu.workspace_size(larger, {}));
  product.reset();
  gpu.run(product.problem(), {.workspace = workspace.span()});
  EXPECT_TRUE(product.verify());
  EXPECT_TRUE(workspace.surroundings_are_intact());
}

}  // namespace
}  // namespace nybble::cuda
