#include "backend/xe/opencl.hpp"

#include "support/os.hpp"

namespace nybble::xe {
namespace {

void* found(void* function, const char* name) {
  if (function == nullptr) fail(ErrorKind::no_device, "the OpenCL runtime lacks ", name);
  return function;
}

}  // namespace

void* OpenCl::find(const char* name) const { return found(os::find_function(loader_, name), name); }

void* Usm::find(const char* name) const {
  return found(opencl().clGetExtensionFunctionAddressForPlatform(platform_, name), name);
}

const OpenCl& opencl() {
  static void* const loader = os::load_opencl();
  if (loader == nullptr) {
    fail(ErrorKind::no_device,
         "OpenCL is not installed; Intel's driver comes in the package intel-opencl-icd");
  }
  static const OpenCl kFunctions(loader);
  return kFunctions;
}

void check(cl_int status, const char* doing) {
  if (status == CL_SUCCESS) return;
  const bool memory = status == CL_MEM_OBJECT_ALLOCATION_FAILURE ||
                      status == CL_OUT_OF_HOST_MEMORY || status == CL_INVALID_BUFFER_SIZE;
  fail(memory ? ErrorKind::out_of_memory : ErrorKind::device_failure, "OpenCL failed in ", doing,
       ", with error ", status, memory ? ": out of memory" : "");
}

}  // namespace nybble::xe
