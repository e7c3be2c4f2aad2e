// What is decided before a kernel runs. This covers every path in the build, on any CPU.

#include "backend/cpu/choice.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <vector>

#include "layout/packing.hpp"
#include "nybble/error.hpp"
#include "support/environment.hpp"
#include "support/families.hpp"

namespace nybble::cpu {
namespace {

using enum DType;
using enum Precision;
using testing::HasSubstr;
using testing::ThrowsMessage;

struct Expected {
  std::string_view path;
  const char* format;
  std::int64_t m;
  DType a;
  Precision precision;
  const char* kernel;
  bool batch_invariant = false;
};

TEST(PureChoice, FollowsFormatRowsAndPrecision) {
  const std::vector<Expected> table = {
      {"generic", "int4-g128", 1, f32, fast, "few_rows/f32"},
      {"generic", "nf4", 100, bf16, exact, "many_rows/f32"},
      {"avx2", "int4-g128", 1, f32, exact, "few_rows/f32"},
      {"avx2", "q6_k", 1, f32, fast, "few_rows/int8"},
      {"avx2", "nvfp4", 100, f16, fast, "many_rows/int8"},
      {"avx2", "nf4", 100, f32, fast, "many_rows/f32"},
      {"avx2", "fp8", 1, f32, fast, "few_rows/f32"},
      {"avx2", "q4_0", 100, f32, exact, "few_rows/f32", true},
      {"avx2", "q4_0", 100, f32, fast, "many_rows/int8", true},
      {"avxvnni", "iq4_xs", 100, f32, fast, "many_rows/int8"},
      {"avx512", "int4-g128", 8, f32, exact, "few_rows/f32"},
      {"avx512", "int4-g128", 512, bf16, exact, "many_rows/f32"},
      {"avx512bf16", "int4-g128", 512, bf16, exact, "many_rows/bf16"},
      {"avx512bf16", "int4-g128", 512, bf16, fast, "many_rows/int8"},
      {"avx512bf16", "q4_k", 36, f32, fast, "few_rows/int8"},
      {"avx512bf16", "nf4", 1, f32, fast, "few_rows/bf16"},
      {"avx512bf16", "nf4", 1, f32, fast, "few_rows/f32", true},
      {"avx512bf16", "fp8", 12, bf16, exact, "few_rows/bf16"},
      {"avx512bf16", "fp8", 12, f32, exact, "few_rows/f32"},
      {"avx512bf16", "int4-g128-zp", 1, bf16, exact, "few_rows/f32"},
      {"avx512bf16", "nf4", 512, f32, fast, "many_rows/bf16"},
      {"amx", "int4-g128", 4, bf16, exact, "few_rows/f32"},
      {"amx", "int4-g128", 5, bf16, exact, "many_rows/bf16"},
      {"amx", "int4-g128", 8, f32, fast, "few_rows/int8"},
      {"amx", "int4-g128", 9, f32, fast, "long_steps/int8"},
      {"amx", "int8", 512, f32, fast, "long_steps/int8", true},
      {"amx", "q4_k", 9, f32, fast, "many_rows/int8"},
      {"amx", "q4_k", 512, f32, fast, "many_rows/bf16"},
      {"amx", "q4_k", 512, f32, fast, "many_rows/int8", true},
      {"amx", "int4-g128", 512, f32, exact, "many_rows/f32"},
      {"amx", "int4-g128", 512, f16, exact, "many_rows/f32"},
      {"neon", "q4_k", 1, f32, fast, "few_rows/f32"},
      {"dotprod", "q4_k", 1, f32, fast, "few_rows/int8"},
      {"i8mm", "q8_0", 100, f32, fast, "many_rows/int8"},
  };
  for (const Expected& row : table) {
    const auto path = std::ranges::find(paths(), row.path, &Path::name);
    if (path == paths().end()) continue;
    const PackedMatrix b = pack(random_matrix({Format::parse(row.format), 16, 256}, 1));
    const Problem problem = {{nullptr, row.a, row.m, 256}, &b, {}};
    EXPECT_EQ(kernel_name(*path, choose_loop(*path, problem, {row.precision, row.batch_invariant})),
              "cpu/" + std::string(row.path) + '/' + row.kernel)
        << row.format << " at M=" << row.m;
  }
}

TEST(PureChoice, Nvfp4OnBothSidesIsExactInInt8) {
  const auto arithmetic = [](const Path& path, const char* a, const char* b) {
    Problem problem;
    problem.scaled_a = ScaledView{.format = Format::parse(a), .rows = 12, .cols = 256};
    problem.scaled_b = ScaledView{.format = Format::parse(b), .rows = 12, .cols = 256};
    return choose_loop(path, problem, {}).arithmetic;
  };
  for (const Path& path : paths()) {
    EXPECT_EQ(arithmetic(path, "nvfp4", "nvfp4") == "int8", path.int8 != nullptr) << path.name;
    EXPECT_NE(arithmetic(path, "nvfp4", "mxfp4"), "int8") << path.name;
    EXPECT_NE(arithmetic(path, "mxfp6", "nvfp4"), "int8") << path.name;
  }
}

Blocking blocking_for(const Path& path, std::int64_t m, std::int64_t n, std::int64_t k) {
  const PackedLayout layout({Format{}, n, k}, CpuTileMap(path.floats->lanes, 4).shape());
  return choose_blocking(path.floats->loops.many_rows, layout, m, 16);
}

TEST(PureChoice, WakesOnlyThreadsThatHaveWork) {
  for (const Path& path : paths()) {
    EXPECT_EQ(blocking_for(path, 1, 256, 256).workers, 1) << path.name;
    EXPECT_EQ(blocking_for(path, 1, 4096, 4096).workers, 16) << path.name;
    EXPECT_EQ(blocking_for(path, 256, 16, 8192).workers, 16) << path.name << " must share out rows";
  }
}

TEST(PurePaths, AnUnknownNameIsRefusedWithTheChoices) {
  EXPECT_THAT([] { select_path("avx1024"); },
              ThrowsMessage<Error>(
                  HasSubstr("'avx1024', which this build does not hold; expected one of generic")));
}

TEST(PurePaths, EachIsForcedByItsNameOrRefused) {
  for (const Path& path : paths()) {
    if (path.is_supported()) {
      EXPECT_EQ(&select_path(path.name), &path);
    } else {
      EXPECT_THAT([&] { select_path(path.name); },
                  ThrowsMessage<Error>(HasSubstr("this CPU cannot run")));
    }
  }
}

TEST(PurePaths, TheDefaultSuitsTheCpu) {
  const std::string expected = test::setting("NYBBLE_TEST_DEFAULT_PATH");
  if (expected.empty()) GTEST_SKIP() << "only an emulator knows what to expect";
  EXPECT_EQ(select_path("").name, expected);
}

// Packing moves whole words and unpacking single codes, so each checks the other.
TEST(PureTileMap, IsUndoneAtEveryVectorWidth) {
  for (const int lanes : {4, 8, 16}) {
    for (const char* format : {"int2", "int3", "int4", "int5", "int6", "int8"}) {
      const QuantizedMatrix matrix = random_matrix({Format::parse(format), 19, 1100}, 1);
      const TileOrder order(CpuTileMap(lanes, matrix.format().bits));
      EXPECT_TRUE(order.has_row_runs());
      std::vector buffer(PackedLayout(matrix.spec(), order.shape()).size, std::byte{0xFF});
      pack_matrix(matrix, order, buffer, {});
      EXPECT_TRUE(unpack_matrix(matrix.spec(), order, buffer, {}) == matrix) << format << lanes;
    }
  }
}

}  // namespace
}  // namespace nybble::cpu
