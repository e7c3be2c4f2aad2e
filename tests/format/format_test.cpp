// The canonical form: names, small floats, the formula and the reference.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "format/code_stream.hpp"
#include "format/element.hpp"
#include "format/values.hpp"
#include "nybble/reference.hpp"
#include "support/families.hpp"

namespace nybble::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(Names, RoundTripForEveryValidFormat) {
  int valid = 0;
  for (const Family& family : all_families()) {
    for (int variant = 0; variant < 8 * 5 * 3; ++variant) {
      Format format = Format::parse(family.format);
      format.scale = static_cast<Scale>(variant % 8);
      format.offset = static_cast<Offset>(variant / 8 % 5);
      format.group = 16 * (variant / 40);
      try {
        format.validate();
      } catch (const Error&) {
        continue;
      }
      ASSERT_EQ(Format::parse(format.name()), format) << format.name();
      ++valid;
    }
  }
  EXPECT_GT(valid, 1000);
}

TEST(Names, AreReadInAnyCaseAndPrintedInTheirUsualForm) {
  for (const char* name : {"int4", "int4-g128-zp", "int8-g32", "nf4", "nvfp4", "mxfp6",
                           "mxfp6-e2m3", "mxfp8", "fp8", "fp8-block", "q4_0", "q4_k", "iq4_xs"}) {
    EXPECT_EQ(Format::parse(name).name(), name);
  }
  EXPECT_EQ(Format::parse("Q4_K"), Format::parse("q4_k"));
  EXPECT_EQ(Format::parse("INT4-G64"), (Format{Code::integer, 4, 64}));
}

TEST(Names, ThatMeanNothingAreRefused) {
  for (const char* name :
       {"", "int7", "int4-", "int4--zp", "int4-g", "int4-g12x", "int4g128", "fp4"}) {
    EXPECT_TRUE(refuses([&] { Format::parse(name); }, {"unknown format"})) << name;
  }
  EXPECT_TRUE(refuses([] { Format::parse("int4-g24"); }, {"24", "multiple of 16"}));
  EXPECT_TRUE(refuses([] { Format::parse("nf4-zp"); }, {"only integer"}));
}

struct SmallFloat {
  Minifloat type;
  float smallest;
  float largest;
};
constexpr std::array<SmallFloat, 6> kSmallFloats = {{{kE2M1, 0.5F, 6},
                                                     {kE2M3, 0.125F, 7.5F},
                                                     {kE3M2, 0.0625F, 28},
                                                     {kE4M3, 0x1p-9F, 448},
                                                     {kE5M2, 0x1p-16F, 57344},
                                                     {kF16, 0x1p-24F, 65504}}};

TEST(SmallFloats, EveryCodeIsOneStepAboveTheLast) {
  for (const auto& [type, smallest, largest] : kSmallFloats) {
    float value = 0;
    float step = smallest;
    for (unsigned code = 0; code <= type.largest_code(); ++code, value += step) {
      ASSERT_EQ(type.decode(code), value);
      ASSERT_EQ(type.decode(code | type.sign_bit()), -value);
      // The step doubles with each binade after the subnormals and the first.
      if (code >= (2U << type.mantissa_bits) && code % (1U << type.mantissa_bits) == 0) step *= 2;
    }
    EXPECT_EQ(type.decode(type.largest_code()), largest);
  }
  EXPECT_TRUE(std::isnan(kE4M3.decode(0x7F)) && std::isnan(kE4M3.decode(0xFF)));
  EXPECT_TRUE(kE5M2.decode(0xFC) == -kInfinity && std::isnan(kE5M2.decode(0x7D)));
  EXPECT_TRUE(decode_e8m0(0) == 0x1p-127F && decode_e8m0(127) == 1 && decode_e8m0(254) == 0x1p127F);
  EXPECT_TRUE(std::isnan(decode_e8m0(255)));
}

TEST(SmallFloats, RoundToNearestEvenAndSaturate) {
  for (const auto& [type, smallest, largest] : kSmallFloats) {
    for (unsigned code = 0; code < type.largest_code(); ++code) {
      const float half_way = (type.decode(code) + type.decode(code + 1)) / 2;
      ASSERT_EQ(type.encode_saturating(-type.decode(code)), code | type.sign_bit());
      ASSERT_EQ(type.encode_saturating(half_way), code + (code % 2));
      ASSERT_EQ(type.encode_saturating(std::nextafter(half_way, 0.0F)), code);
      ASSERT_EQ(type.encode_saturating(std::nextafter(half_way, kInfinity)), code + 1);
      ASSERT_EQ(type.nearest(half_way), type.decode(code + (code % 2)));
    }
    for (const float beyond : {largest, 2 * largest, 3e38F, kInfinity}) {
      EXPECT_EQ(type.encode_saturating(beyond), type.largest_code());
    }
  }
  EXPECT_TRUE(encode_f16(65519) == 0x7BFF && encode_f16(65520) == 0x7C00 &&
              encode_f16(-3e38F) == 0xFC00);
  EXPECT_TRUE(encode_bf16(1 + 0x1p-8F) == 0x3F80 && encode_bf16(1 + 0x3p-8F) == 0x3F82);
}

TEST(CodeStream, PutsLowBitsFirstAtEveryWidth) {
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    std::vector<std::uint8_t> codes(72);
    for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = ((i * 37) + 11) % (1U << bits);
    std::vector<std::uint8_t> stream(9 * bits);
    compress_codes(codes, bits, stream);
    for (int bit = 0; bit < 72 * bits; ++bit) {
      ASSERT_EQ((stream[bit / 8] >> (bit % 8)) & 1, (codes[bit / bits] >> (bit % bits)) & 1);
    }
    std::vector<std::uint8_t> back(codes.size());
    expand_codes(stream, bits, back);
    EXPECT_EQ(back, codes);
  }
}

/// The first weight of a row whose first code is `code`.
float first_weight(const char* format, std::uint8_t code,
                   const std::function<void(const MutablePlanes&)>& fill,
                   RowFactor factor = RowFactor::none) {
  const QuantizedMatrix matrix({Format::parse(format), 1, 32, factor},
                               [&](const MutablePlanes& planes) {
                                 planes.codes[0] = code;
                                 fill(planes);
                               });
  return values_of(matrix)[0];
}

TEST(Dequantize, GivesValuesWorkedOutByHand) {
  using P = const MutablePlanes&;
  EXPECT_EQ(first_weight("int4", 3, [](P p) { store<std::uint16_t>(p.scales.data(), 0, 0xC000); }),
            10);
  EXPECT_EQ(first_weight("int3-zp-f32", 7,
                         [](P p) {
                           store(p.scales.data(), 0, 0.5F);
                           p.offsets[0] = 2;
                         }),
            2.5);
  EXPECT_EQ(first_weight("int8-fzp-f32", 200,
                         [](P p) {
                           store(p.scales.data(), 0, 2.0F);
                           store(p.offsets.data(), 0, 0.25F);
                         }),
            399.5);
  // d = 0.5 and m = -2 in f16.
  EXPECT_EQ(first_weight("q4_1", 9,
                         [](P p) {
                           p.scales[1] = 0x38;
                           p.offsets[1] = 0xC0;
                         }),
            2.5);
  // d = 0.5, c = 3, m = 2 and u = 5.
  EXPECT_EQ(first_weight("q2_k", 2,
                         [](P p) {
                           p.scales[0] = 0x53;
                           p.block_scales[0] = 0x3800;
                           p.block_mins[0] = 0x4000;
                         }),
            -7);
  EXPECT_EQ(first_weight("q6_k", 33,
                         [](P p) {
                           p.scales[0] = 0xFD;
                           p.block_scales[0] = 0x4000;
                         }),
            -6);
  EXPECT_EQ(first_weight("mxfp4", 0xD, [](P p) { p.scales[0] = 125; }), -0.75);
  EXPECT_EQ(first_weight(
                "nvfp4", 7,
                [](P p) {
                  p.scales[0] = 0x7E;
                  p.row_factors[0] = 8;
                },
                RowFactor::divides),
            336);
  EXPECT_EQ(first_weight("table4-dq", 1,
                         [](P p) {
                           p.code_table[1] = 3;
                           p.scales[0] = 9;
                           p.nested_table[9] = 0.5F;
                           p.nested_scales[0] = 4;
                           p.nested_offset[0] = 1;
                         }),
            9);
}

TEST(Dequantize, SendsStoredColumnsWhereThePermutationSays) {
  const auto matrix = [](const std::vector<std::int32_t>& permutation) {
    return QuantizedMatrix({Format::parse("int8-f32"), 1, 3, RowFactor::none, 4},
                           [&](const MutablePlanes& planes) {
                             std::ranges::copy(std::array{129, 0, 130, 131}, planes.codes.begin());
                             store(planes.scales.data(), 0, 1.0F);
                             std::ranges::copy(permutation, planes.permutation.begin());
                           });
  };
  EXPECT_EQ(values_of(matrix({2, -1, 0, 1})), (std::vector<float>{2, 3, 1}));
  EXPECT_TRUE(refuses([&] { matrix({2, -1, 0, 0}); }, {"permutation[3]"}));
  EXPECT_TRUE(refuses([&] { matrix({-1, 2, 0, 1}); }, {"padding"}));
}

/// The reference's verdict on a product worked out here, after `spoil` has had its way with it.
double error_after(std::int64_t m, std::int64_t n,
                   const std::function<void(std::vector<float>&)>& spoil,
                   std::int64_t max_products = 1 << 28) {
  constexpr std::int64_t kCols = 32;
  const QuantizedMatrix b = random_matrix({Format::parse("int4-g16"), n, kCols}, 1);
  const std::vector<float> w = values_of(b);
  const std::vector<float> a = values_of(random_matrix({Format::parse("int8"), m, kCols}, 2));
  std::vector<float> d(m * n);
  for (std::int64_t i = 0; i < m * n; ++i) {
    d[i] = static_cast<float>(
        std::inner_product(&a[i / n * kCols], &a[i / n * kCols] + kCols, &w[i % n * kCols], 0.0));
  }
  spoil(d);
  return compare_with_reference({a.data(), DType::f32, m, kCols}, b, {d.data(), DType::f32, m, n},
                                {}, max_products);
}

TEST(Reference, PassesARightProductAndCatchesWrongOnes) {
  using D = std::vector<float>&;
  const double bound = error_bound(DType::f32, DType::f32, Precision::exact);
  for (const std::int64_t m : {1, 40}) {
    EXPECT_LT(error_after(m, 50, [](D) {}), bound / 10);
    EXPECT_GT(error_after(m, 50, [](D d) { d[7] = 0; }), bound);
    EXPECT_GT(error_after(m, 50, [](D d) { std::swap(d[1], d[2]); }), bound);
    EXPECT_GT(error_after(m, 50,
                          [](D d) {
                            for (float& x : d) x *= 1.001F;
                          }),
              bound);
    EXPECT_GT(error_after(m, 50, [](D d) { d[3] = std::nanf(""); }), 1);
    EXPECT_GT(error_after(m, 50, [](D d) { d[3] = kInfinity; }), 1);
  }
  // A sample still has both corners.
  EXPECT_GT(error_after(100, 100, [](D d) { d.back() += 1; }, 1), bound);
  EXPECT_GT(error_after(100, 100, [](D d) { d.front() += 1; }, 1), bound);
}

}  // namespace
}  // namespace nybble::test
