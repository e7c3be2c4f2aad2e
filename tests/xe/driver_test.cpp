// The host's side, on Intel's GPU driver while that only records what it would send to a GPU. So
// no result is looked at. NYBBLE_TEST_XE_ARCH is what the simulated device must get.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "backend/xe/devices.hpp"
#include "backend/xe/queue.hpp"
#include "backend/xe/recipes.hpp"
#include "nybble/device_group.hpp"
#include "nybble/experts.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

const std::string kArchitecture = setting("NYBBLE_TEST_XE_ARCH");

TEST(Driver, ReportsADeviceOfItsArchitecture) {
  EXPECT_EQ(device_info(test_device()).path, kArchitecture);
}

TEST(Driver, TakesOnlyTheBinariesThatWereMadeForItsDevice) {
  const xe::Shared<cl_command_queue> queue = xe::open_queue(test_device().index);
  const xe::Session& session = xe::Queue(queue.get()).session();
  const bool is_target = setting("NYBBLE_TEST_XE_IS_TARGET") == "1";
  for (const xe::Recipe& recipe : xe::embedded_recipes()) {
    EXPECT_EQ(session.load(recipe.binary) != nullptr,
              is_target && recipe.architecture == kArchitecture)
        << recipe.architecture << ' ' << recipe.program;
  }
}

// The driver knows both GPUs' pointers, and aborts if it is asked to copy between them.
TEST(Driver, IsNotGivenAnotherGpusMemory) {
  const auto is_refused = testing::ThrowsMessage<Error>(testing::HasSubstr("not on the Xe device"));
  const Operand here(test_device(), DType::f32, 1, 32);
  const Operand there(Device{DeviceKind::xe, 1}, DType::f32, 1, 32);
  EXPECT_THAT([&] { copy(test_device(), here.view().data, there.view().data, 4); }, is_refused);
  EXPECT_THAT([&] { copy(test_device(), there.view().data, here.view().data, 4); }, is_refused);
  EXPECT_THAT(
      [&] {
        find_global_scale(test_device(), there.view(), Format::parse("nvfp4"),
                          static_cast<float*>(here.view().data));
      },
      is_refused);
}

TEST(Driver, AcceptsEveryLoop) {
  for (const DType a : {DType::f32, DType::bf16}) {
    for (const std::int64_t m : {1, 7, 70}) {
      Product product({.m = m, .n = 40, .k = 128, .a = a, .beta = 1, .bias = a});
      EXPECT_NO_THROW(product.run()) << product.describe();
    }
  }
}

TEST(Driver, AcceptsScaledOperandsAndGroups) {
  Product product({.m = 3,
                   .n = 32,
                   .k = 64,
                   .scaled_a = Scaling{},
                   .scaled_b = Scaling{},
                   .scaled_d = Scaling{}});
  const GuardedMemory memory(test_device(), sizeof(GroupMember));
  const DeviceGroup group = {.members = reinterpret_cast<GroupMember*>(memory.span().data()),
                             .count = 1,
                             .pattern = product.problem(),
                             .max_m = 3,
                             .max_n = 32,
                             .max_k = 64};
  EXPECT_NO_THROW({
    find_global_scale(test_device(), product.a().view(), Format::parse("nvfp4"),
                      reinterpret_cast<float*>(memory.span().data()));
    matmul(group);
    product.run();
  });
}

TEST(Driver, AcceptsALayerOfExperts) {
  const std::vector weights(2, random_matrix(Family{}.spec(128, 128), 1));
  const PackedExperts experts = pack(weights, test_device());
  const Operand x(test_device(), DType::bf16, 1, 128);
  const Operand factors(test_device(), DType::f32, 1, 2);
  const GuardedMemory ids(test_device(), 2 * sizeof(std::int32_t));
  EXPECT_NO_THROW({
    run({.x = x.view(),
         .routing = {1, 2, ids.span().data()},
         .weights = factors.view(),
         .gate_up = &experts,
         .down = &experts,
         .y = x.view(),
         .gated = false});
    synchronize(test_device());
  });
}

}  // namespace
}  // namespace nybble::test
