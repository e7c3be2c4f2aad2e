#pragma once

// The CUDA runtime's errors and current device.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "nybble/context.hpp"
#include "support/fail.hpp"

namespace nybble::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that the next call does not report it again.
  fail(status == cudaErrorMemoryAllocation ? ErrorKind::out_of_memory : ErrorKind::device_failure,
       "CUDA failed while ", doing, ": ", cudaGetErrorString(status));
}

inline cudaStream_t stream_of(const Context& context) {
  return static_cast<cudaStream_t>(context.stream);
}

/// A function of the driver. It is taken through the runtime, so that the library loads without
/// one.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  return reinterpret_cast<Function*>(function);
}

/// Makes a device current, and leaves the caller's context as it was. Going back by `cudaSetDevice`
/// would create a context on GPU 0 for a thread that had none.
class CurrentDevice {
 public:
  explicit CurrentDevice(int index) {
    static auto* const kGetContext = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    int current = -1;
    if (kGetContext(&previous_) == CUDA_SUCCESS && previous_ != nullptr)
      check(cudaGetDevice(&current), "reading the current device");
    if (current == index) return;
    static auto* const kSetContext = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    check(cudaSetDevice(index), "selecting the device");
    restore_ = kSetContext;
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice() {
    if (restore_ != nullptr) restore_(previous_);
  }

 private:
  CUcontext previous_ = nullptr;
  decltype(&cuCtxSetCurrent) restore_ = nullptr;
};

/// Frees something of a device's, from a destructor.
template <class Free>
void release_on(int index, Free free) noexcept {
  try {
    const CurrentDevice owner(index);
    free();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the driver has shut down.
  }
}

}  // namespace nybble::cuda
