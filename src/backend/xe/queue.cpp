#include "backend/xe/queue.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/xe/buffers.hpp"
#include "nybble/device.hpp"
#include "support/arithmetic.hpp"

namespace nybble::xe {
namespace {

Session& session_of(cl_command_queue queue) {
  const auto get = opencl().clGetCommandQueueInfo;
  const auto properties = query<cl_command_queue_properties>(get, queue, CL_QUEUE_PROPERTIES);
  require((properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) == 0,
          "the OpenCL queue runs commands out of order; expected an in-order queue");
  return Session::of(query<cl_context>(get, queue, CL_QUEUE_CONTEXT),
                     query<cl_device_id>(get, queue, CL_QUEUE_DEVICE));
}

}  // namespace

Queue::Queue(cl_command_queue queue) : queue_(queue), session_(&session_of(queue)) {}

/// Intel's GPU driver stops at 4 GB unless it gets this flag, which Khronos's headers lack.
cl_mem_flags Queue::size_flags() const {
  constexpr cl_mem_flags kAllowUnrestrictedSize = 1U << 23;
  return session_->is_gpu() ? kAllowUnrestrictedSize : 0;
}

std::shared_ptr<void> Queue::allocate(std::size_t size) const {
  constexpr cl_mem_properties_intel kFlagsProperty = 0x10001;  // CL_MEM_FLAGS_INTEL
  const std::array<cl_mem_properties_intel, 3> properties = {kFlagsProperty, size_flags(), 0};
  const Session* session = session_;
  // OpenCL aligns to no more than its largest type. A size that would wrap around is refused as is.
  std::size_t space = std::max(size, size + Buffer::kAlignment);
  cl_int status = CL_SUCCESS;
  void* memory = session->usm().clDeviceMemAllocINTEL(
      session->context(), session->device(), session->is_gpu() ? properties.data() : nullptr, space,
      0, &status);
  if (memory == nullptr) {
    fail(ErrorKind::out_of_memory, "cannot allocate ", size,
         " bytes on the Xe device: OpenCL's error is ", status);
  }
  std::shared_ptr<void> block(memory, [session](void* start) {
    session->usm().clMemBlockingFreeINTEL(session->context(), start);
  });
  return {std::move(block), std::align(Buffer::kAlignment, size, memory, space)};
}

/// OpenCL keeps a buffer until the commands that use it have run, which it does not do for USM.
std::shared_ptr<void> Queue::borrow(std::size_t size) const {
  const Shared<cl_mem> memory(
      create("allocating a workspace", opencl().clCreateBuffer, session_->context(),
             CL_MEM_READ_WRITE | size_flags(), size, nullptr),
      opencl().clReleaseMemObject);
  return give_address(memory.get());
}

/// A discrete GPU's addresses have their top bit set. The driver would take one that it does not
/// know for the host's, and follow it.
bool Queue::is_device_memory(const void* address) const {
  return place_of(address) || reinterpret_cast<std::intptr_t>(address) < 0 ||
         session_->memory_type(address) == CL_MEM_TYPE_DEVICE_INTEL;
}

void Queue::copy(void* to, const void* from, std::size_t size) const {
  const bool to_device = is_device_memory(to);
  const bool from_device = is_device_memory(from);
  if (to_device) session_->require_memory(to, size);
  if (from_device) session_->require_memory(from, size);
  const std::optional<Place> target = place_of(to);
  const std::optional<Place> source = place_of(from);
  const bool within_device = to_device && from_device;
  const OpenCl& cl = opencl();
  cl_int status = CL_SUCCESS;
  if (!target && !source) {
    status = session_->usm().clEnqueueMemcpyINTEL(queue_, within_device ? CL_FALSE : CL_TRUE, to,
                                                  from, size, 0, nullptr, nullptr);
  } else if (target && source) {
    status = cl.clEnqueueCopyBuffer(queue_, source->memory, target->memory, source->offset,
                                    target->offset, size, 0, nullptr, nullptr);
  } else if (within_device) {
    constexpr std::int64_t kMostGroups = 4096;
    const auto bytes = static_cast<std::int64_t>(size);
    launch(kSteps, "copy_bytes", {std::min(ceil_div(bytes, STEP_ITEMS), kMostGroups)}, to, from,
           bytes);
  } else if (target) {
    status = cl.clEnqueueWriteBuffer(queue_, target->memory, CL_TRUE, target->offset, size, from, 0,
                                     nullptr, nullptr);
  } else {
    status = cl.clEnqueueReadBuffer(queue_, source->memory, CL_TRUE, source->offset, size, to, 0,
                                    nullptr, nullptr);
  }
  check(status, "copying");
}

void Queue::finish() const { check(opencl().clFinish(queue_), "waiting for the queue"); }

void Queue::enqueue(cl_kernel kernel, Groups groups) const {
  const std::array<std::size_t, 2> local = {static_cast<std::size_t>(groups.items), 1};
  const std::array<std::size_t, 2> global = {groups.x * local[0], groups.y * local[1]};
  check(opencl().clEnqueueNDRangeKernel(queue_, kernel, 2, nullptr, global.data(), local.data(), 0,
                                        nullptr, nullptr),
        "starting a kernel");
}

void Queue::Binder::bind_bytes(const void* value, std::size_t size) {
  check(opencl().clSetKernelArg(kernel, index++, size, value), "setting an argument");
}

void Queue::Binder::bind_address(const void* address) {
  if (address != nullptr) session.require_memory(address);
  const std::optional<Place> place = address != nullptr ? place_of(address) : Place{};
  if (place) {
    bind_bytes(static_cast<const void*>(&place->memory), sizeof(cl_mem));
  } else {
    check(session.usm().clSetKernelArgMemPointerINTEL(kernel, index++, address),
          "setting an argument");
  }
  bind(place ? place->offset : std::int64_t{0});
}

/// The driver then makes all USM resident, which takes time, so this is undone for other calls.
void Queue::Binder::bind(Indirect indirect) {
  const cl_bool wanted = indirect.address != nullptr ? CL_TRUE : CL_FALSE;
  for (const cl_kernel_exec_info access : {CL_KERNEL_EXEC_INFO_INDIRECT_DEVICE_ACCESS_INTEL,
                                           CL_KERNEL_EXEC_INFO_INDIRECT_HOST_ACCESS_INTEL,
                                           CL_KERNEL_EXEC_INFO_INDIRECT_SHARED_ACCESS_INTEL}) {
    check(opencl().clSetKernelExecInfo(kernel, access, sizeof wanted, &wanted),
          "allowing indirect access");
  }
  bind_address(indirect.address);
}

}  // namespace nybble::xe
