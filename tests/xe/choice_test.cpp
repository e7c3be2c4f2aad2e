// The choice of an architecture and of a program, for devices that need not be present.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>

#include "backend/xe/plan.hpp"
#include "backend/xe/recipes.hpp"
#include "backend/xe/xe.hpp"
#include "support/environment.hpp"
#include "support/fail.hpp"

namespace nybble::xe {
namespace {

using testing::HasSubstr;

const std::vector<std::string> kAll(kArchitectureNames.begin(), kArchitectureNames.end());

/// The architecture's name, or the message.
std::string outcome(const Capabilities& device, const char* forced = nullptr,
                    const std::vector<std::string>& built = kAll) {
  try {
    return std::string(name_of(choose_architecture(device, parse_forced(forced), built)));
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::no_device);
    return error.what();
  }
}

/// Intel's offline compiler, which shares its tables of devices with the driver.
class Ocloc : public testing::Test {
 protected:
  void SetUp() override {
    if (program_.empty()) GTEST_SKIP() << "this build has no ocloc";
    std::filesystem::create_directories(folder_);
    std::ofstream(folder_ / "narrow.cl")
        << "__attribute__((intel_reqd_sub_group_size(8))) kernel void k(global int* x) { *x = 1; }";
  }

  /// What it prints, or nothing if it fails.
  [[nodiscard]] std::optional<std::string> run(const std::string& arguments) const {
    const std::string command =
        concat("cd ", folder_, " && \"", program_, "\" ", arguments, " > out 2>&1");
    // NOLINTNEXTLINE(bugprone-command-processor)
    if (std::system(command.c_str()) != 0) return std::nullopt;
    std::string output = concat(std::ifstream(folder_ / "out").rdbuf());
    std::ranges::replace(output, '\n', ' ');
    return output;
  }

  [[nodiscard]] std::optional<Capabilities> describe(const std::string& device) const {
    std::optional<std::string> ids = run("ids " + device);
    if (!ids) return std::nullopt;
    std::ranges::replace(*ids, '.', ' ');
    std::istringstream numbers(ids->substr(ids->find(':') + 1));
    std::uint32_t generation = 0;
    std::uint32_t release = 0;
    std::uint32_t revision = 0;
    numbers >> generation >> release >> revision;
    return Capabilities{
        .model = device,
        .vendor = kIntelVendor,
        .is_gpu = true,
        .ip_version = (generation << 22) | (release << 14) | revision,
        .extensions = run("query CL_DEVICE_EXTENSIONS -device " + device).value_or(""),
        .least_sub_group = run("compile -file narrow.cl -device " + device) ? 8 : 16};
  }

 private:
  std::string program_ = test::setting("NYBBLE_TEST_OCLOC");
  std::filesystem::path folder_ = std::filesystem::absolute("ocloc");
};

TEST_F(Ocloc, EachDeviceGetsTheEngineThatItHas) {
  for (const auto& [name, architecture] : {std::pair{"tgllp", "xe_lpg"},
                                           {"mtl-u", "xe_lpg"},
                                           {"mtl-h", "xe_lpg"},
                                           {"arl-s", "xe_lpg"},
                                           {"arl-h", "xe_hpg"},  // Meteor Lake's kin, with dpas.
                                           {"acm-g10", "xe_hpg"},
                                           {"acm-g11", "xe_hpg"},
                                           {"pvc", "xe_hpc"},
                                           {"pvc-vg", "xe_lpg"},  // Ponte Vecchio without it.
                                           {"bmg-g21", "xe2"},
                                           {"lnl-m", "xe2"},
                                           {"ptl-h", "xe2"}}) {
    const std::optional<Capabilities> device = describe(name);
    // Only an ocloc of the user's own may be too old to know them all.
    if (!device && test::setting("NYBBLE_REQUIRE_XE").empty()) continue;
    ASSERT_TRUE(device) << name;
    EXPECT_EQ(outcome(*device), architecture) << name;
  }
}

Capabilities gpu(int least_sub_group, bool has_dpas, std::uint32_t ip_version = 0) {
  return {"card",
          kIntelVendor,
          true,
          ip_version,
          concat("cl_khr_fp16 cl_intel_subgroups cl_intel_subgroups_short "
                 "cl_intel_required_subgroup_size cl_intel_unified_shared_memory ",
                 has_dpas ? "cl_intel_subgroup_matrix_multiply_accumulate"
                          : "cl_intel_subgroup_matrix_multiply_accumulate_tf32"),
          least_sub_group};
}

TEST(Architecture, NeedsNoVersionNumberToFindTheEngine) {
  EXPECT_EQ(outcome(gpu(8, false)), "xe_lpg");
  EXPECT_EQ(outcome(gpu(8, true)), "xe_hpg");
  EXPECT_EQ(outcome(gpu(16, true)), "xe_hpc");
  EXPECT_EQ(outcome(gpu(32, true)), "xe_lpg");
}

TEST(Architecture, AGpuIsForcedOnlyToWhatItCanRun) {
  EXPECT_EQ(outcome(gpu(8, true), "XE_LPG"), "xe_lpg");
  EXPECT_EQ(outcome(gpu(16, true), "xe2"), "xe2");
  EXPECT_THAT(outcome(gpu(8, true), "xe_hpc"), HasSubstr("cannot run NYBBLE_XE_ARCH=xe_hpc"));
  EXPECT_THAT(outcome(gpu(16, true), "xe_hpg"), HasSubstr("cannot run"));
  EXPECT_THAT(outcome(gpu(8, false), "xe_hpg"), HasSubstr("cannot run"));
  EXPECT_THAT(outcome(gpu(8, true), "arc"), HasSubstr("NYBBLE_XE_ARCH is 'arc'"));
}

TEST(Architecture, ACpuServesOnlyWhenForced) {
  Capabilities cpu = gpu(4, false);
  cpu.is_gpu = false;
  EXPECT_THAT(outcome(cpu), HasSubstr("only if NYBBLE_XE_ARCH is set"));
  EXPECT_THAT(outcome(cpu, ""), HasSubstr("only if NYBBLE_XE_ARCH is set"));
  for (const std::string& name : kAll) EXPECT_EQ(outcome(cpu, name.c_str()), name);
}

TEST(Architecture, RefusalsNameTheirCause) {
  EXPECT_THAT(outcome(gpu(8, true), nullptr, {"xe_lpg", "xe2"}),
              testing::AllOf(HasSubstr("xe_hpg"), HasSubstr("NYBBLE_XE_ARCHS")));
  Capabilities device = gpu(8, true);
  device.extensions.erase(0, device.extensions.find(' '));
  EXPECT_THAT(outcome(device), HasSubstr("lacks cl_khr_fp16"));
  device.vendor = 0x10DE;
  EXPECT_THAT(outcome(device, "xe_lpg"), HasSubstr("Intel"));
}

std::string chosen(Engine engine, const char* format, DType a, std::int64_t m,
                   bool invariant = false) {
  return choose_program(engine, {Format::parse(format), 4096, 4096}, a, m, invariant).name();
}

TEST(Program, FollowsTheRowsTheFormatAndTheType) {
  EXPECT_EQ(chosen(Engine::dpas16, "int4-g128", DType::f16, 1), "one_row-dpas16-int4-f16");
  EXPECT_EQ(chosen(Engine::dpas8, "int8-g32-zp", DType::bf16, 16), "few_rows-dpas8-int8-bf16");
  EXPECT_EQ(chosen(Engine::dpas16, "nvfp4", DType::bf16, 512), "many_rows-dpas16-table_g16-bf16");
  EXPECT_EQ(chosen(Engine::fma, "nf4-dq", DType::f16, 512), "many_rows-fma-table-f32");
  EXPECT_EQ(chosen(Engine::dpas16, "mxfp4", DType::f16, 512, true), "few_rows-dpas16-table-f16");
  EXPECT_EQ(chosen(Engine::dpas16, "int4-g128", DType::f32, 1), "plain");
  EXPECT_EQ(chosen(Engine::dpas16, "q4_k", DType::f16, 1), "plain");
}

TEST(Program, EachThatIsChosenIsBuiltAndPreparedByPacking) {
  if (!has_tuned_kernels()) GTEST_SKIP() << "this build has only the plain kernel";
  for (const std::string& name : built_architectures()) {
    const Architecture architecture = *parse_forced(name.c_str());
    for (const char* format : {"int4", "int8-g64-zp", "nf4", "nvfp4"}) {
      const MatrixSpec spec = {Format::parse(format), 64, 64};
      const std::vector<Program> prepared = tuned_programs(engine_of(architecture), spec);
      for (std::int64_t m = 1; m < 200; m += 7) {
        const Program program = choose_program(engine_of(architecture), spec,
                                               m % 2 == 0 ? DType::f16 : DType::bf16, m, false);
        EXPECT_NE(std::ranges::count(prepared, program), 0) << program.name();
        EXPECT_EQ(recipe_for(architecture, program).program, program.name());
      }
    }
  }
}

}  // namespace
}  // namespace nybble::xe
