#pragma once

#include <string_view>

#include "nybble/scaled_view.hpp"

namespace nybble {

/// Throws unless the format, the layout and the global scale fit together. Reads no size.
void check_scaling(std::string_view name, const ScaledView& view);

/// What an unpacked B is once packed. Its global scale is left to the caller.
constexpr MatrixSpec spec_of(const ScaledView& view) { return {view.format, view.rows, view.cols}; }

/// True if bf16 holds each product of a code and a scale exactly, short of underflow.
constexpr bool decodes_to_bf16(const Format& format) {
  if (format.code == Code::integer || format.has_code_table()) return false;
  return format.scale == Scale::e8m0 || format.scale == Scale::e4m3;
}

}  // namespace nybble
