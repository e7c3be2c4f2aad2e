// Importers on tensors packed here, bit by bit, and the cases that no library's writer makes.
// tests/oracles compares each convention with its own library.

#include "nybble/import.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "format/values.hpp"

namespace nybble::test {
namespace {

using enum ElementType;

void put_field(std::uint32_t* words, std::int64_t stride, int bits, std::int64_t index,
               unsigned value) {
  for (int bit = 0; bit < bits; ++bit) {
    const std::int64_t at = (index * bits) + bit;
    words[at / 32 * stride] |= ((value >> bit) & 1U) << (at % 32);
  }
}

/// Integer weights with zero points, whose every part is a simple function of its position.
struct IntegerWeights {
  int bits = 4;
  std::int64_t rows = 160;
  std::int64_t cols = 96;
  std::int64_t groups = 3;
  std::vector<std::int32_t> group_of_col = consecutive();
  std::optional<unsigned> only_zero{};

  std::vector<std::uint32_t> qweight{};
  std::vector<std::uint32_t> qzeros{};
  std::vector<float> scales{};

  [[nodiscard]] std::vector<std::int32_t> consecutive() const {
    std::vector<std::int32_t> result(cols);
    for (std::int32_t k = 0; k < cols; ++k) result[k] = k / 32;
    return result;
  }
  [[nodiscard]] unsigned code(std::int64_t n, std::int64_t k) const {
    return ((n * 7) + (k * 3) + (n * k / 5)) % (1 << bits);
  }
  [[nodiscard]] unsigned zero(std::int64_t n, std::int64_t g) const {
    return only_zero.value_or(((n * 5 / 2) + g) % (1 << bits));
  }
  [[nodiscard]] static float scale(std::int64_t n, std::int64_t g) {
    return static_cast<float>(n - (50 * g)) / 8;
  }

  [[nodiscard]] std::vector<float> values() const {
    std::vector<float> result;
    for (std::int64_t i = 0; i < rows * cols; ++i) {
      const std::int64_t n = i / cols;
      const std::int64_t g = group_of_col[i % cols];
      result.push_back(scale(n, g) *
                       (static_cast<float>(code(n, i % cols)) - static_cast<float>(zero(n, g))));
    }
    return result;
  }

  NamedTensors gptq(unsigned stored_less) {
    qweight.assign(cols * bits / 32 * rows, 0);
    qzeros.assign(groups * rows * bits / 32, 0);
    scales.resize(groups * rows);
    for (std::int64_t n = 0; n < rows; ++n) {
      for (std::int64_t k = 0; k < cols; ++k) put_field(&qweight[n], rows, bits, k, code(n, k));
      for (std::int64_t g = 0; g < groups; ++g) {
        put_field(&qzeros[g * rows * bits / 32], 1, bits, n, zero(n, g) - stored_less);
        scales[(g * rows) + n] = scale(n, g);
      }
    }
    return {{"qweight", {qweight.data(), i32, {cols * bits / 32, rows}}},
            {"qzeros", {qzeros.data(), i32, {groups, rows * bits / 32}}},
            {"scales", {scales.data(), f32, {groups, rows}}},
            {"g_idx", {group_of_col.data(), i32, {cols}}}};
  }
};

TEST(Gptq, KeepsEveryZeroPointInBothVersions) {
  for (const int bits : {2, 3, 4, 8}) {
    IntegerWeights weights{bits};
    EXPECT_EQ(values_of(from_tensors("gptq", weights.gptq(1))), weights.values()) << bits;
    const QuantizedMatrix matrix = from_tensors("GPTQ_v2", weights.gptq(0));
    EXPECT_EQ(values_of(matrix), weights.values()) << bits;
    EXPECT_EQ(matrix.spec(),
              (MatrixSpec{{Code::integer, bits, 32, Scale::f32, Offset::zero_point}, 160, 96}));
  }
}

TEST(Gptq, UndoesABorrowBetweenZeroPoints) {
  IntegerWeights weights;
  const NamedTensors tensors = weights.gptq(0);
  for (std::uint32_t& word : weights.qzeros) word -= 0x11111111;
  EXPECT_EQ(values_of(from_tensors("gptq", tensors, {{"zeros_borrow", 1}})), weights.values());
}

TEST(Gptq, ChecksItsLabelAgainstSymmetricZeros) {
  IntegerWeights weights{.only_zero = 8};
  const QuantizedMatrix matrix = from_tensors("gptq", weights.gptq(1));
  EXPECT_EQ(values_of(matrix), weights.values());
  EXPECT_EQ(matrix.format().offset, Offset::none);
  EXPECT_TRUE(
      refuses([&] { from_tensors("gptq", weights.gptq(0)); }, {"qzeros", "only 8", "gptq_v2"}));
  EXPECT_TRUE(refuses([&] { from_tensors("gptq_v2", weights.gptq(1)); }, {"qzeros", "only 7"}));
  weights.only_zero = 9;
  EXPECT_EQ(values_of(from_tensors("gptq", weights.gptq(1), {{"sym", 0}})), weights.values());
}

TEST(Gptq, TakesAnyGroupIndex) {
  std::mt19937 engine(1);
  for (const int bits : {3, 4}) {
    IntegerWeights weights{bits, 160, 288, 9};
    std::ranges::shuffle(weights.group_of_col, engine);
    QuantizedMatrix matrix = from_tensors("gptq", weights.gptq(1));
    EXPECT_EQ(values_of(matrix), weights.values());
    EXPECT_TRUE(matrix.format().group == 32 && matrix.spec().permuted_cols == 288);

    // Unequal groups, and one without any column.
    for (std::int32_t& group : weights.group_of_col)
      group = static_cast<std::int32_t>(engine() % 64 * (engine() % 64) / 512);
    matrix = from_tensors("gptq", weights.gptq(1), {{"group_size", 32}});
    EXPECT_EQ(values_of(matrix), weights.values());
    EXPECT_LT(matrix.spec().permuted_cols, 288 + (8 * 16));

    weights.group_of_col[5] = 9;
    EXPECT_TRUE(refuses([&] { from_tensors("gptq", weights.gptq(1)); }, {"g_idx", "9 at index 5"}));
  }
}

TEST(Gptq, TakesAZeroedGroupIndexAsUnset) {
  IntegerWeights weights;
  const std::vector<float> expected = weights.values();
  std::ranges::fill(weights.group_of_col, 0);
  EXPECT_EQ(values_of(from_tensors("gptq", weights.gptq(1))), expected);
}

TEST(Gptq, InfersAGroupSizeOnlyWhereTheShapesLeaveOne) {
  IntegerWeights weights{4, 32, 192, 2};
  for (std::int32_t k = 0; k < 192; ++k) weights.group_of_col[k] = k / 128;
  NamedTensors tensors = weights.gptq(1);
  tensors.erase("g_idx");
  EXPECT_TRUE(refuses([&] { from_tensors("gptq", tensors); }, {"group_size"}));
  EXPECT_TRUE(refuses([&] { from_tensors("gptq", tensors, {{"group_size", 64}}); },
                      {"scales", "expected 3"}));
  EXPECT_EQ(values_of(from_tensors("gptq", tensors, {{"group_size", 128}})), weights.values());
}

TEST(MatMulNBits, HonoursAPaddedLastBlockAndAGroupIndex) {
  IntegerWeights weights{4, 2, 44, 3};
  std::vector<std::uint32_t> codes(2 * 6, 0);
  std::vector<std::uint32_t> zeros(1, 0);
  std::vector<float> scales;
  for (std::int64_t n = 0; n < 2; ++n) {
    for (std::int64_t k = 0; k < 48; ++k)
      put_field(&codes[6 * n], 1, 4, k, k < 44 ? weights.code(n, k) : 15);
    for (std::int64_t g = 0; g < 3; ++g) {
      put_field(zeros.data(), 1, 4, (4 * n) + g, weights.zero(n, g));
      scales.push_back(IntegerWeights::scale(n, g));
    }
  }
  NamedTensors tensors = {{"B", {codes.data(), u8, {2, 3, 8}}},
                          {"scales", {scales.data(), f32, {6}}},
                          {"zero_points", {zeros.data(), u8, {4}}}};
  NamedNumbers numbers = {{"K", 44}, {"N", 2}, {"block_size", 16}};
  for (std::int32_t k = 0; k < 44; ++k) weights.group_of_col[k] = k / 16;
  const QuantizedMatrix matrix = from_tensors("matmul_nbits", tensors, numbers);
  EXPECT_EQ(values_of(matrix), weights.values());
  EXPECT_EQ(matrix.planes().codes[22], 0);

  for (std::int32_t k = 0; k < 44; ++k) weights.group_of_col[k] = k % 3;
  tensors["g_idx"] = {weights.group_of_col.data(), i32, {44}};
  EXPECT_EQ(values_of(from_tensors("matmul_nbits", tensors, numbers)), weights.values());

  numbers["weight_prepacked"] = 1;
  EXPECT_TRUE(refuses([&] { from_tensors("matmul_nbits", tensors, numbers); }, {"weight_prepacked"},
                      ErrorKind::unsupported));
}

TEST(PackQuantized, FollowsItsGroupIndexUnlessThatIsUnset) {
  IntegerWeights weights{5, 7};
  constexpr std::int64_t kWords = 15;
  std::vector<std::uint32_t> codes(7 * kWords);
  std::vector<std::uint32_t> zeros(6);
  std::vector<float> scales;
  for (std::int64_t n = 0; n < 7; ++n) {
    for (std::int64_t k = 0; k < 96; ++k)
      put_field(&codes[n * kWords], 1, 5, k, weights.code(n, k));
    for (std::int64_t g = 0; g < 3; ++g) {
      put_field(&zeros[g], 3, 5, n, weights.zero(n, g));
      scales.push_back(IntegerWeights::scale(n, g));
    }
  }
  const std::vector<std::int64_t> shape = {7, 96};
  const auto imported = [&](const std::vector<std::int32_t>& g_idx) {
    return values_of(from_tensors("pack-quantized",
                                  {{"weight_packed", {codes.data(), i32, {7, kWords}}},
                                   {"weight_scale", {scales.data(), f32, {7, 3}}},
                                   {"weight_zero_point", {zeros.data(), i32, {2, 3}}},
                                   {"weight_shape", {shape.data(), i64, {2}}},
                                   {"weight_g_idx", {g_idx.data(), i32, {96}}}},
                                  {{"bits", 5}}));
  };
  EXPECT_EQ(imported(std::vector<std::int32_t>(96, -1)), weights.values());
  std::ranges::shuffle(weights.group_of_col, std::mt19937(1));
  EXPECT_EQ(imported(weights.group_of_col), weights.values());
}

TEST(Mxfp6, TakesCodesPackedOrOneInEachByte) {
  std::vector<std::uint8_t> bytes(64);
  std::ranges::iota(bytes, 0);
  std::vector<std::uint32_t> packed(12);
  for (const std::uint8_t code : bytes) put_field(packed.data(), 1, 6, code, code);
  const std::vector<std::uint8_t> scales = {127, 120};
  const auto imported = [&](const TensorView& codes) {
    return from_tensors("mxfp6", {{"codes", codes}, {"scales", {scales.data(), e8m0, {1, 2}}}});
  };
  EXPECT_TRUE(imported({packed.data(), u8, {1, 48}}) == imported({bytes.data(), u8, {1, 64}}));
  bytes[3] = 64;
  EXPECT_TRUE(refuses([&] { imported({bytes.data(), u8, {1, 64}}); }, {"codes", "6-bit"}));
}

TEST(Nvfp4, TakesAGlobalScaleInEitherRoleOrForEachRow) {
  const std::vector<std::uint8_t> codes(16, 0x77);
  const std::vector<std::uint8_t> scales = {0x7E, 0x01};
  const std::vector<float> factors = {1, 2};
  NamedTensors tensors = {{"codes", {codes.data(), u8, {2, 8}}},
                          {"scales", {scales.data(), e4m3, {2, 1}}}};
  EXPECT_EQ(values_of(from_tensors("nvfp4", tensors, {{"global_scale", 0.5}}))[0], 1344);
  EXPECT_EQ(values_of(from_tensors("nvfp4", tensors, {{"global_divisor", 3}}))[0], 896);
  EXPECT_TRUE(refuses([&] { from_tensors("nvfp4", tensors, {{"global_divisor", 0}}); },
                      {"global scale is 0"}));
  tensors["global_scale"] = {factors.data(), f32, {2}};
  EXPECT_EQ(values_of(from_tensors("nvfp4", tensors))[16], 12 * 0x1p-9);
}

TEST(FromTensors, NamesWhatIsWrong) {
  IntegerWeights weights;
  const auto import = [&](const char* name, const TensorView& tensor) {
    return [&weights, name, tensor] {
      NamedTensors tensors = weights.gptq(1);
      tensors[name] = tensor;
      from_tensors("gptq", tensors, {{"bits", 4}});
    };
  };
  const std::vector<float> any(4096);
  EXPECT_TRUE(refuses([] { from_tensors("exl2", {}); }, {"exl2", "gptq"}));
  EXPECT_TRUE(refuses([] { from_tensors("awq", {}); }, {"'qweight' is missing"}));
  EXPECT_TRUE(refuses(import("zeros", {}), {"no argument 'zeros'", "qzeros"}));
  EXPECT_TRUE(
      refuses(import("scales", {any.data(), f32, {3, 128}}), {"scales", "[3,128]", "[3,160]"}));
  EXPECT_TRUE(refuses(import("scales", {any.data(), i32, {3, 160}}), {"scales", "i32", "f16"}));
  EXPECT_TRUE(refuses(import("scales", {nullptr, f32, {3, 160}}), {"scales", "null"}));
  EXPECT_TRUE(refuses(import("g_idx", {any.data(), i32, {64}}), {"qweight", "g_idx"}));
  EXPECT_TRUE(refuses(import("qweight", {any.data(), i32, {-1, 160}}), {"qweight", "[-1,160]"}));
  EXPECT_TRUE(refuses(import("qweight", {any.data(), i32, {1LL << 40, 1LL << 40}}), {"2^48"}));
}

}  // namespace
}  // namespace nybble::test
