#pragma once

#include "nybble/matmul.hpp"

namespace nybble {

/// Throws unless the formats, the devices and the epilogue's options fit together. Reads no size.
void check_types(const Problem& problem);
/// The same, and that the shapes fit.
void check_shapes(const Problem& problem);
/// Throws if a pointer or a stride is unusable. The shapes have been checked.
void check_memory(const Problem& problem);

void check_activation(Activation activation, bool gated, float limit);
/// D's columns for a B of `n` rows.
std::int64_t checked_output_cols(std::int64_t n, bool gated);
void check_expert_count(std::int64_t count);
/// `check_scaling`, and that nybble can generate the view's scales.
void check_writable(std::string_view name, const ScaledView& view);

}  // namespace nybble
