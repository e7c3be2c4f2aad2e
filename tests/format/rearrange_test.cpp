#include "nybble/rearrange.hpp"

#include <utility>

#include "format/values.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

std::vector<float> window(const QuantizedMatrix& matrix, std::int64_t top, std::int64_t bottom,
                          std::int64_t left, std::int64_t right) {
  const std::vector<float> values = values_of(matrix);
  std::vector<float> result;
  for (std::int64_t n = top; n < bottom; ++n) {
    const auto row = values.begin() + (n * matrix.cols());
    result.insert(result.end(), row + left, row + right);
  }
  return result;
}

/// The matrix has exactly these values, and the device multiplies by it correctly.
testing::AssertionResult holds(const QuantizedMatrix& matrix, const std::vector<float>& expected) {
  if (values_of(matrix) != expected) return testing::AssertionFailure() << "the values differ";
  const DType dtype = test_device() == Device{} ? DType::f32 : DType::bf16;
  return Product({.m = 3, .n = matrix.rows(), .k = matrix.cols(), .a = dtype}, matrix)
      .run_and_verify();
}

testing::AssertionResult joins(const QuantizedMatrix& a, const QuantizedMatrix& b) {
  std::vector<float> expected = values_of(a);
  for (const float value : values_of(b)) expected.push_back(value);
  return holds(concatenate(std::array{a, b}), expected);
}

QuantizedMatrix sample(const Family& family, std::uint64_t seed = 1, std::int64_t cols = 704) {
  return random_matrix(family.spec(11, cols), seed);
}

TEST(Slices, KeepEveryValueWhereverTheCutFalls) {
  for (const Family& family : all_families()) {
    const QuantizedMatrix matrix = sample(family);
    EXPECT_TRUE(holds(slice_rows(matrix, 2, 9), window(matrix, 2, 9, 0, 704))) << family;
    for (const auto& [begin, end] :
         {std::pair(0, 704), {0, 300}, {256, 512}, {64, 704}, {360, 577}, {5, 14}}) {
      EXPECT_TRUE(holds(slice_cols(matrix, begin, end), window(matrix, 0, 11, begin, end)))
          << family << " from " << begin << " to " << end;
    }
    EXPECT_EQ(values_of(slice_cols(matrix, 5, 6)), window(matrix, 0, 11, 5, 6)) << family;
    EXPECT_TRUE(
        holds(slice_cols(slice_cols(matrix, 7, 650), 290, 600), window(matrix, 0, 11, 297, 607)))
        << family;
  }
}

TEST(Slices, AtGroupBoundariesKeepTheFormatAndNeedNoPermutation) {
  for (const char* format : {"int4-g128-zp", "int8", "nvfp4", "fp8-block", "q4_k"}) {
    EXPECT_EQ(slice_cols(sample({format}), 256, 704).spec(),
              (MatrixSpec{Format::parse(format), 11, 448}));
  }
}

TEST(Slices, InsideAScaleBlockShareItsScale) {
  const QuantizedMatrix fp8 = random_matrix({Format::parse("fp8-block"), 256, 1152}, 1);
  EXPECT_TRUE(holds(slice_cols(fp8, 576, 1152), window(fp8, 0, 256, 576, 1152)));
  EXPECT_EQ(slice_rows(fp8, 128, 256).format().scale_rows, 128);
  EXPECT_EQ(slice_rows(fp8, 96, 256).format().scale_rows, 32);
  const QuantizedMatrix mxfp4 = sample({"mxfp4"}, 1, 2880);
  for (std::int64_t begin = 0; begin < 2880; begin += 360) {
    const QuantizedMatrix shard = slice_cols(mxfp4, begin, begin + 360);
    EXPECT_TRUE(holds(shard, window(mxfp4, 0, 11, begin, begin + 360)));
    EXPECT_LT(shard.spec().stored_cols(), 360 + 32);
  }
}

TEST(Slices, OfActOrderWeightsAreNotPaddedToTheOldGroups) {
  const QuantizedMatrix matrix =
      sample({"int4-g128-zp", RowFactor::none, Permutation::shuffled}, 1, 4096);
  const QuantizedMatrix shard = slice_cols(matrix, 512, 1024);
  EXPECT_TRUE(holds(shard, window(matrix, 0, 11, 512, 1024)));
  EXPECT_LE(shard.spec().stored_cols(), 2 * 512);
}

TEST(Concatenation, UndoesSlicingAndInterleavesRows) {
  for (const Family& family : all_families()) {
    const QuantizedMatrix matrix = random_matrix(family.spec(10, 300), 1);
    const QuantizedMatrix top = slice_rows(matrix, 0, 5);
    const QuantizedMatrix bottom = slice_rows(matrix, 5, 10);
    const QuantizedMatrix joined = concatenate(std::array{top, bottom});
    EXPECT_TRUE(holds(joined, values_of(matrix))) << family;
    if (matrix.format().scale != Scale::nested && matrix.format().scale_rows == 1) {
      EXPECT_EQ(joined.spec(), matrix.spec()) << family;
    }
    const QuantizedMatrix pairs = interleave(top, bottom);
    for (std::int64_t n = 0; n < 10; ++n) {
      const std::int64_t from = (n / 2) + (n % 2 * 5);
      ASSERT_EQ(window(pairs, n, n + 1, 0, 300), window(matrix, from, from + 1, 0, 300)) << family;
    }
  }
}

TEST(Concatenation, KeepsWhatDiffersBetweenTheParts) {
  const Family act_order{"int4-g128-zp-f16", RowFactor::none, Permutation::shuffled};
  const std::vector<std::pair<Family, Family>> pairs = {
      {{"nvfp4", RowFactor::multiplies}, {"nvfp4", RowFactor::multiplies}},
      {{"nvfp4"}, {"nvfp4", RowFactor::divides}},
      {act_order, act_order},
      {{"int4-g128-f16"}, act_order},
      {{"int4-g128"}, {"int4-g32-zp-f16"}},
      {{"int4"}, {"int4-g48-fzp"}},
      {{"int8-g32-zp"}, {"int8-g48"}},
      {{"nf4-dq"}, {"nf4-dq"}},
      {{"mxfp4"}, {"nvfp4"}},
      {{"fp8"}, {"fp8-block"}},
      {{"q4_k"}, {"q4_1"}},
      {{"q6_k", RowFactor::none, Permutation::padded}, {"q6_k"}}};
  for (const auto& [a, b] : pairs)
    EXPECT_TRUE(joins(sample(a, 1), sample(b, 2))) << a << " and " << b;
}

TEST(Rearranging, NamesWhatCannotBeDone) {
  const QuantizedMatrix matrix = sample({"int4-g32"});
  const auto join = [](const Family& a, const Family& b) {
    return [=] { concatenate(std::array{sample(a, 1), sample(b, 2)}); };
  };
  EXPECT_TRUE(refuses([&] { slice_rows(matrix, 3, 12); }, {"[3,12)", "11"}));
  EXPECT_TRUE(refuses([&] { slice_cols(matrix, 3, 3); }, {"[3,3)"}));
  EXPECT_TRUE(refuses([] { concatenate({}); }, {"nothing"}));
  EXPECT_TRUE(
      refuses([&] { concatenate(std::array{matrix, slice_cols(matrix, 0, 64)}); }, {"K = 64"}));
  EXPECT_TRUE(refuses([&] { interleave(matrix, slice_rows(matrix, 0, 4)); }, {"one shape"}));
  EXPECT_TRUE(refuses(join({"int4"}, {"int8"}), {"int4", "int8"}));
  EXPECT_TRUE(refuses(join({"q4_0"}, {"q4_1"}), {"q4_0", "q4_1"}));
  EXPECT_TRUE(refuses(join({"table4"}, {"table4"}), {"tables differ"}));
  EXPECT_TRUE(
      refuses(join({"nvfp4", RowFactor::divides}, {"nvfp4", RowFactor::multiplies}), {"divides"}));
}

}  // namespace
}  // namespace nybble::test
