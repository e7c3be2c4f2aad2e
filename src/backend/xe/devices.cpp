// Which of OpenCL's devices are xe:0, xe:1 and so on.

#include "backend/xe/devices.hpp"

#include <vector>

#include "backend/xe/session.hpp"
#include "backend/xe/xe.hpp"

namespace nybble::xe {
namespace {

/// Calls a `clGet...IDs` function, to which finding none is an error.
template <class Id, class Get, class... Arguments>
std::vector<Id> list(Get function, Arguments... arguments) {
  cl_uint count = 0;
  if (function(arguments..., 0, nullptr, &count) != CL_SUCCESS || count == 0) return {};
  std::vector<Id> ids(count);
  check(function(arguments..., count, ids.data(), nullptr), "listing devices");
  return ids;
}

/// Intel's GPUs, and then its CPU runtime's devices. Those that cannot serve keep their numbers.
const std::vector<cl_device_id>& intel_devices() {
  static const std::vector<cl_device_id> devices = [] {
    std::vector<cl_device_id> found;
    for (const cl_device_type type : {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_CPU}) {
      for (cl_platform_id platform : list<cl_platform_id>(opencl().clGetPlatformIDs)) {
        for (cl_device_id device : list<cl_device_id>(opencl().clGetDeviceIDs, platform, type)) {
          if (capabilities_of(device).vendor == kIntelVendor) found.push_back(device);
        }
      }
    }
    return found;
  }();
  return devices;
}

}  // namespace

Shared<cl_command_queue> open_queue(int index) {
  const std::vector<cl_device_id>& devices = intel_devices();
  if (devices.empty()) {
    fail(ErrorKind::no_device,
         "OpenCL shows no Intel GPU; its driver comes in the package "
         "intel-opencl-icd, and needs access to /dev/dri");
  }
  if (index < 0 || index >= std::ssize(devices)) {
    fail(ErrorKind::no_device, "OpenCL shows ", devices.size(), " Intel device(s)");
  }
  cl_device_id device = devices[index];
  architecture_of(capabilities_of(device));
  const OpenCl& cl = opencl();
  const Shared<cl_context> context(
      create("making a context", cl.clCreateContext, nullptr, 1, &device, nullptr, nullptr),
      cl.clReleaseContext);
  Session::of(context.get(), device);
  return {create("making a queue", cl.clCreateCommandQueueWithProperties, context.get(), device,
                 nullptr),
          cl.clReleaseCommandQueue};
}

std::vector<int> usable_devices() {
  const auto succeeds = [](const auto& call) {
    try {
      call();
      return true;
    } catch (const Error&) {
      return false;  // Asking for the device by name gives the reason.
    }
  };
  std::vector<int> indices;
  if (!succeeds(intel_devices)) return indices;
  for (int i = 0; i < std::ssize(intel_devices()); ++i) {
    if (succeeds([i] { architecture_of(capabilities_of(intel_devices()[i])); }))
      indices.push_back(i);
  }
  return indices;
}

}  // namespace nybble::xe
