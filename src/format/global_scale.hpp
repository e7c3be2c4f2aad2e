#pragma once

#include <span>

#include "nybble/context.hpp"
#include "nybble/format.hpp"
#include "nybble/view.hpp"

namespace nybble {

/// The default `QuantizeOptions::global_scale`, for matrices that are to share one.
float default_global_scale(std::span<const MatrixView> matrices, const Format& format,
                           const Context& context);

}  // namespace nybble
