#include "backend/xe/session.hpp"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "backend/xe/buffers.hpp"
#include "backend/xe/recipes.hpp"
#include "backend/xe/xe.hpp"

namespace nybble::xe {
namespace {

/// The whole GPU, of which `device` may be a tile or a slice.
cl_device_id root_of(cl_device_id device) {
  while (auto* parent =
             query<cl_device_id>(opencl().clGetDeviceInfo, device, CL_DEVICE_PARENT_DEVICE)) {
    device = parent;
  }
  return device;
}

}  // namespace

Capabilities capabilities_of(cl_device_id device) {
  const auto get = opencl().clGetDeviceInfo;
  // Other vendors' devices, and old drivers, do not answer the last two.
  const auto version = query_all<std::vector<cl_uint>>(get, device, CL_DEVICE_IP_VERSION_INTEL);
  const auto sizes =
      query_all<std::vector<std::size_t>>(get, device, CL_DEVICE_SUB_GROUP_SIZES_INTEL);
  return {.model = query_all<std::string>(get, device, CL_DEVICE_NAME),
          .vendor = query<cl_uint>(get, device, CL_DEVICE_VENDOR_ID),
          .is_gpu = (query<cl_device_type>(get, device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0,
          .ip_version = version.empty() ? 0 : version[0],
          .extensions = query_all<std::string>(get, device, CL_DEVICE_EXTENSIONS),
          .least_sub_group = sizes.empty() ? 0 : static_cast<int>(std::ranges::min(sizes))};
}

Architecture architecture_of(const Capabilities& device) {
  return choose_architecture(device, parse_forced(std::getenv("NYBBLE_XE_ARCH")),
                             built_architectures());
}

Session& Session::of(cl_context context, cl_device_id device) {
  static std::mutex mutex;
  // Never destroyed: by then the driver may have been unloaded.
  static auto* const sessions = new std::map<std::pair<cl_context, cl_device_id>, Session>;
  const std::scoped_lock lock(mutex);
  return sessions->try_emplace({context, device}, context, device).first->second;
}

Session::Session(cl_context context, cl_device_id device)
    : context_(context),
      device_(device),
      capabilities_(capabilities_of(device)),
      architecture_(architecture_of(capabilities_)),
      usm_(query<cl_platform_id>(opencl().clGetDeviceInfo, device, CL_DEVICE_PLATFORM)) {
  check(opencl().clRetainContext(context), "keeping a context");
}

cl_unified_shared_memory_type_intel Session::memory_type(const void* pointer) const {
  return query<cl_unified_shared_memory_type_intel>(usm_.clGetMemAllocInfoINTEL, context_, pointer,
                                                    CL_MEM_ALLOC_TYPE_INTEL);
}

bool Session::reaches(const void* pointer) const {
  const cl_unified_shared_memory_type_intel type = memory_type(pointer);
  if (type != CL_MEM_TYPE_DEVICE_INTEL) return type != CL_MEM_TYPE_UNKNOWN_INTEL;
  // Recent drivers know every context's pointers, and so those of other GPUs too.
  auto* const owner = query<cl_device_id>(usm_.clGetMemAllocInfoINTEL, context_, pointer,
                                          CL_MEM_ALLOC_DEVICE_INTEL);
  return owner == device_ || root_of(owner) == root_of(device_);
}

void Session::require_memory(const void* address, std::size_t size) const {
  // A GPU that follows a stray pointer is reset by its driver, with no word of the cause.
  const auto get = opencl().clGetMemObjectInfo;
  const std::optional<Place> place = place_of(address);
  require(
      place ? query<cl_context>(get, place->memory, CL_MEM_CONTEXT) == context_ : reaches(address),
      "the memory at ", address,
      " is not on the Xe device; expected its USM, or a buffer of the queue's OpenCL context");
  if (!place) return;
  // Intel's GPU driver leaves this unchecked when it reads or writes a buffer.
  const auto total = query<std::size_t>(get, place->memory, CL_MEM_SIZE);
  require(size <= total && std::cmp_less_equal(place->offset, total - size),
          "an access up to byte ", place->offset + size,
          " would pass the end of an OpenCL buffer of ", total, " bytes");
}

void Session::prepare(const Program& program) {
  const std::scoped_lock lock(mutex_);
  built(program);
}

Kernel& Session::kernel(const Program& program, const char* name) {
  const std::scoped_lock lock(mutex_);
  Kernel& kernel = kernels_[{program, name}];
  if (!kernel.handle) {
    kernel.handle = {create("making a kernel", opencl().clCreateKernel, built(program), name),
                     opencl().clReleaseKernel};
  }
  return kernel;
}

cl_program Session::built(const Program& program) {
  Shared<cl_program>& result = programs_[program];
  if (result) return result.get();
  const Recipe& recipe = recipe_for(architecture_, program);
  if (is_gpu() && !recipe.binary.empty()) result = load(recipe.binary);
  if (!result) {
    result =
        compile(program, concat(recipe.options, ' ', is_gpu() ? recipe.gpu_options : "-DMODEL"));
  }
  return result.get();
}

Shared<cl_program> Session::load(std::string_view binary) const {
  const auto* bytes = reinterpret_cast<const unsigned char*>(binary.data());
  const std::size_t size = binary.size();
  cl_program handle =
      opencl().clCreateProgramWithBinary(context_, 1, &device_, &size, &bytes, nullptr, nullptr);
  if (handle == nullptr) return nullptr;
  const Shared<cl_program> program(handle, opencl().clReleaseProgram);
  const cl_int status = opencl().clBuildProgram(handle, 1, &device_, "", nullptr, nullptr);
  return status == CL_SUCCESS ? program : nullptr;
}

Shared<cl_program> Session::compile(const Program& program, const std::string& options) const {
  const char* source = embedded_source().data();
  const std::size_t size = embedded_source().size();
  const Shared<cl_program> result(
      create("reading the source", opencl().clCreateProgramWithSource, context_, 1, &source, &size),
      opencl().clReleaseProgram);
  if (opencl().clBuildProgram(result.get(), 1, &device_, options.c_str(), nullptr, nullptr) !=
      CL_SUCCESS) {
    fail(ErrorKind::device_failure, "the driver of the ", capabilities_.model, " cannot compile ",
         program.name(), ": ",
         query_all<std::string>(opencl().clGetProgramBuildInfo, result.get(), device_,
                                CL_PROGRAM_BUILD_LOG));
  }
  return result;
}

}  // namespace nybble::xe
