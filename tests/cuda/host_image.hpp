#pragma once

#include <cstddef>
#include <vector>

#include "nybble/quantized_matrix.hpp"

namespace nybble::cuda {

/// The bytes that the GPU must pack, by the host's packing and the reference's arithmetic.
std::vector<std::byte> host_image(const QuantizedMatrix& matrix);

}  // namespace nybble::cuda
