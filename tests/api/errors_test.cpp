// Bad input gets an error that names the cause.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "format/values.hpp"
#include "nybble/device_group.hpp"
#include "nybble/error.hpp"
#include "nybble/experts.hpp"
#include "nybble/matmul.hpp"
#include "nybble/reference.hpp"

namespace nybble {
namespace {

testing::AssertionResult refused(const std::function<void()>& call, std::string_view cause,
                                 ErrorKind kind = ErrorKind::invalid_argument) {
  return test::refuses(call, {std::string(cause)}, kind);
}

/// A valid problem of [3,64] by [8,64], for a test to spoil.
class Refusal : public testing::Test {
 protected:
  static constexpr float kUntouched = 7;

  /// Also expects that nothing was computed.
  testing::AssertionResult refuses(const Problem& spoilt, std::string_view cause,
                                   const Options& options = {}) {
    const std::vector<Problem> group = {valid, spoilt};
    testing::AssertionResult result = refused([&] { matmul(group, options); }, cause);
    EXPECT_EQ(std::ranges::count(y, kUntouched), std::ssize(y));
    return result;
  }
  testing::AssertionResult refuses_a(MatrixView a, std::string_view cause) {
    return refuses({a, &b, valid.d}, cause);
  }
  testing::AssertionResult refuses_d(MutableMatrixView d, std::string_view cause) {
    return refuses({valid.a, &b, d}, cause);
  }
  testing::AssertionResult refuses_epilogue(const Epilogue& epilogue, std::string_view cause) {
    return refuses({valid.a, &b, valid.d, epilogue}, cause);
  }

  const MatrixSpec spec = {Format::parse("int4-g32"), 8, 64};
  const QuantizedMatrix weights = random_matrix(spec, 1);
  const PackedMatrix b = pack(weights);
  std::vector<float> x = std::vector<float>(256, 1);
  std::vector<float> y = std::vector<float>(32, kUntouched);
  const Problem valid = {{x.data(), DType::f32, 3, 64}, &b, {y.data(), DType::f32, 3, 8}};
};

TEST_F(Refusal, ShapesThatDoNotFit) {
  EXPECT_TRUE(refuses({valid.a, nullptr, valid.d}, "B is null"));
  EXPECT_TRUE(refuses_a({x.data(), DType::f32, 3, 48}, "A is [3,48] and B is [8,64]"));
  EXPECT_TRUE(refuses_a({x.data(), DType::f32, -1, 64}, "A has -1 rows"));
  EXPECT_TRUE(refuses_d({y.data(), DType::f32, 2, 8}, "D is [2,8]; expected [M,N] = [3,8]"));
  EXPECT_TRUE(refuses_epilogue({.gated = true}, "D is [3,8]; expected [M,N/2] = [3,4]"));
  EXPECT_TRUE(refuses_epilogue({.beta = 1}, "C, which beta scales, is [0,0]"));
  EXPECT_TRUE(refuses_epilogue({.bias = {x.data(), DType::f32, 7}}, "the bias has 7 elements"));

  const PackedMatrix odd = pack(random_matrix({spec.format, 7, 64}, 1));
  EXPECT_TRUE(refuses({valid.a, &odd, valid.d, {.gated = true}}, "B has 7 rows"));
}

TEST_F(Refusal, PointersThatAreNullOrMisaligned) {
  const char* odd = reinterpret_cast<const char*>(x.data()) + 2;
  EXPECT_TRUE(refuses_a({nullptr, DType::f32, 3, 64}, "A is null"));
  EXPECT_TRUE(refuses_d({nullptr, DType::f32, 3, 8}, "D is null"));
  EXPECT_TRUE(refuses_a({odd, DType::f32, 3, 64}, "aligned to its 4-byte elements"));
  EXPECT_TRUE(refuses_epilogue({.beta = 1, .c = {nullptr, DType::f32, 3, 8}}, "C is null"));
  EXPECT_TRUE(refuses_epilogue({.bias = {nullptr, DType::f32, 8}}, "the bias is null"));
}

TEST_F(Refusal, StridesThatCannotBe) {
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max() / 2;
  EXPECT_TRUE(refuses_a({x.data(), DType::f32, 3, 64, -64}, "A has a row stride of -64"));
  EXPECT_TRUE(refuses_a({x.data(), DType::f32, 3, 64, kHuge}, "within the address space"));
  EXPECT_TRUE(refuses_d({y.data(), DType::f32, 3, 8, 7}, "D has a row stride of 7"));
}

TEST_F(Refusal, OperandsThatOverlapD) {
  EXPECT_TRUE(refuses_d({&x[191], DType::f32, 3, 8}, "A and D overlap"));
  EXPECT_TRUE(refuses_epilogue({.beta = 1, .c = {&y[1], DType::f32, 3, 8}}, "C and D overlap"));
  EXPECT_TRUE(refuses_epilogue({.beta = 1, .c = {y.data(), DType::f16, 3, 8}}, "C and D overlap"));
  EXPECT_TRUE(
      refuses_epilogue({.beta = 1, .c = {y.data(), DType::f32, 3, 8, 0}}, "C and D overlap"));
}

TEST_F(Refusal, SparesColumnRangesOfOneArray) {
  const MatrixView a = {x.data(), DType::f32, 3, 64, 72};
  const MutableMatrixView d = {&x[64], DType::f32, 3, 8, 72};
  matmul({a, &b, d});
  EXPECT_LT(compare_with_reference(a, weights, d), 1e-5);
  EXPECT_TRUE(refuses({a, &b, {&x[65], DType::f32, 3, 8, 72}}, "A and D overlap"));
}

TEST_F(Refusal, AWorkspaceThatIsTooSmall) {
  std::vector<std::byte> memory(workspace_size(valid) - 1);
  EXPECT_TRUE(refuses(valid, "as workspace_size says", {.workspace = memory}));
}

TEST_F(Refusal, MemoryThatCannotHoldAPackedMatrix) {
  const Buffer buffer(Device{}, b.size() + 1);
  const std::span memory(static_cast<std::byte*>(buffer.data()), buffer.size());
  const auto into = [&](std::span<std::byte> part) {
    return [this, part] { pack_into(weights, Device{}, part); };
  };
  EXPECT_TRUE(refused(into({}), "memory is null"));
  EXPECT_TRUE(refused(into(memory.first(b.size() - 1)), std::to_string(b.size())));
  EXPECT_TRUE(refused(into(memory.subspan(1)), "aligned to 64 bytes"));
}

TEST_F(Refusal, SpecsThatCannotBe) {
  const auto sized = [](const MatrixSpec& bad) { return [bad] { packed_size(bad, Device{}); }; };
  EXPECT_TRUE(refused(sized({spec.format, 0, 64}), "shape is [0,64]"));
  EXPECT_TRUE(refused(sized({spec.format, 8, kMaxDimension + 1}), "[8,1073741825]"));
  EXPECT_TRUE(refused(sized({spec.format, 8, 64, RowFactor::none, 63}), "permutation has 63"));
  EXPECT_TRUE(refused(sized({{.bits = 7}, 8, 64}), "7-bit"));
  EXPECT_TRUE(refused(sized({{.group = 24}, 8, 64}), "group size is 24"));
}

TEST_F(Refusal, NamesThatAreUnknown) {
  EXPECT_TRUE(refused([] { Format::parse("int4-x"); }, "unknown format 'int4-x'"));
  EXPECT_TRUE(refused([] { parse_dtype("f64"); }, "unknown type 'f64'"));
  for (const char* name : {"gpu", "cuda:", "cuda:-1", "cuda:1x", ""}) {
    EXPECT_TRUE(refused([name] { Device::parse(name); }, "unknown device")) << name;
  }
}

TEST_F(Refusal, DevicesThatAreAbsent) {
  for (const char* name : {"cuda:99", "cpu:1", "xe:99"}) {
    EXPECT_TRUE(refused([&] { pack(weights, Device::parse(name)); }, name, ErrorKind::no_device));
  }
}

TEST_F(Refusal, RequestsBeyondTheMachine) {
  EXPECT_TRUE(refused([] { set_num_threads(-2); }, "thread count is -2"));
  EXPECT_TRUE(refused([] { Buffer(Device{}, std::numeric_limits<std::size_t>::max()); },
                      "cannot allocate", ErrorKind::out_of_memory));
}

TEST_F(Refusal, BlockScaledOperands) {
  std::vector<std::uint8_t> bytes(1024);
  const MutableScaledView a = {Format::parse("nvfp4"), bytes.data(), &bytes[512], 3, 64};
  const auto with_a = [&](const auto& spoil) {
    Problem problem = {.b = &b, .d = valid.d, .scaled_a = a};
    spoil(problem.scaled_a.value());
    return problem;
  };
  EXPECT_TRUE(refuses(with_a([](ScaledView& view) { view.format = {}; }),
                      "A is int4; expected small-float"));
  EXPECT_TRUE(refuses(with_a([](ScaledView& view) { view.cols = 32; }), "expected the same K"));
  EXPECT_TRUE(refuses(with_a([](ScaledView& view) { view.scales = nullptr; }), "the scales of A"));
  EXPECT_TRUE(
      refuses(with_a([](ScaledView& view) { view.global.value = -1; }), "global scale of A is -1"));
  EXPECT_TRUE(refuses(with_a([](ScaledView& view) { view.device.kind = DeviceKind::cuda; }),
                      "A is on cuda:0"));
  EXPECT_TRUE(
      refuses(with_a([this](ScaledView& view) { view.scales = y.data(); }), "A and D overlap"));
  EXPECT_TRUE(refuses({.a = valid.a, .b = &b, .d = valid.d, .scaled_a = a}, "both as floats and"));
  EXPECT_TRUE(refuses({.a = valid.a, .b = &b, .d = valid.d, .scaled_b = a}, "both packed and"));
  EXPECT_TRUE(
      refuses({.b = &b, .d = valid.d, .norm = RmsNorm{}, .scaled_a = a}, "needs an A of floats"));
  MutableScaledView d = {Format::parse("fp8-block"), bytes.data(), &bytes[512], 3, 8};
  EXPECT_TRUE(refuses({.a = valid.a, .b = &b, .scaled_d = d}, "span 128 rows"));
  d.format = Format::parse("fp8");
  d.layout = ScaleLayout::swizzled;
  EXPECT_TRUE(refuses({.a = valid.a, .b = &b, .scaled_d = d}, "fp8 with swizzled scales"));
  EXPECT_TRUE(
      refused([&] { quantize_into(valid.a, a, ScaleRule::least_error); }, "cutlass or torchao"));
  EXPECT_TRUE(refused([&] { quantize_into(valid.d, a); }, "the result is [3,64]"));
}

TEST_F(Refusal, NormsGatesAndGroups) {
  EXPECT_TRUE(refuses({valid.a, &b, valid.d, {}, nullptr, RmsNorm{{x.data(), DType::f32, 8}}},
                      "has 8 elements"));
  EXPECT_TRUE(
      refuses_epilogue({.activation = Activation::clamped_swiglu}, "needs a gated product"));
  EXPECT_TRUE(
      refused([&] { matmul(DeviceGroup{nullptr, 2, valid, 3, 8, 64}); }, "members is null"));
  EXPECT_TRUE(refused([&] { matmul(DeviceGroup{nullptr, 2, valid}); },
                      "largest M, N and K are 0, 0 and 0"));
}

TEST_F(Refusal, Experts) {
  const PackedExperts experts = pack(std::vector{weights, weights});
  std::vector<std::int32_t> integers = {0, 2, 9, 0, 1, 2};
  const ExpertOrder order = {3, 1, 2, integers.data(), &integers[3], &integers[3]};
  EXPECT_TRUE(refused([&] { matmul(ExpertProblem{valid.a, &experts, valid.d, order}); },
                      "not one that sort_by_expert wrote"));
  EXPECT_TRUE(refused([&] { matmul(ExpertProblem{valid.a, &experts, valid.d, {3, 2, 2}, true}); },
                      "expected [slots,N] = [6,8]"));
  EXPECT_TRUE(refused(
      [&] {
        run({.x = valid.a,
             .routing = {3, 1},
             .weights = {},
             .gate_up = &experts,
             .down = &experts,
             .y = valid.d});
      },
      "with K = 4"));
  EXPECT_TRUE(refused([&] { PackedExperts(spec, 3, {}, {experts.data(), 2 * experts.stride()}); },
                      "at least 3 times"));
  EXPECT_EQ(std::ranges::count(y, kUntouched), std::ssize(y));
}

TEST_F(Refusal, AnExpertLayerBeforeAnyOfItsStages) {
  const PackedExperts up = pack(std::vector{weights});
  const PackedExperts down = pack(std::vector{random_matrix({spec.format, 8, 4}, 2)});
  const std::vector<std::int32_t> ids(3);
  const MixtureOfExperts layer = {
      valid.a, {3, 1, ids.data()}, {x.data(), DType::f32, 3, 1}, &up, &down, valid.d};
  const std::vector unused(workspace_size(layer), std::byte{7});
  const auto refuses_layer = [&](void (*spoil)(MixtureOfExperts&), std::string_view cause) {
    MixtureOfExperts spoilt = layer;
    spoil(spoilt);
    std::vector<std::byte> workspace = unused;
    testing::AssertionResult result =
        refused([&] { run(spoilt, {.workspace = workspace}); }, cause);
    EXPECT_TRUE(workspace == unused) << cause;
    return result;
  };
  EXPECT_TRUE(refuses_layer([](auto& bad) { bad.y.cols = 7; }, "y is [3,7]"));
  EXPECT_TRUE(refuses_layer([](auto& bad) { bad.weights.data = nullptr; }, "weights is null"));
  EXPECT_TRUE(refuses_layer([](auto& bad) { bad.x.data = nullptr; }, "A is null"));
  EXPECT_TRUE(refuses_layer([](auto& bad) { bad.down_bias = {nullptr, DType::f32, 1, 8}; },
                            "the bias is null"));
}

}  // namespace
}  // namespace nybble
