#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "backend/cuda/runtime.hpp"

namespace nybble::cuda {

/// The GPU deals a group's blocks to whichever multiprocessor is free, which evens out items of
/// unlike K. But one that finds no item costs about a microsecond, so beyond so many waves they
/// loop.
inline constexpr int kMostWaves = 8;

/// Queues kernels on a stream.
struct Queue {
  static constexpr std::int64_t kMaxGridHeight = 65535;

  cudaStream_t stream;
  bool dependent_launch;

  struct Geometry {
    std::int64_t width;
    std::int64_t height;
    int threads;
    int shared_bytes = 0;
    int cluster_width = 0;  ///< If not 0, so many columns of the grid are a cluster.
  };

  template <class... Parameters>
  void launch(const void* kernel, const Geometry& geometry, const Parameters&... parameters) const {
    const auto height = static_cast<unsigned>(std::min(geometry.height, kMaxGridHeight));
    std::array<cudaLaunchAttribute, 2> attributes{};
    unsigned count = 0;
    if (dependent_launch) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (geometry.cluster_width != 0) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {static_cast<unsigned>(geometry.cluster_width), height,
                                            1};
    }
    const cudaLaunchConfig_t config{{static_cast<unsigned>(geometry.width), height, 1},
                                    {static_cast<unsigned>(geometry.threads), 1, 1},
                                    static_cast<std::size_t>(geometry.shared_bytes),
                                    stream,
                                    attributes.data(),
                                    count};
    std::array<void*, sizeof...(Parameters)> pointers = {
        static_cast<void*>(const_cast<Parameters*>(&parameters))...};
    check(cudaLaunchKernelExC(&config, kernel, pointers.data()), "launching a kernel");
  }
};

}  // namespace nybble::cuda
