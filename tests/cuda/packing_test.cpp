// The GPU packs the bytes that the host would, from the host's matrices and from its own tensors.

#include <cuda_runtime_api.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "backend/cuda/image_packing.hpp"
#include "cuda/host_image.hpp"
#include "nybble/nybble.h"
#include "nybble/quantized_tensors.hpp"
#include "nybble/rearrange.hpp"
#include "support/arithmetic.hpp"
#include "support/environment.hpp"
#include "support/families.hpp"
#include "support/grid.hpp"
#include "support/memory.hpp"
#include "support/product.hpp"

namespace nybble::cuda {
namespace {

using enum ElementType;
using test::Bytes;
using test::GuardedMemory;
using test::test_device;
using testing::HasSubstr;
using testing::ThrowsMessage;

testing::AssertionResult holds_image_of(const QuantizedMatrix& matrix,
                                        const GuardedMemory& memory) {
  const Bytes expected = host_image(matrix);
  const Bytes found = memory.read();
  const auto at = std::ranges::mismatch(found, expected).in1 - found.begin();
  if (found != expected)
    return testing::AssertionFailure() << "byte " << at << " of " << expected.size() << " differs";
  if (!memory.surroundings_are_intact()) return testing::AssertionFailure() << "wrote outside";
  return testing::AssertionSuccess();
}

testing::AssertionResult packs_rightly(const QuantizedMatrix& matrix) {
  const GuardedMemory memory(test_device(), packed_size(matrix.spec(), test_device()));
  pack_into(matrix, test_device(), memory.span());
  return holds_image_of(matrix, memory);
}

TEST(HostMatrices, EveryFamilyGivesTheHostsBytes) {
  for (const test::Family& family : test::all_families()) {
    for (const auto& [n, k] : {std::array{1, 1}, {45, 700}})
      EXPECT_TRUE(packs_rightly(random_matrix(family.spec(n, k), 1))) << family << ", K = " << k;
  }
}

TEST(HostMatrices, PiecesMakeTheWhole) {
  const Gpu gpu(test_device().index);
  for (const test::Family& family : test::all_families()) {
    const QuantizedMatrix matrix = random_matrix(family.spec(70, 300), 2);
    const GuardedMemory memory(test_device(), packed_size(matrix.spec(), test_device()));
    pack_image(gpu, matrix, memory.span(), {}, 1);
    EXPECT_TRUE(holds_image_of(matrix, memory)) << family;
  }
}

TEST(HostMatrices, AnUploadLongerThanThePinnedMemoryArrivesWhole) {
  std::vector<std::uint32_t> words(5'000'001);
  std::ranges::iota(words, 0);
  const auto bytes = std::as_bytes(std::span(words));
  const GuardedMemory memory(test_device(), bytes.size());
  Uploader().upload(memory.span().data(), bytes, {});
  EXPECT_TRUE(memory.read() == Bytes(bytes.begin(), bytes.end()));
  EXPECT_TRUE(memory.surroundings_are_intact());
}

// Scales of any bits: huge, tiny, negative and not finite. Every other row is mostly of one code.
TEST(HostMatrices, WildScalesAndGroupsOfZerosGiveTheHostsRanges) {
  std::mt19937 engine(3);
  for (const test::Family& family : test::all_families()) {
    if (family.permutation != test::Permutation::none) continue;
    const QuantizedMatrix tame = random_matrix(family.spec(256, 256), 3);
    const auto fill = [&](const MutablePlanes& planes) {
      const Planes& from = tame.planes();
      std::ranges::copy(from.codes, planes.codes.begin());
      std::ranges::copy(from.offsets, planes.offsets.begin());
      std::ranges::copy(from.code_table, planes.code_table.begin());
      std::ranges::copy(from.nested_table, planes.nested_table.begin());
      std::ranges::copy(from.nested_scales, planes.nested_scales.begin());
      std::ranges::copy(from.row_factors, planes.row_factors.begin());
      std::ranges::generate(planes.scales, std::ref(engine));
      const Grid scales(planes.scales, tame.rows());
      for (std::int64_t row = 1; row < scales.rows(); ++row) {
        if (row % tame.format().scale_rows != 0)
          std::ranges::copy(scales.row(row - 1), scales.row(row).begin());
      }
      std::ranges::generate(planes.block_scales, std::ref(engine));
      std::ranges::generate(planes.block_mins, std::ref(engine));
      const Grid codes(planes.codes, tame.rows());
      constexpr std::array<std::uint8_t, 5> kOften = {0, 0x88, 0x80, 0x77, 0x7F};
      for (std::int64_t row = 0; row < codes.rows(); row += 2)
        std::ranges::fill(codes.row(row).first(codes.cols() / 2), kOften.at(row % 5));
    };
    EXPECT_TRUE(packs_rightly({tame.spec(), fill})) << family;
  }
}

std::int64_t free_on_device() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for free memory");
  return static_cast<std::int64_t>(free);
}

std::int64_t peak_on_host() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

// It has over 2^31 weights, so its last rows are reached only with 64-bit offsets.
TEST(HostMatrices, AGibibyteTakesNoSecondCopyAndMultipliesToItsEnd) {
  if (free_on_device() < (std::int64_t{6} << 30)) GTEST_SKIP() << "needs 6 GiB";
  const test::Case test{.m = 2, .n = 64, .k = 32768, .a = DType::bf16};
  constexpr std::int64_t kRows = 66000;
  const QuantizedMatrix matrix = random_matrix(test.family.spec(kRows, test.k), 4);
  const std::int64_t peak = peak_on_host();
  const PackedMatrix packed = pack(matrix, test_device());
  EXPECT_LT(peak_on_host() - peak, std::int64_t{128} << 20);

  test::Product tail(test, slice_rows(matrix, kRows - test.n, kRows));
  const Buffer d(test_device(), 2 * test.m * kRows);
  auto* rows = static_cast<std::uint16_t*>(d.data());
  matmul({tail.a().view(), &packed, {rows, test.d, test.m, kRows}});
  const MutableMatrixView to = tail.d().view();
  for (std::int64_t m = 0; m < test.m; ++m) {
    copy(test_device(), static_cast<std::uint16_t*>(to.data) + (m * to.stride),
         rows + ((m + 1) * kRows) - test.n, 2 * test.n);
  }
  EXPECT_TRUE(tail.verify());
}

/// A convention's tensors, on the host and at odd addresses on the GPU.
class Weight {
 public:
  explicit Weight(const char* convention, NamedNumbers numbers = {})
      : convention_(convention), numbers_(std::move(numbers)) {}

  /// Random bytes, within `mask`.
  Weight& noise(const char* name, ElementType type, const std::vector<std::int64_t>& shape,
                unsigned mask = 0xFF) {
    Bytes bytes(
        std::reduce(shape.begin(), shape.end(), std::int64_t{size_of(type)}, std::multiplies()));
    std::ranges::generate(bytes, [&] { return static_cast<std::byte>(engine_() & mask); });
    return add(name, type, shape, bytes);
  }
  Weight& scales(const char* name, ElementType type, const std::vector<std::int64_t>& shape) {
    return noise(name, type, shape, 0xBF);  // Finite in every type.
  }
  template <class T>
  Weight& values(const char* name, ElementType type, const std::vector<T>& values,
                 const std::vector<std::int64_t>& shape = {}) {
    return add(name, type, shape.empty() ? std::vector{std::ssize(values)} : shape,
               std::as_bytes(std::span(values)));
  }
  Weight& left_on_host(const char* name) {
    on_device_[name] = on_host_[name];
    return *this;
  }

  [[nodiscard]] const NamedTensors& on_device() const { return on_device_; }
  [[nodiscard]] QuantizedMatrix imported() const {
    return from_tensors(convention_, on_host_, numbers_);
  }
  [[nodiscard]] QuantizedTensors view() const {
    return {convention_, on_device_, numbers_, test_device()};
  }

  [[nodiscard]] testing::AssertionResult packs(bool in_place = true) const {
    const QuantizedTensors tensors = view();
    const QuantizedMatrix matrix = imported();
    if (tensors.spec() != matrix.spec()) return testing::AssertionFailure() << "the spec differs";
    if (tensors.is_in_place() != in_place) return testing::AssertionFailure() << "the other way";
    const GuardedMemory memory(test_device(), packed_size(tensors.spec(), test_device()));
    pack_into(tensors, memory.span());
    return holds_image_of(matrix, memory);
  }

 private:
  Weight& add(const char* name, ElementType type, const std::vector<std::int64_t>& shape,
              std::span<const std::byte> bytes) {
    const GuardedMemory& there = device_memory_.emplace_back(test_device(), bytes.size(), 1);
    there.write(bytes);
    on_host_[name] = {host_memory_.emplace_back(bytes.begin(), bytes.end()).data(), type, shape};
    on_device_[name] = {there.span().data(), type, shape};
    return *this;
  }

  const char* convention_;
  NamedNumbers numbers_;
  std::mt19937 engine_{7};
  std::deque<Bytes> host_memory_;
  std::deque<GuardedMemory> device_memory_;
  NamedTensors on_host_;
  NamedTensors on_device_;
};

constexpr std::int64_t kN = 160;
constexpr std::int64_t kK = 224;
constexpr std::int64_t kGroups = kK / 32;

/// Groups of 32 columns in any order, or else groups of any size.
std::vector<std::int32_t> shuffled_groups(bool equal) {
  std::mt19937 engine(5);
  std::vector<std::int32_t> groups(kK);
  for (std::int32_t k = 0; k < kK; ++k) groups[k] = equal ? k / 32 : engine() % kGroups;
  std::ranges::shuffle(groups, engine);
  return groups;
}

Weight gptq(const char* convention, int bits, const NamedNumbers& numbers = {},
            ElementType word = i32) {
  Weight weight(convention, numbers);
  const std::int64_t word_bits = std::int64_t{8} * size_of(word);
  weight.noise("qweight", word, {kK * bits / word_bits, kN})
      .noise("qzeros", word, {kGroups, kN * bits / word_bits})
      .scales("scales", f16, {kGroups, kN});
  return weight;
}

TEST(Tensors, Gptq) {
  for (const int bits : {2, 3, 4, 8}) {
    EXPECT_TRUE(gptq("gptq", bits).packs()) << bits;
    EXPECT_TRUE(gptq("gptq_v2", bits).packs()) << bits;
    EXPECT_TRUE(gptq("gptq", bits, {{"zeros_borrow", 1}}).packs()) << bits;
    for (const bool equal : {true, false})
      EXPECT_TRUE(gptq("gptq", bits).values("g_idx", i32, shuffled_groups(equal)).packs());
  }
  for (const ElementType word : {u8, i16, i64})
    EXPECT_TRUE(gptq("gptq", 4, {{"zeros_borrow", 1}}, word).packs()) << name_of(word);
}

TEST(Tensors, GptqZerosThatAreAllAlikeAreDroppedAndChecked) {
  const auto with_zeros = [](std::uint32_t word) {
    Weight weight = gptq("gptq", 4);
    weight.values("qzeros", i32, std::vector(kGroups * kN / 8, word), {kGroups, kN / 8});
    return weight;
  };
  EXPECT_EQ(with_zeros(0x77777777).view().spec().format.offset, Offset::none);
  EXPECT_TRUE(with_zeros(0x77777777).packs());
  EXPECT_THAT([&] { return with_zeros(0x88888888).view(); },
              ThrowsMessage<Error>(HasSubstr("as symmetric gptq_v2 does")));
}

TEST(Tensors, GptqPaddingIsChecked) {
  const auto with_codes = [](unsigned mask) {
    Weight weight = gptq("gptq", 4, {{"group_size", 32}});
    std::vector<std::int32_t> groups = shuffled_groups(true);
    groups.resize(kK - 3);
    weight.noise("qweight", i32, {kK / 8, kN}, mask).values("g_idx", i32, groups);
    return weight;
  };
  EXPECT_TRUE(with_codes(0).packs());
  EXPECT_THAT([&] { return with_codes(0xFF).view(); },
              ThrowsMessage<Error>(HasSubstr("has codes beyond K")));
}

TEST(Tensors, Awq) {
  for (const std::int64_t group : {32, 40}) {  // The second must be padded.
    const std::int64_t groups = ceil_div(kK - 5, group);
    EXPECT_TRUE(Weight("awq", {{"group_size", group}})
                    .noise("qweight", i32, {kK - 5, 17})
                    .noise("qzeros", i32, {groups, 17})
                    .scales("scales", bf16, {groups, 136})
                    .packs());
  }
}

TEST(Tensors, CompressedTensors) {
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    Weight weight("pack-quantized", {{"bits", bits}});
    weight.noise("weight_packed", i32, {45, kK * bits / 32})
        .scales("weight_scale", bf16, {45, kGroups})
        .values("weight_shape", i64, std::vector<std::int64_t>{45, kK});
    EXPECT_TRUE(weight.packs()) << bits;
    EXPECT_TRUE(weight.noise("weight_zero_point", i32, {ceil_div(45 * bits, 32), kGroups}).packs());
    EXPECT_TRUE(weight.values("weight_g_idx", i32, shuffled_groups(true)).packs()) << bits;
    EXPECT_TRUE(weight.noise("weight_zero_point", i8, {45, kGroups}, 1).packs(bits == 8)) << bits;
  }
}

TEST(Tensors, Int8AndMatMulNBits) {
  Weight int8("int8");
  EXPECT_TRUE(int8.noise("codes", i8, {33, 131}).scales("scales", f32, {33}).packs());
  EXPECT_TRUE(int8.noise("zero_points", i8, {33}).packs());
  Weight nbits("matmul_nbits", {{"N", 33}, {"K", 150}, {"block_size", 32}});
  EXPECT_TRUE(nbits.noise("B", u8, {33, 5, 16}).scales("scales", f16, {33, 5}).packs());
  EXPECT_TRUE(nbits.noise("zero_points", u8, {33, 3}).packs());
  EXPECT_TRUE(nbits.scales("zero_points", f16, {33, 5}).packs());
  EXPECT_TRUE(nbits.scales("zero_points", f32, {33, 5}).packs(false));
}

TEST(Tensors, Nvfp4AndMx) {
  for (const char* convention : {"nvfp4", "mxfp4", "mxfp6", "mxfp8", "mxfp8-e5m2"}) {
    const Format format = Format::parse(convention);
    const std::int64_t groups = kK / format.group;
    for (const bool swizzled : {false, true}) {
      Weight weight(convention, {{"swizzled", swizzled ? 1 : 0}});
      weight.noise("codes", u8, {kN - 1, kK * format.bits / 8}, 0xBF)
          .scales("scales", u8, {swizzled ? 256 : kN - 1, swizzled ? round_up(groups, 4) : groups});
      EXPECT_TRUE(weight.packs()) << convention << swizzled;
      if (format.scale != Scale::e4m3) continue;
      EXPECT_TRUE(weight.values("global_divisor", f32, std::vector{3.0F}).packs());
      std::vector<float> each(kN - 1);
      std::ranges::generate(each, [value = 0.0F] mutable { return ++value; });
      EXPECT_TRUE(weight.values("global_divisor", f32, each).packs());
    }
  }
}

TEST(Tensors, Fp8) {
  Weight weight("fp8");
  weight.noise("codes", e4m3, {kN, 67});  // Some rows get a NaN.
  EXPECT_TRUE(weight.scales("scales", f32, {kN}).packs());
  EXPECT_TRUE(weight.scales("scales", f32, {1}).packs());
  EXPECT_TRUE(weight.left_on_host("scales").packs());
  EXPECT_TRUE(Weight("fp8-block")
                  .noise("codes", e4m3, {kN, kK}, 0xBF)
                  .scales("scales", f32, {2, 2})
                  .packs());
}

TEST(Tensors, TheHostImportsWhatNoFieldsDescribe) {
  EXPECT_TRUE(Weight("q4_k").scales("blocks", u8, {9, 288}).packs(false));
  EXPECT_TRUE(
      Weight("mxfp6").noise("codes", u8, {9, 64}, 63).scales("scales", u8, {9, 2}).packs(false));
  EXPECT_TRUE(gptq("gptq", 4).left_on_host("qweight").packs(false));
}

TEST(Tensors, TheResultMayOwnItsMemoryButNotShareTheTensors) {
  const Weight weight = gptq("gptq", 4);
  EXPECT_TRUE(unpack(pack(weight.view())) == weight.imported());

  const Buffer memory(test_device(), 1 << 16);
  NamedTensors tensors = weight.on_device();
  tensors["qweight"].data = memory.data();
  const QuantizedTensors view("gptq", tensors, {}, test_device());
  EXPECT_THAT([&] { pack_into(view, {static_cast<std::byte*>(memory.data()), memory.size()}); },
              ThrowsMessage<Error>(HasSubstr("overlaps a tensor")));
}

TEST(Tensors, AreReadInTheOrderOfTheStream) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  const std::shared_ptr<CUstream_st> owner(stream, cudaStreamDestroy);
  Weight weight("mxfp4");
  weight.noise("codes", u8, {kN, kK / 2}).scales("scales", u8, {kN, kGroups});
  const GuardedMemory codes(test_device(), kN * kK / 2);
  NamedTensors tensors = weight.on_device();
  const void* written = std::exchange(tensors["codes"].data, codes.span().data());
  const QuantizedTensors view("mxfp4", tensors, {}, test_device());
  const GuardedMemory memory(test_device(), packed_size(view.spec(), test_device()));
  synchronize(test_device());

  copy(test_device(), codes.span().data(), written, codes.span().size(), {stream});
  pack_into(view, memory.span(), {stream});
  synchronize(test_device(), {stream});
  EXPECT_TRUE(holds_image_of(weight.imported(), memory));
}

TEST(Tensors, ReachTheGpuFromC) {
  Weight weight("mxfp4");
  weight.noise("codes", u8, {kN, kK / 2}).scales("scales", u8, {kN, kGroups});
  const std::array<nybble_tensor, 2> tensors = {
      {{"codes", weight.on_device().at("codes").data, NYBBLE_U8, 2, {kN, kK / 2}},
       {"scales", weight.on_device().at("scales").data, NYBBLE_U8, 2, {kN, kGroups}}}};
  const std::string device = test_device().name();
  nybble_tensors* view = nullptr;
  ASSERT_EQ(
      nybble_view_tensors("mxfp4", tensors.data(), 2, nullptr, 0, device.c_str(), nullptr, &view),
      NYBBLE_OK);
  nybble_spec spec;
  std::size_t size = 0;
  ASSERT_EQ(nybble_tensors_spec(view, &spec), NYBBLE_OK);
  ASSERT_EQ(nybble_packed_size(&spec, device.c_str(), &size), NYBBLE_OK);
  const GuardedMemory memory(test_device(), size);
  std::array<nybble_packed*, 2> packed{};
  EXPECT_EQ(nybble_pack_tensors(view, nullptr, &packed.front()), NYBBLE_OK);
  EXPECT_EQ(nybble_pack_tensors_into(view, memory.span().data(), size - 1, nullptr, &packed.back()),
            NYBBLE_INVALID_ARGUMENT);
  EXPECT_EQ(nybble_pack_tensors_into(view, memory.span().data(), size, nullptr, &packed.back()),
            NYBBLE_OK);
  EXPECT_TRUE(holds_image_of(weight.imported(), memory));
  std::ranges::for_each(packed, nybble_packed_free);
  nybble_tensors_free(view);
}

}  // namespace
}  // namespace nybble::cuda
