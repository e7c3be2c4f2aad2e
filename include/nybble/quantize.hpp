#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "nybble/context.hpp"
#include "nybble/export.h"
#include "nybble/format.hpp"
#include "nybble/quantized_matrix.hpp"
#include "nybble/view.hpp"

namespace nybble {

/// How a group's scale follows from its weights.
enum class ScaleRule : std::uint8_t {
  standard,     ///< The rule of the format's own library or specification.
  no_clipping,  ///< The smallest scale at which no weight lies beyond the last code.
  least_error,  ///< Tries those two and others, and keeps the least squared error.
  // For small-float codes, these two give that library's codes and scales bit for bit.
  cutlass,  ///< E8M0 scales round up, so nothing is clipped.
  torchao,  ///< E8M0 scales round down, as the MX specification has it.
};

/// Reads an enumerator's name, in which '-' may stand for '_'.
NYBBLE_API ScaleRule parse_scale_rule(std::string_view name);

struct QuantizeOptions {
  ScaleRule scale_rule = ScaleRule::standard;
  /// For nvfp4: the factor of all block scales. By default, the one that takes the largest weight
  /// to the largest code at the largest block scale.
  std::optional<float> global_scale{};
  Context context{};
};

/// Rounds finite [N,K] weights in host memory to the nearest codes of `format`. The result is the
/// same on every machine. K-quants and double-quantized scales have no quantizer.
NYBBLE_API QuantizedMatrix quantize(MatrixView weights, const Format& format,
                                    const QuantizeOptions& options = {});

}  // namespace nybble
