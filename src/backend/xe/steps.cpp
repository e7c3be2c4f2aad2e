#include "backend/xe/steps.hpp"

#include <algorithm>

#include "support/arithmetic.hpp"

namespace nybble::xe {

void quantize(const Queue& queue, MatrixView from, const MutableScaledView& to, ScaleRule rule,
              const Origin& origin) {
  if (to.cols == 0) return;
  queue.launch(kSteps, "quantize", {ceil_div(to.scale_count(), STEP_ITEMS)}, arguments_of(from),
               arguments_of(to), static_cast<int>(rule == ScaleRule::torchao), origin.device_rows,
               origin.member, static_cast<int>(origin.gated));
}

void find_global_scale(const Queue& queue, MatrixView matrix, const Format& format, float* to) {
  constexpr std::int64_t kMostGroups = 1024;
  queue.launch(kSteps, "clear_largest", {}, to);
  if (matrix.rows != 0) {
    queue.launch(kSteps, "find_largest", {std::min(matrix.rows, kMostGroups)}, arguments_of(matrix),
                 to);
  }
  queue.launch(kSteps, "finish_global_scale", {}, to, static_cast<int>(format.code), format.bits);
}

void sort_by_expert(const Queue& queue, const Routing& routing, const ExpertOrder& order) {
  // Arrays of no slots may be anywhere.
  const auto if_any = [&](const void* array) { return order.tokens != 0 ? array : nullptr; };
  queue.launch(kSteps, "sort_by_expert", {order.experts + 1}, if_any(routing.ids),
               static_cast<int>(routing.id_type == ElementType::i64), routing.expert_map,
               routing.map_size, static_cast<int>(order.size()), order.offsets, if_any(order.slots),
               if_any(order.positions));
}

void combine_experts(const Queue& queue, MatrixView outputs, const ExpertOrder& order,
                     MatrixView weights, MutableMatrixView y) {
  queue.launch(kSteps, "combine_experts", {y.rows, ceil_div(y.cols, STEP_ITEMS)},
               arguments_of(outputs), order.positions, arguments_of(weights), arguments_of(y));
}

}  // namespace nybble::xe
