// The C API, held against the C++ API that it wraps.

#include <gtest/gtest.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <memory>
#include <thread>
#include <vector>

#include "nybble/nybble.h"
#include "nybble/nybble.hpp"
#include "support/operand.hpp"

namespace nybble::test {
namespace {

using Quantized = std::unique_ptr<nybble_quantized, decltype(&nybble_quantized_free)>;
using Packed = std::unique_ptr<nybble_packed, decltype(&nybble_packed_free)>;

constexpr std::int64_t kM = 3;
constexpr std::int64_t kN = 512;
constexpr std::int64_t kK = 1024;

testing::AssertionResult ok(nybble_status status) {
  return testing::AssertionResult(status == NYBBLE_OK) << nybble_last_error();
}

testing::AssertionResult fails(nybble_status status, std::string_view cause,
                               nybble_status expected = NYBBLE_INVALID_ARGUMENT) {
  const std::string message = nybble_last_error();
  return testing::AssertionResult(status == expected && message.contains(cause))
         << "status " << status << ": " << message;
}

/// Calls a function whose last parameter receives a handle, and owns that.
template <class Function, class... Arguments>
Quantized quantized_by(Function function, Arguments... arguments) {
  nybble_quantized* handle = nullptr;
  EXPECT_TRUE(ok(function(arguments..., &handle)));
  return {handle, nybble_quantized_free};
}

template <class Function, class... Arguments>
Packed packed_by(Function function, Arguments... arguments) {
  nybble_packed* handle = nullptr;
  EXPECT_TRUE(ok(function(arguments..., &handle)));
  return {handle, nybble_packed_free};
}

std::vector<float> weights_of(const Quantized& matrix) {
  nybble_spec spec{};
  EXPECT_TRUE(ok(nybble_quantized_spec(matrix.get(), &spec)));
  std::vector<float> weights(spec.rows * spec.cols);
  EXPECT_TRUE(ok(nybble_dequantize(matrix.get(), weights.data(), weights.size(), nullptr)));
  return weights;
}

std::vector<float> weights_of(const QuantizedMatrix& matrix) {
  std::vector<float> weights(matrix.rows() * matrix.cols());
  matrix.dequantize(weights);
  return weights;
}

class CApi : public testing::Test {
 protected:
  nybble_problem problem_into(std::vector<float>& result) const {
    nybble_problem problem = nybble_default_problem();
    problem.a = {x.data(), NYBBLE_F32, kM, kK, kK};
    problem.b = packed.get();
    problem.d = {result.data(), NYBBLE_F32, kM, kN, kN};
    return problem;
  }

  const std::vector<float> w = gaussian(kN * kK, 1);
  const std::vector<float> x = gaussian(kM * kK, 2);
  std::vector<float> y = std::vector<float>(kM * kN);
  const nybble_matrix source = {w.data(), NYBBLE_F32, kN, kK, kK};
  const MatrixView source_view = {w.data(), DType::f32, kN, kK};
  const QuantizedMatrix reference = quantize(source_view, Format::parse("nvfp4"));
  const Quantized quantized = quantized_by(nybble_quantize, &source, "nvfp4", nullptr);
  const Packed packed = packed_by(nybble_pack, quantized.get(), "cpu", nullptr);
};

TEST_F(CApi, DescribesTheMachine) {
  std::size_t count = 0;
  nybble_device_info first{};
  ASSERT_TRUE(ok(nybble_devices(nullptr, 0, &count)));
  EXPECT_EQ(count, devices().size());
  ASSERT_TRUE(ok(nybble_devices(&first, 1, &count)));
  EXPECT_STREQ(first.name, "cpu");
  EXPECT_EQ(first.path, device_info({}).path);
  EXPECT_EQ(nybble_version(), build_info().version);

  ASSERT_TRUE(ok(nybble_set_num_threads(3)));
  EXPECT_EQ(nybble_num_threads(), 3);
  set_num_threads(0);
}

TEST_F(CApi, QuantizesWithOptions) {
  nybble_quantize_options options = nybble_default_quantize_options();
  options.scale_rule = NYBBLE_SCALE_NO_CLIPPING;
  options.global_scale = 0.01F;
  EXPECT_TRUE(weights_of(quantized) == weights_of(reference));
  EXPECT_TRUE(
      weights_of(quantized_by(nybble_quantize, &source, "nvfp4", &options)) ==
      weights_of(quantize(source_view, reference.format(), {ScaleRule::no_clipping, 0.01F})));
}

TEST_F(CApi, ImportsRawTensors) {
  const std::vector<std::uint8_t> codes(8, 0x22);  // Ones.
  const std::uint8_t two = 0x40;
  const std::array<nybble_tensor, 2> tensors = {
      {{"codes", codes.data(), NYBBLE_U8, 2, {1, 8}}, {"scales", &two, NYBBLE_E4M3, 2, {1, 1}}}};
  const std::array<nybble_number, 2> numbers = {{{"global_scale", 3}, {"global_scale", 4}}};
  EXPECT_EQ(weights_of(quantized_by(nybble_from_tensors, "nvfp4", tensors.data(), 2, numbers.data(),
                                    1, nullptr)),
            std::vector<float>(16, 6));

  nybble_quantized* none = nullptr;
  EXPECT_TRUE(
      fails(nybble_from_tensors("nvfp4", tensors.data(), 2, numbers.data(), 2, nullptr, &none),
            "'global_scale' is given twice"));
}

TEST_F(CApi, SlicesAndJoins) {
  const Quantized top = quantized_by(nybble_slice_rows, quantized.get(), 0, kN / 2, nullptr);
  const Quantized bottom = quantized_by(nybble_slice_rows, quantized.get(), kN / 2, kN, nullptr);
  const std::array parts = {top.get(), bottom.get()};
  EXPECT_TRUE(weights_of(quantized_by(nybble_concatenate, parts.data(), 2, nullptr)) ==
              weights_of(reference));
  EXPECT_TRUE(
      weights_of(quantized_by(nybble_interleave, top.get(), bottom.get(), nullptr)) ==
      weights_of(interleave(slice_rows(reference, 0, kN / 2), slice_rows(reference, kN / 2, kN))));
  EXPECT_TRUE(weights_of(quantized_by(nybble_slice_cols, quantized.get(), 16, 80, nullptr)) ==
              weights_of(slice_cols(reference, 16, 80)));
}

TEST_F(CApi, PacksIntoTheCallersMemoryAndViewsACopy) {
  nybble_spec spec{};
  std::size_t size = 0;
  nybble_buffer* buffer = nullptr;
  ASSERT_TRUE(ok(nybble_packed_spec(packed.get(), &spec)));
  ASSERT_TRUE(ok(nybble_packed_size(&spec, "cpu", &size)));
  ASSERT_TRUE(ok(nybble_allocate("cpu", 2 * size, &buffer)));
  auto* first = static_cast<std::byte*>(nybble_buffer_data(buffer));

  packed_by(nybble_pack_into, quantized.get(), "cpu", first, size, nullptr);
  EXPECT_TRUE(ok(nybble_copy("cpu", first + size, first, size, nullptr)));
  EXPECT_TRUE(ok(nybble_synchronize("cpu", nullptr)));
  const Packed view = packed_by(nybble_packed_view, &spec, "cpu", first + size, size);
  EXPECT_TRUE(weights_of(quantized_by(nybble_unpack, view.get(), nullptr)) ==
              weights_of(reference));
  nybble_buffer_free(buffer);
}

TEST_F(CApi, PassesOnTheWholeEpilogue) {
  const float device_alpha = 0.5F;
  const std::int32_t rows = kM - 1;
  const std::vector<float> c = gaussian(kN, 3);
  const std::vector<float> bias = gaussian(kN, 4);
  nybble_problem problem = problem_into(y);
  problem.d.cols = kN / 2;
  problem.alpha = 0.25F;
  problem.beta = 2;
  problem.device_alpha = &device_alpha;
  problem.c = {c.data(), NYBBLE_F32, kM, kN, 0};
  problem.bias = {bias.data(), NYBBLE_F32, kN};
  problem.activation = NYBBLE_SILU;
  problem.gated = 1;
  problem.device_rows = &rows;
  ASSERT_TRUE(ok(nybble_matmul(&problem, 1, nullptr)));

  const Epilogue epilogue = {.alpha = 0.125F,
                             .beta = 2,
                             .c = {c.data(), DType::f32, rows, kN, 0},
                             .bias = {bias.data(), DType::f32, kN},
                             .activation = Activation::silu,
                             .gated = true};
  const double error = compare_with_reference({x.data(), DType::f32, rows, kK}, reference,
                                              {y.data(), DType::f32, rows, kN / 2, kN}, epilogue);
  EXPECT_LT(error, 1e-5);
  EXPECT_EQ(y[rows * kN], 0);
}

TEST_F(CApi, RunsAGroupInTheCallersWorkspaceAndThreads) {
  int tasks_run = 0;
  const nybble_thread_pool pool = {&tasks_run, 4,
                                   [](void* self, int count, nybble_task task, void* argument) {
                                     *static_cast<int*>(self) += count;
                                     for (int i = 0; i < count; ++i) task(argument, i);
                                   }};
  std::vector<float> second(y.size());
  const std::array group = {problem_into(y), problem_into(second)};
  nybble_options options = nybble_default_options();
  options.precision = NYBBLE_FAST;
  options.context.pool = &pool;
  ASSERT_TRUE(ok(nybble_workspace_size(group.data(), 2, &options, &options.workspace_size)));
  std::vector<std::byte> workspace(options.workspace_size);
  options.workspace = workspace.data();
  ASSERT_TRUE(ok(nybble_matmul(group.data(), 2, &options)));
  EXPECT_GT(tasks_run, 1);
  EXPECT_TRUE(y == second);

  const PackedMatrix b = pack(reference);
  const Problem same = {{x.data(), DType::f32, kM, kK}, &b, {second.data(), DType::f32, kM, kN}};
  matmul(same, {.precision = Precision::fast});
  EXPECT_TRUE(y == second);
  std::array<char, 128> name{};
  ASSERT_TRUE(ok(nybble_kernel_name(group.data(), 1, &options, name.data(), name.size())));
  EXPECT_EQ(name.data(), kernel_name(same, {.precision = Precision::fast}));
  ASSERT_TRUE(ok(nybble_kernel_name(group.data(), group.size(), &options, name.data(), 4)));
  EXPECT_STREQ(name.data(), "cpu");
}

/// One fp8 layer of [1,16] whose weights are all 2, with a bias of 5.
std::string write_checkpoint() {
  const std::filesystem::path folder = std::filesystem::path(NYBBLE_TEST_FOLDER) / "checkpoint";
  std::filesystem::create_directories(folder);
  std::ofstream(folder / "config.json") << R"({"quantization_config": {"quant_method": "fp8"}})";
  const std::string header =
      R"({"proj.weight_scale": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
          "proj.bias": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
          "proj.weight": {"dtype": "F8_E4M3", "shape": [1, 16], "data_offsets": [8, 24]}})";
  const std::uint64_t length = header.size();
  const std::array<float, 2> scale_and_bias = {2, 5};
  std::ofstream file(folder / "model.safetensors", std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof length) << header;
  file.write(reinterpret_cast<const char*>(scale_and_bias.data()), sizeof scale_and_bias);
  file << std::string(16, 0x38);
  return folder.string();
}

TEST_F(CApi, ReadsACheckpoint) {
  nybble_checkpoint* checkpoint = nullptr;
  ASSERT_TRUE(ok(nybble_checkpoint_open(write_checkpoint().c_str(), &checkpoint)));
  ASSERT_EQ(nybble_checkpoint_layer_count(checkpoint), 1U);
  nybble_layer_info layer{};
  EXPECT_TRUE(fails(nybble_checkpoint_layer(checkpoint, 1, &layer), "index is 1"));
  ASSERT_TRUE(ok(nybble_checkpoint_layer(checkpoint, 0, &layer)));
  EXPECT_STREQ(layer.name, "proj");
  EXPECT_EQ(layer.kind, NYBBLE_LAYER_QUANTIZED);
  EXPECT_EQ(layer.cols, 16);

  nybble_vector bias{};
  nybble_tensor tensor{};
  ASSERT_TRUE(ok(nybble_checkpoint_bias(checkpoint, "proj", NYBBLE_NO_EXPERT, &bias)));
  float value = 0;
  copy({}, &value, bias.data, sizeof value);
  EXPECT_EQ(value, 5);
  ASSERT_TRUE(ok(nybble_checkpoint_tensor(checkpoint, "proj.weight", &tensor)));
  EXPECT_EQ(tensor.type, NYBBLE_E4M3);
  EXPECT_EQ(tensor.shape[tensor.rank - 1], 16);

  const Quantized loaded =
      quantized_by(nybble_checkpoint_load, checkpoint, "proj", NYBBLE_NO_EXPERT, nullptr);
  nybble_checkpoint_free(checkpoint);
  EXPECT_EQ(weights_of(loaded), std::vector<float>(16, 2));
}

TEST_F(CApi, ReportsEachKindOfErrorAndLeavesTheResultAlone) {
  nybble_packed* result = packed.get();
  nybble_checkpoint* checkpoint = nullptr;
  nybble_buffer* buffer = nullptr;
  EXPECT_TRUE(fails(nybble_pack(quantized.get(), "cuda:99", nullptr, &result), "cuda:99",
                    NYBBLE_NO_DEVICE));
  EXPECT_TRUE(fails(nybble_checkpoint_open(NYBBLE_TEST_FOLDER "/absent.gguf", &checkpoint),
                    "absent.gguf", NYBBLE_BAD_FILE));
  EXPECT_TRUE(fails(nybble_allocate("cpu", SIZE_MAX, &buffer), "allocate", NYBBLE_OUT_OF_MEMORY));
  EXPECT_TRUE(fails(nybble_pack(nullptr, "cpu", nullptr, &result), "quantized matrix is null"));
  EXPECT_TRUE(fails(nybble_pack(quantized.get(), nullptr, nullptr, &result), "device is null"));
  EXPECT_TRUE(fails(nybble_pack(quantized.get(), "cpu", nullptr, nullptr), "result is null"));
  EXPECT_EQ(result, packed.get());
}

TEST_F(CApi, RefusesDescriptorsThatAreNotFilledIn) {
  const auto with = [&](auto nybble_problem::* field, auto value) {
    nybble_problem problem = problem_into(y);
    problem.*field = value;
    return nybble_matmul(&problem, 1, nullptr);
  };
  EXPECT_TRUE(fails(with(&nybble_problem::struct_size, 0), "nybble_default_problem()"));
  EXPECT_TRUE(fails(with(&nybble_problem::b, nullptr), "B is null"));
  EXPECT_TRUE(fails(with(&nybble_problem::activation, 256), "activation is 256"));
  EXPECT_TRUE(fails(with(&nybble_problem::a, nybble_matrix{x.data(), NYBBLE_I8, kM, kK, kK}),
                    "A's type is 5"));
  EXPECT_TRUE(fails(nybble_matmul(nullptr, 1, nullptr), "problem is null"));
  EXPECT_TRUE(ok(nybble_matmul(nullptr, 0, nullptr)));
}

TEST_F(CApi, KeepsAMessageForEachThread) {
  ASSERT_TRUE(fails(nybble_set_num_threads(-1), "-1"));
  std::thread([] {
    EXPECT_STREQ(nybble_last_error(), "");
    EXPECT_TRUE(fails(nybble_set_num_threads(-2), "-2"));
  }).join();
  EXPECT_TRUE(fails(NYBBLE_INVALID_ARGUMENT, "is -1"));
}

/// A block-scaled matrix and its memory.
struct Scaled {
  nybble_scaled view{};
  std::vector<std::uint8_t> codes;
  std::vector<std::uint8_t> scales;

  Scaled(const char* format, std::int64_t rows, std::int64_t cols, std::int32_t layout) {
    EXPECT_TRUE(ok(nybble_describe_scaled(format, "cpu", rows, cols, &view)));
    view.layout = layout;
    std::size_t size = 0;
    EXPECT_TRUE(ok(nybble_scales_size(&view, &size)));
    codes.resize(rows * view.stride);
    scales.resize(size);
    view.codes = codes.data();
    view.scales = scales.data();
  }
};

TEST_F(CApi, BlockScaledOperandsAndADeviceGroup) {
  const std::vector<float> floats = gaussian(kN * kK, 5);
  const nybble_matrix b_floats = {floats.data(), NYBBLE_F32, kN, kK, kK};
  const nybble_matrix a_floats = {x.data(), NYBBLE_F32, kM, kK, kK};
  Scaled a("nvfp4", kM, kK, NYBBLE_SCALES_SWIZZLED);
  const Scaled b("mxfp6", kN, kK, NYBBLE_SCALES_PLAIN);
  const Scaled d("mxfp8", kM, kN, NYBBLE_SCALES_PLAIN);
  float global = 0;
  a.view.device_global_scale = &global;
  ASSERT_TRUE(ok(nybble_find_global_scale(&a_floats, &a.view, &global, nullptr)));
  ASSERT_TRUE(ok(nybble_quantize_into(&a_floats, &a.view, NYBBLE_SCALE_TORCHAO, nullptr)));
  ASSERT_TRUE(ok(nybble_quantize_into(&b_floats, &b.view, NYBBLE_SCALE_TORCHAO, nullptr)));

  nybble_problem problem = nybble_default_problem();
  problem.scaled_a = &a.view;
  problem.scaled_b = &b.view;
  problem.scaled_d = &d.view;
  nybble_group_member member{};
  ASSERT_TRUE(ok(nybble_group_member_of(&problem, &member)));
  const nybble_device_group group = {&problem, &member, 1, kM, kN, kK};
  nybble_options options = nybble_default_options();
  ASSERT_TRUE(ok(nybble_device_group_workspace_size(&group, &options, &options.workspace_size)));
  std::vector<std::byte> workspace(options.workspace_size);
  options.workspace = workspace.data();
  ASSERT_TRUE(ok(nybble_matmul_device_group(&group, &options)));
  std::array<char, 5> name{};
  ASSERT_TRUE(ok(nybble_device_group_kernel_name(&group, &options, name.data(), name.size())));
  EXPECT_STREQ(name.data(), "cpu/");

  const QuantizeOptions torchao = {ScaleRule::torchao};
  const QuantizedMatrix a_matrix =
      quantize({x.data(), DType::f32, kM, kK}, Format::parse("nvfp4"), torchao);
  const Problem host = {
      .scaled_a = view_of(a_matrix),
      .scaled_d = MutableScaledView{Format::parse("mxfp8"), d.view.codes, d.view.scales, kM, kN}};
  const QuantizedMatrix b_matrix =
      quantize({floats.data(), DType::f32, kN, kK}, Format::parse("mxfp6"), torchao);
  EXPECT_LE(compare_with_reference(host, b_matrix), 1e-5);

  const nybble_scaled undescribed = {};
  problem.scaled_a = &undescribed;
  EXPECT_TRUE(fails(nybble_matmul(&problem, 1, nullptr), "nybble_describe_scaled"));
  EXPECT_TRUE(
      fails(nybble_describe_scaled("int4", "cpu", 1, 1, &a.view), "is int4; expected small-float"));
}

TEST_F(CApi, AnExpertLayerAndItsStages) {
  constexpr std::int64_t kSide = 64;
  const std::vector<float> floats = gaussian(2 * kSide * kSide, 5);
  const auto expert = [&](std::int64_t index) {
    const nybble_matrix part = {&floats[index * kSide * kSide], NYBBLE_F32, kSide, kSide, kSide};
    return quantized_by(nybble_quantize, &part, "int8", nullptr);
  };
  const std::array owned = {expert(0), expert(1)};
  const std::array handles = {owned[0].get(), owned[1].get()};
  nybble_experts* experts = nullptr;
  ASSERT_TRUE(ok(nybble_pack_experts(handles.data(), 2, "cpu", nullptr, &experts)));
  const std::unique_ptr<nybble_experts, decltype(&nybble_experts_free)> owner(experts,
                                                                              nybble_experts_free);

  const std::array<std::int32_t, 2> ids = {1, 7};
  const std::array factors = {2.0F, 3.0F};
  std::vector<float> whole(kSide);
  const nybble_mixture layer = {{x.data(), NYBBLE_F32, 1, kSide, kSide},
                                {1, 2, ids.data(), NYBBLE_I32, nullptr, 0},
                                {factors.data(), NYBBLE_F32, 1, 2, 2},
                                {experts, {}, NYBBLE_RELU, 0, 0},
                                experts,
                                {},
                                {whole.data(), NYBBLE_F32, 1, kSide, kSide}};
  ASSERT_TRUE(ok(nybble_run_mixture(&layer, nullptr)));

  std::array<std::int32_t, 3> offsets{};
  std::array<std::int32_t, 2> slots{};
  std::array<std::int32_t, 2> positions{};
  const nybble_expert_order order = {1, 2, 2, offsets.data(), slots.data(), positions.data()};
  std::vector<float> inner(2 * kSide);
  std::vector<float> outputs(2 * kSide);
  std::vector<float> staged(kSide);
  const nybble_expert_problem first = {
      layer.x, 1, layer.gate_up, order, {inner.data(), NYBBLE_F32, 2, kSide, kSide}};
  const nybble_expert_problem second = {{inner.data(), NYBBLE_F32, 2, kSide, kSide},
                                        0,
                                        {experts, {}, NYBBLE_IDENTITY, 0, 0},
                                        order,
                                        {outputs.data(), NYBBLE_F32, 2, kSide, kSide}};
  const nybble_matrix rows = {outputs.data(), NYBBLE_F32, 2, kSide, kSide};
  const nybble_mutable_matrix to = {staged.data(), NYBBLE_F32, 1, kSide, kSide};
  ASSERT_TRUE(ok(nybble_sort_by_expert("cpu", &layer.routing, &order, nullptr)));
  ASSERT_TRUE(ok(nybble_matmul_experts(&first, nullptr)));
  ASSERT_TRUE(ok(nybble_matmul_experts(&second, nullptr)));
  ASSERT_TRUE(ok(nybble_combine_experts("cpu", &rows, &order, &layer.weights, &to, nullptr)));
  EXPECT_EQ(staged, whole);

  const QuantizedMatrix chosen =
      quantize({&floats[kSide * kSide], DType::f32, kSide, kSide}, Format::parse("int8"));
  const MatrixView hidden = {inner.data(), DType::f32, 1, kSide};
  EXPECT_LE(compare_with_reference({x.data(), DType::f32, 1, kSide}, chosen, hidden,
                                   {.activation = Activation::relu}),
            1e-5);
  EXPECT_LE(
      compare_with_reference(hidden, chosen, {whole.data(), DType::f32, 1, kSide}, {.alpha = 2}),
      1e-5);

  std::size_t stage_size = 0;
  std::size_t layer_size = 0;
  ASSERT_TRUE(ok(nybble_experts_workspace_size(&first, nullptr, &stage_size)));
  ASSERT_TRUE(ok(nybble_mixture_workspace_size(&layer, nullptr, &layer_size)));
  EXPECT_GT(layer_size, stage_size);
}

}  // namespace
}  // namespace nybble::test
