#pragma once

#include <cstddef>
#include <span>

#include "backend/cuda/weight_image.hpp"
#include "nybble/context.hpp"
#include "nybble/quantized_matrix.hpp"

namespace nybble::cuda {

/// Both work on host memory of the `ImageLayout`'s size.
void write_image(const QuantizedMatrix& matrix, std::span<std::byte> image, const Context& context);
QuantizedMatrix read_image(const MatrixSpec& spec, std::span<const std::byte> image,
                           const Context& context);

}  // namespace nybble::cuda
