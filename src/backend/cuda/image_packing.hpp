#pragma once

// Making a packed matrix. The GPU does it, from its own memory or from pieces of the host's.

#include <cstddef>
#include <span>

#include "backend/cuda/gpu.hpp"
#include "format/field_matrix.hpp"

namespace nybble::cuda {

/// Host memory crosses to the GPU in pieces of about this size, which is all that they take there.
inline constexpr std::int64_t kPieceBytes = 30 << 20;

/// Both need the device to be current. `image` is its memory, of the `ImageLayout`'s size.
void pack_image(const Gpu& gpu, const FieldMatrix& matrix, std::span<std::byte> image,
                const Context& context);
void pack_image(const Gpu& gpu, const QuantizedMatrix& matrix, std::span<std::byte> image,
                const Context& context, std::int64_t piece_bytes = kPieceBytes);

}  // namespace nybble::cuda
