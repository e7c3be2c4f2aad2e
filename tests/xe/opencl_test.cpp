// The back end as a guest in a caller's OpenCL context, and the model's own guard.

#include "backend/xe/opencl.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <numeric>
#include <vector>

#include "backend/xe/devices.hpp"
#include "backend/xe/recipes.hpp"
#include "backend/xe/session.hpp"
#include "nybble/nybble.h"
#include "nybble/reference.hpp"
#include "support/environment.hpp"
#include "support/operand.hpp"

namespace nybble::xe {
namespace {

using test::test_device;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::int64_t kRows = 300;
constexpr std::int64_t kCols = 96;

/// A context and a queue that the library has never seen.
class Caller : public testing::Test {
 protected:
  [[nodiscard]] Shared<cl_command_queue> make_queue(cl_command_queue_properties flags) const {
    const std::array<cl_queue_properties, 3> properties = {CL_QUEUE_PROPERTIES, flags, 0};
    return {create("test", cl.clCreateCommandQueueWithProperties, owner.get(), device,
                   properties.data()),
            cl.clReleaseCommandQueue};
  }

  [[nodiscard]] Shared<cl_mem> make_buffer(std::size_t size) const {
    return {create("test", cl.clCreateBuffer, owner.get(), CL_MEM_READ_WRITE, size, nullptr),
            cl.clReleaseMemObject};
  }

  [[nodiscard]] std::shared_ptr<void> make_pointer(std::size_t size) const {
    return {create("test", usm.clDeviceMemAllocINTEL, owner.get(), device, nullptr, size, 0),
            [this](void* memory) { usm.clMemBlockingFreeINTEL(owner.get(), memory); }};
  }

  /// Multiplies with A and then D at `memory`, which has room for both.
  void expect_right(const PackedMatrix& b, void* memory, std::int64_t m) const {
    std::vector<std::uint16_t> x(m * kCols);
    std::vector<float> y(m * kRows);
    const MutableMatrixView a = {x.data(), DType::f16, m, kCols};
    convert({test::gaussian(m * kCols, m).data(), DType::f32, m, kCols}, a);
    void* d = static_cast<std::uint16_t*>(memory) + x.size();
    copy(test_device(), memory, x.data(), 2 * x.size(), context);
    matmul({{memory, DType::f16, m, kCols}, &b, {d, DType::f32, m, kRows}}, {.context = context});
    copy(test_device(), y.data(), d, 4 * y.size(), context);
    EXPECT_LT(compare_with_reference(a, weights, {y.data(), DType::f32, m, kRows}), 1e-5) << m;
  }

  const OpenCl& cl = opencl();
  cl_device_id device = query<cl_device_id>(cl.clGetCommandQueueInfo,
                                            open_queue(test_device().index).get(), CL_QUEUE_DEVICE);
  Usm usm{query<cl_platform_id>(cl.clGetDeviceInfo, device, CL_DEVICE_PLATFORM)};
  // One for all tests, as each context has its programs compiled again.
  static inline Shared<cl_context> owner;
  Shared<cl_command_queue> queue = [this] {
    if (!owner) {
      owner = {create("test", cl.clCreateContext, nullptr, 1, &device, nullptr, nullptr),
               [](cl_context) {}};
    }
    return make_queue(0);
  }();
  Context context = {.stream = queue.get()};
  QuantizedMatrix weights = random_matrix({Format::parse("int4-g32-zp"), kRows, kCols}, 1);
};

constexpr std::size_t kRoom = 1 << 18;

TEST_F(Caller, PassesItsQueueAndItsPointers) {
  const PackedMatrix b = pack(weights, test_device(), context);
  const std::shared_ptr<void> memory = make_pointer(kRoom);
  for (const std::int64_t m : {1, 9, 70}) expect_right(b, memory.get(), m);
  EXPECT_TRUE(unpack(b, context) == weights);
}

TEST_F(Caller, PassesBuffersAtAnyOffset) {
  // The `Buffer`s outlive the caller's own references.
  const Buffer packed = Buffer::of_opencl(make_buffer(kRoom).get());
  const Buffer memory = Buffer::of_opencl(make_buffer(kRoom).get());
  EXPECT_EQ(packed.size(), kRoom);
  const std::span bytes(static_cast<std::byte*>(packed.data()), packed.size());
  const PackedMatrix b = pack_into(weights, test_device(), bytes.subspan(192), context);
  for (const std::int64_t m : {1, 9, 70})
    expect_right(b, static_cast<std::byte*>(memory.data()) + 100, m);
  EXPECT_TRUE(unpack(b, context) == weights);
}

TEST_F(Caller, CopiesBetweenEveryKindOfMemory) {
  std::vector<int> values(1000);
  std::ranges::iota(values, 0);
  const std::size_t size = values.size() * sizeof(int);
  const Shared<cl_mem> last = make_buffer(size);
  nybble_buffer* shared = nullptr;
  ASSERT_EQ(nybble_share_opencl_buffer(last.get(), &shared), NYBBLE_OK);
  const Buffer first = Buffer::of_opencl(make_buffer(size).get());
  const std::shared_ptr<void> pointer = make_pointer(size);
  const Buffer third = Buffer::of_opencl(make_buffer(size).get());
  const void* from = values.data();
  for (void* to : {first.data(), pointer.get(), third.data(), nybble_buffer_data(shared)}) {
    copy(test_device(), to, from, size, context);
    from = to;
  }
  nybble_buffer_free(shared);
  std::vector<int> copied(values.size());
  check(cl.clEnqueueReadBuffer(queue.get(), last.get(), CL_TRUE, 0, size, copied.data(), 0, nullptr,
                               nullptr),
        "test");
  EXPECT_EQ(copied, values);
}

TEST_F(Caller, IsToldWhatCannotWork) {
  const PackedMatrix b = pack(weights, test_device(), context);
  const std::shared_ptr<void> d = make_pointer(kRoom);
  const auto multiply = [&](const void* a, const Context& on) {
    return [&b, &d, a, on] {
      matmul({{a, DType::f16, 1, kCols}, &b, {d.get(), DType::f16, 1, kRows}}, {.context = on});
    };
  };
  const std::vector<std::uint16_t> on_host(kCols);
  EXPECT_THAT(multiply(on_host.data(), context),
              ThrowsMessage<Error>(HasSubstr("not on the Xe device")));
  // Recent GPU drivers share a device's pointers among its contexts.
  if (!capabilities_of(device).is_gpu) {
    const Buffer in_another_context(test_device(), kRoom);
    EXPECT_THAT(multiply(in_another_context.data(), context),
                ThrowsMessage<Error>(HasSubstr("queue's OpenCL context")));
  }
  auto* const other = query<cl_context>(cl.clGetCommandQueueInfo,
                                        open_queue(test_device().index).get(), CL_QUEUE_CONTEXT);
  const Shared<cl_mem> foreign(
      create("test", cl.clCreateBuffer, other, CL_MEM_READ_WRITE, kRoom, nullptr),
      cl.clReleaseMemObject);
  EXPECT_THAT(multiply(Buffer::of_opencl(foreign.get()).data(), context),
              ThrowsMessage<Error>(HasSubstr("queue's OpenCL context")));
  const Buffer small = Buffer::of_opencl(make_buffer(kCols).get());
  EXPECT_THAT([&] { copy(test_device(), small.data(), on_host.data(), kCols + 1, context); },
              ThrowsMessage<Error>(HasSubstr("pass the end")));
  EXPECT_THAT(multiply(static_cast<std::byte*>(small.data()) + kRoom, context),
              ThrowsMessage<Error>(HasSubstr("pass the end")));
  const void* stale = Buffer::of_opencl(make_buffer(kRoom).get()).data();
  EXPECT_THAT(multiply(stale, context), ThrowsMessage<Error>(HasSubstr("let go")));
  const Shared<cl_command_queue> unordered = make_queue(CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
  EXPECT_THAT(multiply(b.data(), {.stream = unordered.get()}),
              ThrowsMessage<Error>(HasSubstr("in-order")));
  EXPECT_THAT([] { Buffer::of_opencl(nullptr); }, ThrowsMessage<Error>(HasSubstr("null")));
}

// Without this, the conformance suite on a CPU would pass block reads that a GPU gets wrong.
TEST_F(Caller, TheModelSpoilsAMisalignedBlockRead) {
  const std::string source = concat(embedded_source(), R"(
      __attribute__((intel_reqd_sub_group_size(LANES))) kernel void probe(global ushort* x) {
        x[64 + lane_index()] = read_token(x + 2);
        x[80 + lane_index()] = read_token(x + 1);
      })");
  const char* text = source.c_str();
  const Shared<cl_program> program(
      create("test", cl.clCreateProgramWithSource, owner.get(), 1, &text, nullptr),
      cl.clReleaseProgram);
  check(cl.clBuildProgram(program.get(), 1, &device,
                          "-cl-std=CL3.0 -DMODEL -DLOOP=LOOP_ONE_ROW -DENGINE=ENGINE_DPAS16 "
                          "-DSCHEME=SCHEME_INT4 -DTYPE=TYPE_F16",
                          nullptr, nullptr),
        "test");
  const Shared<cl_kernel> kernel(create("test", cl.clCreateKernel, program.get(), "probe"),
                                 cl.clReleaseKernel);
  std::array<std::uint16_t, 96> values{};
  std::ranges::iota(values, 0);
  const std::shared_ptr<void> memory = make_pointer(sizeof values);
  copy(test_device(), memory.get(), values.data(), sizeof values, context);
  check(usm.clSetKernelArgMemPointerINTEL(kernel.get(), 0, memory.get()), "test");
  const std::size_t lanes = 16;
  check(cl.clEnqueueNDRangeKernel(queue.get(), kernel.get(), 1, nullptr, &lanes, &lanes, 0, nullptr,
                                  nullptr),
        "test");
  copy(test_device(), values.data(), memory.get(), sizeof values, context);
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    EXPECT_EQ(values[64 + lane], 2 + lane);
    EXPECT_EQ(values[80 + lane], 0xFFFF);
  }
}

}  // namespace
}  // namespace nybble::xe
