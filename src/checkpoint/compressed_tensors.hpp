#pragma once

// Writing the compressed-tensors convention.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.hpp"
#include "nybble/checkpoint.hpp"

namespace nybble::compressed_tensors {

/// Throws unless the convention has a place for this format.
void check_format(const Format& format);

/// The format nearest to `wanted` that a layer can have, or none. Float scales take the weight's
/// type, and groups must divide K.
QuantizedLayerReport fit_format(const Format& wanted, const LayerInfo& layer, DType dtype);

/// The tensors that stand for the weight of the module whose names begin with `prefix`.
std::vector<TensorHeader> headers(const std::string& prefix, const MatrixSpec& spec);
void write(SafetensorsWriter& writer, const std::string& prefix, const QuantizedMatrix& matrix);

/// The JSON of "quantization_config".
std::string config_text(std::span<const QuantizedLayerReport> layers);

}  // namespace nybble::compressed_tensors
