// Between block-scaled views and the canonical form.

#include "format/scaled_view.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "format/code_stream.hpp"
#include "format/element.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"

namespace nybble {

bool is_block_scaled(const Format& format) {
  return minifloat_of(format.code) != nullptr &&
         (format.scale == Scale::e4m3 || format.scale == Scale::e8m0 || format.scale == Scale::f32);
}

void check_scaling(std::string_view name, const ScaledView& view) {
  const Format& format = view.format;
  format.validate();
  if (!is_block_scaled(format)) {
    fail(ErrorKind::invalid_argument, name, " is ", format.name(),
         "; expected small-float codes with e4m3, e8m0 or f32 scales, such as nvfp4, mxfp8 or fp8");
  }
  if (view.layout == ScaleLayout::swizzled &&
      (format.scale_bytes() != 1 || format.scale_rows != 1)) {
    fail(ErrorKind::invalid_argument, name, " is ", format.name(),
         " with swizzled scales; expected plain ones, or a format with a byte for each group");
  }
  require(view.global.device_value != nullptr ||
              (std::isnormal(view.global.value) && view.global.value > 0),
          "the global scale of ", name, " is ", view.global.value,
          "; expected a positive finite number");
}

QuantizedMatrix from_view(const ScaledView& view, const Context& context) {
  check_scaling("the view", view);
  require(view.device == Device{}, "the view is on ", view.device.name(), "; expected the CPU");
  require(view.codes != nullptr && view.scales != nullptr, "the view's codes or scales are null");
  MatrixSpec spec = spec_of(view);
  const float global = view.global.read();
  if (global != 1 || view.format.scale == Scale::e4m3) {
    spec.row_factor = view.global.divides ? RowFactor::divides : RowFactor::multiplies;
  }
  const int size = view.format.scale_bytes();
  return {spec, [&](const MutablePlanes& planes) {
            std::ranges::fill(planes.row_factors, global);
            parallel_rows(context, spec.rows, spec.cols, [&](std::int64_t row) {
              const auto codes = Grid(planes.codes, spec.rows).row(row);
              std::memcpy(codes.data(),
                          static_cast<const std::byte*>(view.codes) + (row * view.stride),
                          view.row_bytes());
              clear_padding(codes, spec.cols * spec.format.bits);
              const auto scales = Grid(planes.scales, spec.rows).row(row);
              for (std::int64_t group = 0; group < spec.groups(); ++group) {
                const std::int64_t at = view.scale_index(row, group) * size;
                copy_mostly<1>(&scales[group * size],
                               static_cast<const std::byte*>(view.scales) + at, size);
              }
            });
          }};
}

std::optional<ScaledView> view_of(const QuantizedMatrix& matrix) {
  const MatrixSpec& spec = matrix.spec();
  const Planes& planes = matrix.planes();
  const float global = planes.row_factors.empty() ? 1 : planes.row_factors[0];
  if (!is_block_scaled(spec.format) || spec.permuted_cols != 0 || !std::isnormal(global) ||
      global < 0 ||
      std::ranges::count(planes.row_factors, global) != std::ssize(planes.row_factors)) {
    return std::nullopt;
  }
  Format format = spec.format;
  format.scale_rows = 1;  // The canonical form stores a scale for each row.
  return ScaledView{.format = format,
                    .codes = planes.codes.data(),
                    .scales = planes.scales.data(),
                    .rows = spec.rows,
                    .cols = spec.cols,
                    .stride = spec.code_stride(),
                    .global = {global, nullptr, spec.row_factor == RowFactor::divides}};
}

}  // namespace nybble
