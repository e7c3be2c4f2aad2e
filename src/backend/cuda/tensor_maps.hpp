#pragma once

#include "backend/cuda/arguments.hpp"

namespace nybble::cuda {

/// Describes the boxes that fill one stage of the tma loop.
TensorMaps tensor_maps(const Arguments& args, int tile_bytes);

}  // namespace nybble::cuda
