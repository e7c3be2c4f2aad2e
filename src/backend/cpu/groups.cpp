#include "backend/cpu/groups.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include "backend/problem.hpp"
#include "support/fail.hpp"

namespace nybble::cpu {
namespace {

template <class Void>
void aim(BasicMatrixView<Void>& floats, std::optional<BasicScaledView<Void>>& scaled, Void* data,
         Void* scales, std::int64_t rows, std::int64_t cols, std::int64_t stride) {
  if (scaled) {
    scaled = {scaled->format, data, scales, rows, cols, stride, scaled->layout, scaled->global};
  } else {
    floats = {data, floats.dtype, rows, cols, stride};
  }
}

void add_member(Driver& driver, Problem problem, const GroupMember& member) {
  const std::int64_t m = member.m;
  const std::int64_t n = member.n;
  Epilogue& epilogue = problem.epilogue;
  epilogue.alpha = member.alpha;
  epilogue.beta = member.beta;
  epilogue.c = {member.c, epilogue.c.dtype, m, n, member.c_stride};
  epilogue.bias = {member.bias, epilogue.bias.dtype, member.bias != nullptr ? n : 0};
  aim(problem.a, problem.scaled_a, member.a, member.a_scales, m, member.k, member.a_stride);
  aim(problem.d, problem.scaled_d, member.d, member.d_scales, m, epilogue.gated ? n / 2 : n,
      member.d_stride);
  MatrixView unused;
  aim(unused, problem.scaled_b, member.b, member.b_scales, n, member.k, member.b_stride);
  std::optional<PackedMatrix> packed;
  if (!problem.scaled_b) {
    const MatrixSpec spec = {problem.b->spec().format, n, member.k, problem.b->spec().row_factor,
                             member.permuted_cols};
    const std::span bytes(static_cast<const std::byte*>(member.b), packed_size(spec, {}));
    problem.b = &packed.emplace(spec, Device{}, bytes);
  }
  driver.add(problem);
}

}  // namespace

Room room_for(const Path& path, const DeviceGroup& group) {
  const MatrixSpec largest = {spec_of_b(group.pattern).format, group.max_n, group.max_k};
  return Room::of(path, group.pattern, largest, group.max_m).times(group.count);
}

void add_all(Driver& driver, const DeviceGroup& group) {
  for (const GroupMember& member : std::span(group.members, group.count)) {
    if (is_within(member, group.max_m, group.max_n, group.max_k))
      add_member(driver, group.pattern, member);
  }
}

Room room_for(const Path& path, const ExpertProblem& problem) {
  const ExpertOrder& order = problem.order;
  // Each expert may leave a tile of rows part empty.
  const Room padding = Room::of(path, {}, problem.b->spec(), 1).times(order.size());
  return Room::of(path, {}, problem.b->spec(), order.size()).with(padding);
}

Problem share_of(const ExpertProblem& problem, const PackedMatrix& weights, std::int64_t expert,
                 std::int64_t first, std::int64_t count) {
  const MatrixView bias = problem.bias;
  return {.a = rows_of(problem.a, problem.gather ? 0 : first, count),
          .b = &weights,
          .d = rows_of(problem.d, first, count),
          .epilogue = {.bias = bias.rows != 0
                                   ? VectorView{rows_of(bias, expert).data, bias.dtype, bias.cols}
                                   : VectorView{},
                       .activation = problem.activation,
                       .gated = problem.gated,
                       .limit = problem.limit}};
}

void add_all(Driver& driver, const ExpertProblem& problem) {
  const ExpertOrder& order = problem.order;
  const std::span offsets(order.offsets, order.experts + 1);
  require(offsets.front() == 0 && std::ranges::is_sorted(offsets) &&
              offsets.back() <= order.size() &&
              std::ranges::all_of(std::span(order.slots, offsets.back()),
                                  [&](auto slot) { return slot >= 0 && slot < order.size(); }),
          "the order is not one that sort_by_expert wrote for these tokens and experts");
  for (std::int64_t expert = 0; expert < order.experts; ++expert) {
    const std::int64_t first = offsets[expert];
    if (offsets[expert + 1] == first) continue;
    const PackedMatrix weights = (*problem.b)[expert];
    driver.add(share_of(problem, weights, expert, first, offsets[expert + 1] - first),
               problem.gather ? Gather{order.slots + first, order.top_k} : Gather{});
  }
}

void sort_slots(const Routing& routing, const ExpertOrder& order) {
  const std::span offsets(order.offsets, order.experts + 1);
  std::ranges::fill(offsets, 0);
  std::fill_n(order.slots, order.size(), -1);
  for (std::int64_t slot = 0; slot < order.size(); ++slot) {
    const std::int32_t expert = expert_of(routing, slot, order.experts);
    if (expert >= 0) ++offsets[expert];
  }
  // Each offset starts at its expert's end, and counts down to its start.
  std::inclusive_scan(offsets.begin(), offsets.end(), offsets.begin());
  for (std::int64_t slot = order.size() - 1; slot >= 0; --slot) {
    const std::int32_t expert = expert_of(routing, slot, order.experts);
    order.positions[slot] = expert >= 0 ? --offsets[expert] : -1;
    if (expert >= 0) order.slots[offsets[expert]] = static_cast<std::int32_t>(slot);
  }
}

}  // namespace nybble::cpu
