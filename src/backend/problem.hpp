#pragma once

// What back ends work out from a problem in the same way.

#include <cstdint>
#include <tuple>

#include "format/scaled_view.hpp"
#include "nybble/device_group.hpp"
#include "nybble/experts.hpp"
#include "nybble/matmul.hpp"

namespace nybble {

/// For an unpacked B, what it is once packed.
inline MatrixSpec spec_of_b(const Problem& problem) {
  return problem.scaled_b ? spec_of(*problem.scaled_b) : problem.b->spec();
}

/// `GroupMember::of`, without its checks.
inline GroupMember member_of(const Problem& problem) {
  const auto narrow = [](std::int64_t size) { return static_cast<std::int32_t>(size); };
  const auto& [a, b, d] = std::tie(problem.scaled_a, problem.scaled_b, problem.scaled_d);
  return {.m = narrow(problem.m()),
          .n = narrow(problem.n()),
          .k = narrow(problem.k()),
          .permuted_cols = b ? 0 : narrow(problem.b->spec().permuted_cols),
          .alpha = problem.epilogue.alpha,
          .beta = problem.epilogue.beta,
          .a = a ? a->codes : problem.a.data,
          .b = b ? b->codes : problem.b->data(),
          .c = problem.epilogue.c.data,
          .bias = problem.epilogue.bias.data,
          .d = d ? d->codes : problem.d.data,
          .a_scales = a ? a->scales : nullptr,
          .b_scales = b ? b->scales : nullptr,
          .d_scales = d ? d->scales : nullptr,
          .a_stride = a ? a->stride : problem.a.stride,
          .b_stride = b ? b->stride : 0,
          .c_stride = problem.epilogue.c.stride,
          .d_stride = d ? d->stride : problem.d.stride};
}

/// Takes the group by its bounds, since device code cannot hold its pattern.
constexpr bool is_within(const GroupMember& member, std::int64_t max_m, std::int64_t max_n,
                         std::int64_t max_k) {
  return member.m >= 1 && member.m <= max_m && member.n >= 1 && member.n <= max_n &&
         member.k >= 1 && member.k <= max_k && member.permuted_cols >= 0 &&
         member.permuted_cols <= max_k;
}

/// The expert that a slot goes to, or -1.
constexpr std::int32_t expert_of(const Routing& routing, std::int64_t slot, std::int64_t experts) {
  std::int64_t id = routing.id_type == ElementType::i64
                        ? static_cast<const std::int64_t*>(routing.ids)[slot]
                        : static_cast<const std::int32_t*>(routing.ids)[slot];
  if (routing.expert_map != nullptr)
    id = id >= 0 && id < routing.map_size ? routing.expert_map[id] : -1;
  return id >= 0 && id < experts ? static_cast<std::int32_t>(id) : -1;
}

}  // namespace nybble
