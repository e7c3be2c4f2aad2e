#pragma once

#include "nybble/matmul.hpp"

namespace nybble {

/// Throws unless the operands' shapes fit together.
void check_shapes(const Problem& problem);

/// Throws unless pointers and strides are usable. The shapes are already checked.
void check_memory(const Problem& problem);

}  // namespace nybble
