// CUTLASS's example 79, bit for bit against its host reference. Sums of small integers are exact,
// so their order does not matter.

#include <gtest/gtest.h>

#include <deque>
#include <vector>

#include "backend/cuda/scaled_instruction.hpp"
#include "cuda/scaled_loop.hpp"
#include "example79/oracle.hpp"
#include "nybble/device_group.hpp"
#include "support/environment.hpp"
#include "support/memory.hpp"

namespace nybble::test {
namespace {

struct Part {
  char letter;
  const char* a;
  const char* b;
  DType c;
  const char* d = nullptr;  ///< If not, as C.
};

constexpr Part k79a = {'a', "nvfp4", "nvfp4", DType::bf16};
constexpr Part k79b = {'b', "nvfp4", "nvfp4", DType::bf16, "nvfp4-e8m0"};
constexpr Part k79c = {'c', "mxfp8", "mxfp6", DType::bf16};
constexpr Part k79d = {'d', "nvfp4", "nvfp4", DType::f16, "nvfp4"};

/// An example's operands on the device under test, byte for byte as CUTLASS holds them.
class Trial {
 public:
  Trial(const Part& part, const oracle::Setting& setting, std::uint32_t seed)
      : expected_(oracle::run_example(part.letter, setting, seed)),
        d_(test_device(), expected_.d.elements.size()),
        d_scales_(test_device(), expected_.d.scales.size()) {
    const auto [m, n, k, alpha, beta, norm_constant] = setting;
    problem_.scaled_a =
        view(part.a, upload(expected_.a.elements), upload(expected_.a.scales), m, k);
    problem_.scaled_b =
        view(part.b, upload(expected_.b.elements), upload(expected_.b.scales), n, k);
    problem_.epilogue = {
        .alpha = alpha, .beta = beta, .c = {upload(expected_.c.elements), part.c, m, n}};
    if (part.d == nullptr) {
      problem_.d = {d_.span().data(), part.c, m, n};
    } else {
      problem_.scaled_d = view(part.d, d_.span().data(), d_scales_.span().data(), m, n);
      problem_.scaled_d->global = {.value = norm_constant, .divides = true};
    }
  }

  [[nodiscard]] const Problem& problem() const { return problem_; }

  void expect_equal() const {
    SCOPED_TRACE(testing::Message() << problem_.m() << 'x' << problem_.n() << 'x' << problem_.k()
                                    << " on " << kernel_name(problem_));
    EXPECT_EQ(takes_scaled_loop(problem_), has_scaled_loop());
    EXPECT_TRUE(d_.read() == expected_.d.elements) << "D differs";
    EXPECT_TRUE(d_scales_.read() == expected_.d.scales) << "D's scales differ";
  }

 private:
  static MutableScaledView view(const char* format, void* codes, void* scales, int rows, int cols) {
    MutableScaledView matrix = {Format::parse(format), codes, scales, rows, cols};
    matrix.layout = ScaleLayout::swizzled;
    matrix.device = test_device();
    return matrix;
  }

  void* upload(const Bytes& bytes) {
    inputs_.emplace_back(test_device(), bytes.size()).write(bytes);
    return inputs_.back().span().data();
  }

  oracle::Example expected_;
  std::deque<GuardedMemory> inputs_;
  GuardedMemory d_;
  GuardedMemory d_scales_;
  Problem problem_;
};

void expect_equal(const Part& part, float norm_constant = 1) {
  // Whole tiles, which the block-scaled loop reads where they are, and ragged ones.
  for (const oracle::Setting& setting : {oracle::Setting{128, 128, 256, 1, 0, norm_constant},
                                         {160, 96, 96, 1.5F, 2, norm_constant}}) {
    const Trial trial(part, setting, setting.m);
    matmul(trial.problem());
    trial.expect_equal();
  }
}

TEST(Example79, Nvfp4ToBf16) { expect_equal(k79a); }
TEST(Example79, Nvfp4ToFp4WithGeneratedScales) { expect_equal(k79b, 2); }
TEST(Example79, Mxfp8ByMxfp6) { expect_equal(k79c); }

TEST(Example79, AGroupWhoseShapesAreOnTheDevice) {
  std::deque<Trial> trials;
  std::vector<GroupMember> members;
  for (const oracle::Setting& setting : {oracle::Setting{32, 160, 128, 1, 0},
                                         {160, 32, 32, 5, 4},
                                         {64, 64, 224, 0.5F, 0.5F},
                                         {96, 32, 64, 3, 1}}) {
    members.push_back(
        GroupMember::of(trials.emplace_back(k79d, setting, members.size()).problem()));
  }
  const GuardedMemory table(test_device(), members.size() * sizeof(GroupMember));
  table.write(std::as_bytes(std::span(members)));
  matmul(DeviceGroup{reinterpret_cast<const GroupMember*>(table.span().data()), std::ssize(members),
                     trials[0].problem(), 256, 256, 256});
  for (const Trial& trial : trials) trial.expect_equal();
}

using cuda::Holder;
using cuda::ScaledInstruction;

/// `holder_of` must name the lane and the register of each element, and k its place in there.
template <class HolderOf>
void expect_held_by(int lane, const std::vector<oracle::LaneElements::Place>& places, int codes,
                    HolderOf holder_of) {
  for (int i = 0; i < std::ssize(places); ++i) {
    const Holder holder = holder_of(places[i].row, places[i].column);
    EXPECT_EQ(holder.lane, lane);
    EXPECT_EQ((holder.reg * codes) + (places[i].column % codes), i);
  }
}

void expect_same_fragments(const ScaledInstruction& form, int lane) {
  const oracle::LaneElements held = oracle::lane_elements(form.bits(), lane);
  const int codes = form.register_codes();
  ASSERT_EQ(std::ssize(held.a), 4 * codes);
  ASSERT_EQ(std::ssize(held.b), 2 * codes);
  expect_held_by(lane, held.a, codes, [&](int row, int k) { return form.a_holder(row, k); });
  expect_held_by(lane, held.b, codes, [&](int row, int k) { return form.b_holder(row, k); });
  for (int reg = 0; reg < 4; ++reg) {
    EXPECT_EQ(ScaledInstruction::sum_place(lane, reg).row, held.sums.at(reg).row);
    EXPECT_EQ(ScaledInstruction::sum_place(lane, reg).column, held.sums.at(reg).column);
  }
  // Several lanes of a quad hold each scale, and the selector 0 names the first.
  EXPECT_EQ(ScaledInstruction::a_scale_lane(held.a_scale_row), lane & ~2);
  EXPECT_EQ(ScaledInstruction::b_scale_lane(held.b_scale_row), lane & ~3);
}

TEST(Example79, TheModelsFragmentsAreThoseOfCutlass) {
  for (const ScaledInstruction& form : cuda::kScaledInstructions) {
    for (int lane = 0; lane < 32; ++lane) expect_same_fragments(form, lane);
  }
}

}  // namespace
}  // namespace nybble::test
