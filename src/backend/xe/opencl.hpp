#pragma once

// OpenCL's entry points. They are looked up at run time, so the library loads without them.

// NOLINTBEGIN(readability-identifier-naming): the names are OpenCL's.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_ext.h>

#include <memory>
#include <string>
#include <type_traits>

#include "support/fail.hpp"

namespace nybble::xe {

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name.
#define NYBBLE_ENTRY(name) decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(#name))

class OpenCl {
  void* loader_;
  [[nodiscard]] void* find(const char* name) const;

 public:
  explicit OpenCl(void* loader) : loader_(loader) {}

  NYBBLE_ENTRY(clBuildProgram);
  NYBBLE_ENTRY(clCreateBuffer);
  NYBBLE_ENTRY(clCreateCommandQueueWithProperties);
  NYBBLE_ENTRY(clCreateContext);
  NYBBLE_ENTRY(clCreateKernel);
  NYBBLE_ENTRY(clCreateProgramWithBinary);
  NYBBLE_ENTRY(clCreateProgramWithSource);
  NYBBLE_ENTRY(clEnqueueCopyBuffer);
  NYBBLE_ENTRY(clEnqueueNDRangeKernel);
  NYBBLE_ENTRY(clEnqueueReadBuffer);
  NYBBLE_ENTRY(clEnqueueWriteBuffer);
  NYBBLE_ENTRY(clFinish);
  NYBBLE_ENTRY(clGetCommandQueueInfo);
  NYBBLE_ENTRY(clGetDeviceIDs);
  NYBBLE_ENTRY(clGetDeviceInfo);
  NYBBLE_ENTRY(clGetExtensionFunctionAddressForPlatform);
  NYBBLE_ENTRY(clGetMemObjectInfo);
  NYBBLE_ENTRY(clGetPlatformIDs);
  NYBBLE_ENTRY(clGetProgramBuildInfo);
  NYBBLE_ENTRY(clReleaseCommandQueue);
  NYBBLE_ENTRY(clReleaseContext);
  NYBBLE_ENTRY(clReleaseKernel);
  NYBBLE_ENTRY(clReleaseMemObject);
  NYBBLE_ENTRY(clReleaseProgram);
  NYBBLE_ENTRY(clRetainContext);
  NYBBLE_ENTRY(clRetainMemObject);
  NYBBLE_ENTRY(clSetKernelArg);
  NYBBLE_ENTRY(clSetKernelExecInfo);
};

/// cl_intel_unified_shared_memory, which each platform has for itself.
class Usm {
  cl_platform_id platform_;
  [[nodiscard]] void* find(const char* name) const;

 public:
  explicit Usm(cl_platform_id platform) : platform_(platform) {}

  NYBBLE_ENTRY(clDeviceMemAllocINTEL);
  NYBBLE_ENTRY(clEnqueueMemcpyINTEL);
  NYBBLE_ENTRY(clGetMemAllocInfoINTEL);
  NYBBLE_ENTRY(clMemBlockingFreeINTEL);
  NYBBLE_ENTRY(clSetKernelArgMemPointerINTEL);
};

#undef NYBBLE_ENTRY
// NOLINTEND(readability-identifier-naming)

/// Throws `ErrorKind::no_device` if OpenCL is not installed.
const OpenCl& opencl();

/// Throws unless a call succeeded. `doing` completes "OpenCL failed in ...".
void check(cl_int status, const char* doing);

template <class Handle>
using Shared = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// Calls a function that makes an object, and whose last parameter takes the status.
template <class Create, class... Arguments>
auto create(const char* doing, Create function, Arguments... arguments) {
  cl_int status = CL_SUCCESS;
  const auto handle = function(arguments..., &status);
  check(status, doing);
  return handle;
}

/// Calls a `clGet...Info` function for a value of fixed size.
template <class Value, class Get, class... Arguments>
Value query(Get function, Arguments... arguments) {
  Value value{};
  // NOLINTNEXTLINE(bugprone-sizeof-expression): handles are pointers.
  check(function(arguments..., sizeof(Value), static_cast<void*>(&value), nullptr), "a query");
  return value;
}

/// The same for a string or a vector, which is empty if the object has no such property.
template <class Values, class Get, class... Arguments>
Values query_all(Get function, Arguments... arguments) {
  std::size_t size = 0;
  if (function(arguments..., 0, nullptr, &size) != CL_SUCCESS || size == 0) return {};
  Values values(size / sizeof(typename Values::value_type), {});
  check(function(arguments..., size, values.data(), nullptr), "a query");
  if constexpr (std::is_same_v<Values, std::string>) values.pop_back();
  return values;
}

}  // namespace nybble::xe
