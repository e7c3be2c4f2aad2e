#include "nybble/scaled_view.hpp"

#include "api/backends.hpp"
#include "api/problem_checks.hpp"
#include "api/regions.hpp"
#include "support/fail.hpp"

namespace nybble {

void quantize_into(MatrixView from, const MutableScaledView& to, ScaleRule rule,
                   const Context& context) {
  check_size("the matrix of floats", from.rows, from.cols);
  check_writable("the result", to);
  check_shape("the result", to.rows, to.cols, from.rows, from.cols, "the shape of the floats");
  require(rule == ScaleRule::cutlass || rule == ScaleRule::torchao,
          "this scale rule is for weights; on a device, expected cutlass or torchao");
  const Backend& backend = backend_for(to.device);
  if (from.rows == 0) return;
  const Region floats = checked_region("the matrix of floats", from, Access::read);
  const Region codes = checked_region("the result", to, Access::write);
  const Region scales = scales_region(to);
  require(!overlap(floats, codes) && !overlap(floats, scales) && !overlap(codes, scales),
          "the floats, the codes and the scales overlap; expected separate memory");
  backend.quantize_into(from, to, rule, context);
}

void find_global_scale(Device device, MatrixView matrix, const Format& format, float* to,
                       const Context& context) {
  check_size("the matrix of floats", matrix.rows, matrix.cols);
  format.validate();
  if (!is_block_scaled(format) || format.scale != Scale::e4m3) {
    fail(ErrorKind::invalid_argument, format.name(), " needs no global scale; expected nvfp4");
  }
  if (matrix.rows != 0) checked_region("the matrix of floats", matrix, Access::read);
  check_pointer("the place for the global scale", to, sizeof(float));
  backend_for(device).find_global_scale(matrix, format, to, context);
}

}  // namespace nybble
