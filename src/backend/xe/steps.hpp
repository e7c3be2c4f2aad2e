#pragma once

// The small kernels that are operations of their own. `Backend` says what each does.

#include "backend/xe/arguments.hpp"
#include "nybble/experts.hpp"
#include "nybble/scaled_view.hpp"

namespace nybble::xe {

/// Of the product whose D is being rounded, if any.
struct Origin {
  const std::int32_t* device_rows = nullptr;
  MemberArguments member{};
  bool gated = false;
};

void quantize(const Queue& queue, MatrixView from, const MutableScaledView& to, ScaleRule rule,
              const Origin& origin = {});
void find_global_scale(const Queue& queue, MatrixView matrix, const Format& format, float* to);
void sort_by_expert(const Queue& queue, const Routing& routing, const ExpertOrder& order);
void combine_experts(const Queue& queue, MatrixView outputs, const ExpertOrder& order,
                     MatrixView weights, MutableMatrixView y);

}  // namespace nybble::xe
