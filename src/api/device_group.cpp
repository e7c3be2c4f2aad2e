#include "nybble/device_group.hpp"

#include <algorithm>

#include "api/backends.hpp"
#include "api/dispatch.hpp"
#include "api/problem_checks.hpp"
#include "api/regions.hpp"
#include "backend/problem.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

constexpr std::int64_t kMaxMembers = 1 << 16;

const Backend& checked_backend(const DeviceGroup& group) {
  check_types(group.pattern);
  require(group.pattern.device_rows == nullptr && !group.pattern.norm,
          "the group's pattern has device_rows or a norm; expected neither");
  require(group.count >= 0 && group.count <= kMaxMembers, "the group has ", group.count,
          " members; expected 0 to ", kMaxMembers);
  require(group.max_m >= 0 && std::min(group.max_n, group.max_k) >= 1 &&
              std::max({group.max_m, group.max_n, group.max_k}) <= kMaxDimension,
          "the group's largest M, N and K are ", group.max_m, ", ", group.max_n, " and ",
          group.max_k, "; expected M from 0, and N and K from 1, to ", kMaxDimension);
  return backend_for(group.pattern.device());
}

auto kind_of(MatrixView floats, const std::optional<ScaledView>& scaled) {
  const ScaledView view = scaled.value_or(ScaledView{});
  return std::tuple(scaled ? DType::f32 : floats.dtype, scaled.has_value(), view.format,
                    view.layout, view.global.value, view.global.device_value, view.global.divides);
}

auto kind_of(const Problem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  const MatrixSpec b = spec_of_b(problem);
  return std::tuple(problem.device(), kind_of(problem.a, problem.scaled_a), b.format, b.row_factor,
                    kind_of({}, problem.scaled_b), kind_of(problem.d, problem.scaled_d),
                    epilogue.device_alpha, epilogue.activation, epilogue.gated, epilogue.limit);
}

bool has_work(const DeviceGroup& group) { return group.count != 0 && group.max_m != 0; }

void print_choice(const Backend& backend, const DeviceGroup& group, const Options& options) {
  print_once(concat("a device group of ", group.count, ", the largest ",
                    describe_product(group.pattern, group.max_m, group.max_n, group.max_k), ": ",
                    backend.kernel_name(group, options)));
}

}  // namespace

bool fits_pattern(const Problem& problem, const Problem& pattern) {
  check_types(problem);
  check_types(pattern);
  const Epilogue& own = problem.epilogue;
  return kind_of(problem) == kind_of(pattern) && problem.device_rows == nullptr && !problem.norm &&
         (own.beta == 0 || own.c.dtype == pattern.epilogue.c.dtype) &&
         (own.bias.size == 0 || own.bias.dtype == pattern.epilogue.bias.dtype);
}

GroupMember GroupMember::of(const Problem& problem) {
  check_shapes(problem);
  check_memory(problem);
  return member_of(problem);
}

void matmul(const DeviceGroup& group, const Options& options) {
  const Backend& backend = checked_backend(group);
  if (!has_work(group)) return;
  check_pointer("the group's array of members", group.members, alignof(GroupMember));
  if (is_verbose()) print_choice(backend, group, options);
  dispatch(backend, group, options);
}

std::size_t workspace_size(const DeviceGroup& group, const Options& options) {
  return padded_workspace_size(checked_backend(group), group, options);
}

std::string kernel_name(const DeviceGroup& group, const Options& options) {
  const Backend& backend = checked_backend(group);
  return has_work(group) ? backend.kernel_name(group, options) : "none";
}

}  // namespace nybble
