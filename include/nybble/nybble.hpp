#pragma once

// The whole C++ API.

#include "nybble/context.hpp"
#include "nybble/device.hpp"
#include "nybble/error.hpp"
#include "nybble/format.hpp"
#include "nybble/matmul.hpp"
#include "nybble/packed_matrix.hpp"
#include "nybble/quantized_matrix.hpp"
#include "nybble/reference.hpp"
#include "nybble/view.hpp"
