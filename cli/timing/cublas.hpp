#pragma once

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <library_types.h>

#include <cstddef>
#include <memory>
#include <string>

#include "nybble/device.hpp"
#include "nybble/error.hpp"
#include "timing/rig.hpp"

namespace nybble::cli {

/// cuBLAS, the peer. It is loaded at run time and declared here, so that the command builds and
/// starts where it is not installed.
class Cublas {
 public:
  /// Null if the library is not found.
  static std::unique_ptr<Cublas> load(Device device, cudaStream_t stream) {
    const std::string name = "libcublas.so." + std::to_string(CUDART_VERSION / 1000);
    void* library = dlopen(name.c_str(), RTLD_LAZY);
    return library != nullptr ? std::make_unique<Cublas>(library, device, stream) : nullptr;
  }

  Cublas(void* library, Device device, cudaStream_t stream)
      : library_(library), workspace_(device, kWorkspaceBytes) {
    call("cublasCreate_v2", &handle_);
    call("cublasSetStream_v2", handle_, stream);
    call("cublasSetWorkspace_v2", handle_, workspace_.data(), workspace_.size());
  }

  /// D = A * B^T in bf16 with f32 sums. cuBLAS is column-major, so it computes D^T = B * A^T.
  void multiply(Shape shape, const void* a, const void* b, void* d) const {
    const int m = static_cast<int>(shape.m);
    const int n = static_cast<int>(shape.n);
    const int k = static_cast<int>(shape.k);
    const float one = 1;
    const float zero = 0;
    call("cublasGemmEx", handle_, kTransposed, kNotTransposed, n, m, k, &one, b, CUDA_R_16BF, k, a,
         CUDA_R_16BF, k, &zero, d, CUDA_R_16BF, n, kComputeInF32, kDefaultAlgorithm);
  }

 private:
  static constexpr std::size_t kWorkspaceBytes = std::size_t{32} << 20;  // As advised for Hopper.
  // Enumerators of cublas_api.h.
  static constexpr int kNotTransposed = 0;
  static constexpr int kTransposed = 1;
  static constexpr int kComputeInF32 = 68;
  static constexpr int kDefaultAlgorithm = -1;

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    if (const int status = function(arguments...); status != 0) {
      throw Error(ErrorKind::device_failure,
                  std::string(name) + " failed with status " + std::to_string(status));
    }
  }

  void* library_;
  Buffer workspace_;
  struct Handle* handle_ = nullptr;  // Lives as long as the process.
};

}  // namespace nybble::cli
