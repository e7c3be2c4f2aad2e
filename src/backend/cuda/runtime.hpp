#pragma once

// The CUDA runtime's errors and current device.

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

/// Makes a device current, and leaves the caller's as it was.
class CurrentDevice {
 public:
  explicit CurrentDevice(int index) : index_(index) {
    check(cudaGetDevice(&previous_), "reading the current device");
    check(cudaSetDevice(index), "selecting the device");
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice() {
    if (previous_ != index_) cudaSetDevice(previous_);
  }

 private:
  int index_;
  int previous_ = 0;
};

}  // namespace nybble::cuda
