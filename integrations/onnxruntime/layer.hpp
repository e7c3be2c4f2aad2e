#pragma once

#include <vector>

#include "nybble/matmul.hpp"
#include "runtime.hpp"

namespace nybble::onnxruntime {

/// A MatMulNBits node, with the Add after it if that adds a bias. It holds copies of its constants.
struct Layer {
  std::vector<const OrtNode*> nodes;
  QuantizedMatrix weights;
  std::vector<float> bias;  ///< [N], or empty.
  DType dtype;              ///< Of the input and the output.
  Precision precision;
};

/// The graph's MatMulNBits nodes.
std::vector<const OrtNode*> find_products(Runtime ort, const OrtGraph* graph);

/// Throws `Error`, with the reason, for a node that nybble cannot compute.
Layer read_layer(Runtime ort, const OrtNode* product, const Context& context);

}  // namespace nybble::onnxruntime
