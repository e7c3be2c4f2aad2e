#pragma once

#include <vector>

#include "layer.hpp"
#include "nybble/matmul.hpp"
#include "runtime.hpp"

namespace nybble::onnxruntime {

/// Computes one layer. It never changes, so a session's runs may overlap.
class Kernel : public OrtNodeComputeInfo {
 public:
  Kernel(Runtime ort, const Layer& layer, PackedMatrix weights, int threads);

 private:
  void compute(OrtKernelContext* call) const;

  Runtime ort_;
  PackedMatrix weights_;
  std::vector<float> bias_;
  DType dtype_;
  Precision precision_;
  int threads_;
};

}  // namespace nybble::onnxruntime
