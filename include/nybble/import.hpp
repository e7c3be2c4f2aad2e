#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "nybble/context.hpp"
#include "nybble/export.h"
#include "nybble/quantized_matrix.hpp"
#include "nybble/tensor.hpp"

namespace nybble {

using NamedTensors = std::map<std::string, TensorView, std::less<>>;
using NamedNumbers = std::map<std::string, double, std::less<>>;

/// Copies a weight that is already quantized into the canonical form, without loss. A number may
/// be given as a tensor of one element, and a name that the convention lacks is an error.
/// docs/formats.md has the shapes; what is in brackets is optional.
///
///     gptq, gptq_v2    qweight qzeros scales [g_idx] [bits group_size sym zeros_borrow]
///     awq              qweight qzeros scales [group_size]
///     pack-quantized   weight_packed weight_scale weight_shape [weight_zero_point weight_g_idx]
///                      bits [group_size]
///     int8             codes scales [zero_points] [group_size]
///     matmul_nbits     B scales [zero_points g_idx] K N block_size [bits weight_prepacked]
///     bitsandbytes     weight absmax quant_map rows cols blocksize
///                      [nested_absmax nested_quant_map nested_offset nested_blocksize]
///     nvfp4            codes scales [swizzled cols] [global_scale | global_divisor]
///     mxfp4, mxfp6, mxfp6-e2m3, mxfp8, mxfp8-e5m2     codes scales [swizzled cols]
///     fp8              codes scales [group_size]
///     fp8-block        codes scales [block_rows block_cols]
///     q4_0 ... iq4_xs, gguf-mxfp4, gguf-nvfp4         blocks [global_scale]
NYBBLE_API QuantizedMatrix from_tensors(std::string_view convention, const NamedTensors& tensors,
                                        const NamedNumbers& numbers = {},
                                        const Context& context = {});

}  // namespace nybble
