#include "api/problem_checks.hpp"

#include <cmath>
#include <cstdint>

#include "api/regions.hpp"
#include "format/scaled_view.hpp"
#include "nybble/experts.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

void check_replacement(std::string_view name, MatrixView floats, const ScaledView& scaled,
                       Device device) {
  require(floats.data == nullptr, name, " is given both as floats and block-scaled; expected one");
  if (scaled.device != device) {
    fail(ErrorKind::invalid_argument, name, " is on ", scaled.device.name(), " and B on ",
         device.name(), "; expected one device");
  }
}

/// The memory of floats, or of codes and their scales.
struct Footprint {
  Region values;
  Region scales;

  Footprint(std::string_view name, MatrixView floats, const std::optional<ScaledView>& scaled,
            Access access)
      : values(scaled ? checked_region(name, *scaled, access)
                      : checked_region(name, floats, access)),
        scales(scaled ? scales_region(*scaled) : Region{}) {}

  [[nodiscard]] bool meets(const Footprint& other) const {
    return overlap(values, other.values) || overlap(values, other.scales) ||
           overlap(scales, other.values) || overlap(scales, other.scales);
  }
};

}  // namespace

void check_activation(Activation activation, bool gated, float limit) {
  if (activation != Activation::clamped_swiglu) return;
  require(gated, "the activation is clamped_swiglu, which needs a gated product");
  require(limit > 0, "the limit of clamped_swiglu is ", limit, "; expected a positive number");
}

std::int64_t checked_output_cols(std::int64_t n, bool gated) {
  require(!gated || n % 2 == 0, "B has ", n,
          " rows; a gated product needs pairs of gate and up rows");
  return gated ? n / 2 : n;
}

void check_expert_count(std::int64_t count) {
  require(count >= 1 && count <= kMaxExperts, "there are ", count, " experts; expected 1 to ",
          kMaxExperts);
}

void check_writable(std::string_view name, const ScaledView& view) {
  check_scaling(name, view);
  require(view.format.scale_rows == 1, name, " has scales that span ", view.format.scale_rows,
          " rows; expected a format in which each row has its own, such as fp8-g128");
}

void check_types(const Problem& problem) {
  require(problem.b != nullptr || problem.scaled_b, "B is null");
  if (problem.scaled_b) {
    require(problem.b == nullptr, "B is given both packed and unpacked; expected one");
    check_scaling("B", *problem.scaled_b);
  }
  if (problem.scaled_a) {
    check_scaling("A", *problem.scaled_a);
    check_replacement("A", problem.a, *problem.scaled_a, problem.device());
    require(!problem.norm, "A is block-scaled and has a norm; a norm needs an A of floats");
  }
  if (problem.scaled_d) {
    check_writable("D", *problem.scaled_d);
    check_replacement("D", problem.d, *problem.scaled_d, problem.device());
  }
  check_activation(problem.epilogue.activation, problem.epilogue.gated, problem.epilogue.limit);
}

void check_shapes(const Problem& problem) {
  check_types(problem);
  if (problem.scaled_b) spec_of(*problem.scaled_b).validate();
  const Epilogue& epilogue = problem.epilogue;
  const std::int64_t m = problem.m();
  const std::int64_t n = problem.n();
  const std::int64_t k = problem.scaled_a ? problem.scaled_a->cols : problem.a.cols;
  require(m >= 0 && m <= kMaxDimension, "A has ", m, " rows; expected 0 to ", kMaxDimension);
  require(k == problem.k(), "A is [", m, ",", k, "] and B is [", n, ",", problem.k(),
          "]; expected the same K");
  const auto& scaled_d = problem.scaled_d;
  check_shape("D", scaled_d ? scaled_d->rows : problem.d.rows,
              scaled_d ? scaled_d->cols : problem.d.cols, m, checked_output_cols(n, epilogue.gated),
              epilogue.gated ? "[M,N/2]" : "[M,N]");
  if (epilogue.beta != 0)
    check_shape("C, which beta scales,", epilogue.c.rows, epilogue.c.cols, m, n, "[M,N]");
  require(epilogue.bias.size == n || (epilogue.bias.size == 0 && epilogue.bias.data == nullptr),
          "the bias has ", epilogue.bias.size, " elements; expected N = ", n);
  if (const auto& norm = problem.norm) {
    require(norm->weight.size == k, "the norm's weight has ", norm->weight.size,
            " elements; expected K = ", k);
    require(std::isfinite(norm->epsilon) && norm->epsilon >= 0, "the norm's epsilon is ",
            norm->epsilon, "; expected a finite number from 0 up");
  }
}

void check_memory(const Problem& problem) {
  if (problem.m() == 0) return;
  const Epilogue& epilogue = problem.epilogue;
  const Footprint a("A", problem.a, problem.scaled_a, Access::read);
  const Footprint d("D", problem.d, problem.scaled_d, Access::write);
  require(!a.meets(d), "A and D overlap; a product cannot be computed in place");
  require(!overlap(d.values, d.scales), "the codes and the scales of D overlap");
  if (problem.scaled_b) {
    require(!Footprint("B", {}, problem.scaled_b, Access::read).meets(d), "B and D overlap");
  }
  if (epilogue.bias.size != 0)
    check_pointer("the bias", epilogue.bias.data, size_of(epilogue.bias.dtype));
  if (const auto& norm = problem.norm)
    check_pointer("the norm's weight", norm->weight.data, size_of(norm->weight.dtype));
  if (epilogue.beta == 0) return;
  const MatrixView c = epilogue.c;
  const bool in_place = c.data == problem.d.data && c.dtype == problem.d.dtype &&
                        c.cols == problem.d.cols && (c.stride == problem.d.stride || c.rows == 1);
  require(!Footprint("C", c, {}, Access::read).meets(d) || in_place,
          "C and D overlap; expected separate memory, or C to be D");
}

}  // namespace nybble
