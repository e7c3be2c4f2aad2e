#pragma once

// The whole C++ API.

#include "nybble/checkpoint.hpp"
#include "nybble/context.hpp"
#include "nybble/device.hpp"
#include "nybble/device_group.hpp"
#include "nybble/error.hpp"
#include "nybble/experts.hpp"
#include "nybble/format.hpp"
#include "nybble/import.hpp"
#include "nybble/matmul.hpp"
#include "nybble/packed_matrix.hpp"
#include "nybble/quantize.hpp"
#include "nybble/quantized_matrix.hpp"
#include "nybble/quantized_tensors.hpp"
#include "nybble/rearrange.hpp"
#include "nybble/reference.hpp"
#include "nybble/scaled_view.hpp"
#include "nybble/tensor.hpp"
#include "nybble/tuning.hpp"
#include "nybble/view.hpp"
