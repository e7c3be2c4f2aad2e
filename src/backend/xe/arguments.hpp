#pragma once

// The API's descriptions, as the kernels' parameters.

#include <tuple>

#include "backend/xe/kernels/interface.h"
#include "backend/xe/queue.hpp"
#include "layout/packed_layout.hpp"
#include "nybble/matmul.hpp"

namespace nybble::xe {

/// MATRIX_PARAMETERS
using MatrixArguments = std::tuple<device::View, const void*, const void*, const void*>;
MatrixArguments arguments_of(MatrixView matrix);
MatrixArguments arguments_of(const ScaledView& matrix);

/// ADDRESS(b), its `Encoding` and its `Layout`.
using WeightArguments = std::tuple<const void*, device::Encoding, device::Layout>;
WeightArguments arguments_of(const void* data, const PackedLayout& layout);

/// OUTPUT_PARAMETERS
using OutputArguments =
    std::tuple<device::Output, const void*, const void*, const void*, const void*, const void*>;
OutputArguments arguments_of(const Epilogue& epilogue, MutableMatrixView d, std::int64_t rows,
                             const std::int32_t* device_rows);

/// MEMBER_PARAMETERS
using MemberArguments = std::tuple<Indirect, device::Limits>;

}  // namespace nybble::xe
