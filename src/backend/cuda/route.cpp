#include "backend/cuda/route.hpp"

#include <optional>

#include "backend/cuda/plan.hpp"
#include "backend/cuda/scaled_instruction.hpp"
#include "format/scaled_view.hpp"

namespace nybble::cuda {
namespace {

Storage storage_of(const std::optional<ScaledView>& scaled, const Storage& otherwise) {
  if (!scaled) return otherwise;
  return {true, DType::f32, scaled->format, scaled->layout, scaled->global.divides};
}

/// A scaled A keeps its values, so only D's type says how much else may be rounded.
Route route_for_scaled_a(const Pattern& pattern, Precision precision) {
  const Format& a = pattern.a.format;
  const DType d = pattern.d.type;
  // Kernels write their own type quickest. Only short codes times e4m3 stay within f16's range.
  if (d == DType::f16 && a.scale == Scale::e4m3 && a.bits < 8) return {DType::f16};
  if (precision == Precision::fast) return {DType::bf16};
  const bool exact_b = decodes_exactly(pattern.b.format, pattern.b.format.group == 0);
  if (decodes_to_bf16(a) && (exact_b || d == DType::bf16)) return {DType::bf16};
  // A row's only scale can wait until the sums are done.
  if (a.group == 0 && exact_b) return {.type = DType::bf16, .factors = true};
  if (d == DType::f32) return {DType::f32};
  // f16 has the bits that are wanted, and a factor for each token gives it the range.
  return {.type = DType::f16, .factors = true};
}

}  // namespace

Pattern Pattern::of(const Problem& problem) {
  const MatrixSpec b = problem.scaled_b ? MatrixSpec{} : problem.b->spec();
  return {.a = storage_of(problem.scaled_a, {.type = problem.a.dtype}),
          .b = storage_of(problem.scaled_b, {.format = b.format}),
          .d = storage_of(problem.scaled_d, {.type = problem.d.dtype}),
          .row_factor = b.row_factor,
          .normalized = problem.norm.has_value(),
          .activation = problem.epilogue.activation,
          .gated = problem.epilogue.gated,
          .limit = problem.epilogue.activation == Activation::clamped_swiglu
                       ? problem.epilogue.limit
                       : 0};
}

Route choose_route(const Capabilities& gpu, const Pattern& pattern, const MatrixSpec& b,
                   Precision precision) {
  Route route = pattern.a.scaled ? route_for_scaled_a(pattern, precision) : Route{pattern.a.type};
  if (!runs_on_tensor_cores(gpu, {b, route.type})) route = {DType::f32};
  route.packs = pattern.b.scaled;
  route.prepares = pattern.a.scaled || pattern.normalized;
  route.finishes = route.factors;
  route.rounds = pattern.d.scaled;
  return route;
}

std::optional<Route> scaled_route(const Capabilities& gpu, const Pattern& pattern,
                                  const MatrixSpec& b, std::int64_t tokens, bool batch_invariant) {
  if (!gpu.has_scaled_loop || !pattern.a.scaled || b.permuted_cols != 0) return std::nullopt;
  const std::optional<int> form = scaled_instruction_for(pattern.a.format, b.format);
  if (!form) return std::nullopt;
  const int bits = kScaledInstructions.at(*form).bits();
  // A packed B is restaged, and so crosses memory three times. For few tokens the 16-bit loop,
  // which reads it once, should be done sooner.
  if (!pattern.b.scaled && !batch_invariant && tokens <= 16 * bits) return std::nullopt;
  const bool finishes = pattern.activation != Activation::none || pattern.gated;
  const int d_group = pattern.d.format.group;
  return Route{.finishes = finishes,
               .rounds = pattern.d.scaled && (finishes || (d_group != 16 && d_group != 32)),
               .scaled_bits = bits,
               .restages = true};
}

bool has_fp8_codes(const Pattern& pattern, const MatrixSpec& b) {
  const Format& a = pattern.a.format;
  return pattern.a.scaled && a.code == Code::e4m3 && a.group == 0 && b.permuted_cols == 0;
}

}  // namespace nybble::cuda
