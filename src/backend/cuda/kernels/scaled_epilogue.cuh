#pragma once

// From the block-scaled loop's sums to D. They pass through shared memory, so that a thread gets a
// step of 16 neighbours: a whole vector of floats, or all or half of a group that shares a scale.

#include <cstddef>
#include <cstdint>

#include "backend/cuda/kernels/restaging.cuh"
#include "backend/cuda/kernels/rounding.cuh"
#include "backend/cuda/kernels/scaled_ring.cuh"
#include "backend/cuda/scaled_arguments.hpp"

namespace nybble::cuda {

/// An item's sums. Steps and tokens are padded against bank conflicts.
class SharedSums {
 public:
  static constexpr int kSteps = kScaledRows / kStepCols;

  NYBBLE_DEVICE explicit SharedSums(std::byte* shared) : floats_(array_at<float>(shared, 0)) {}

  NYBBLE_DEVICE void put(const WarpSums& sums) const {
    const SumPlace place = ScaledInstruction::sum_place(lane_index(), 0);
    float* first = at(sums.corner.token + place.row, sums.corner.row + place.column);
#pragma unroll
    for (int i = 0; i < kWarpFragments * kWarpFragments; ++i) {
      const float4 fragment = sums.fragments[i / kWarpFragments][i % kWarpFragments];
      float* to = first + index_of(i / kWarpFragments * kFragmentSpacing,
                                   i % kWarpFragments * kFragmentSpacing);
      *reinterpret_cast<float2*>(to) = {fragment.x, fragment.y};
      *reinterpret_cast<float2*>(to + index_of(8, 0)) = {fragment.z, fragment.w};
    }
  }

  [[nodiscard]] NYBBLE_DEVICE FloatStep step(int token, int index) const {
    FloatStep step;
#pragma unroll
    for (int i = 0; i < kStepCols; i += 4) {
      const float4 vector = *reinterpret_cast<const float4*>(at(token, index * kStepCols) + i);
      memcpy(&step.values[i], &vector, sizeof vector);
    }
    return step;
  }

 private:
  static constexpr int kStepPitch = kStepCols + 4;
  static constexpr int kTokenPitch = (kSteps * kStepPitch) + 8;
  static_assert(kScaledItem.tokens * kTokenPitch * sizeof(float) <= kScaledSharedBytes);

  static constexpr int index_of(int token, int row) {
    return (token * kTokenPitch) + (row / kStepCols * kStepPitch) + (row % kStepCols);
  }
  [[nodiscard]] NYBBLE_DEVICE float* at(int token, int row) const {
    return floats_ + index_of(token, row);
  }

  float* floats_;
};

/// `value` times all that the loop leaves out of an operand's values.
NYBBLE_DEVICE float with_factors_of(const ScaledOperand& operand, float value) {
  const GlobalScale& global = operand.given.global;
  value *= widening_loss(operand.given.format.code, operand.staged().format.code);
  return global.divides ? value / global.read() : value * global.read();
}

/// What a step's sums are multiplied by.
NYBBLE_DEVICE FloatStep step_factors(const ScaledOperands& operands, const Output& out, int step) {
  const Epilogue& epilogue = out.epilogue;
  float alpha = epilogue.alpha * (epilogue.device_alpha != nullptr ? *epilogue.device_alpha : 1);
  alpha = with_factors_of(operands.b, with_factors_of(operands.a, alpha));
  const RowFactor kind = operands.row_factor;
  FloatStep factors;
#pragma unroll
  for (int i = 0; i < kStepCols; ++i) {
    const int row = min((step * kStepCols) + i, out.rows - 1);
    const float factor = kind != RowFactor::none ? operands.row_factors[row] : 1;
    factors.values[i] = kind == RowFactor::divides ? alpha / factor : alpha * factor;
  }
  return factors;
}

NYBBLE_DEVICE void store_floats(const FloatStep& values, const MutableMatrixView& d, int token,
                                int step) {
  void* row = static_cast<std::byte*>(d.data) + (token * d.stride * size_of(d.dtype));
  const int first = step * kStepCols;
  if (first + kStepCols <= d.cols && is_aligned(row, 16)) return values.store(row, d.dtype, step);
#pragma unroll
  for (int i = 0; i < kStepCols; ++i) {
    if (first + i < d.cols) store_element(row, d.dtype, first + i, values.values[i]);
  }
}

/// Whole warps call it, also for steps that are not `written`, which may be the swizzle's padding.
NYBBLE_DEVICE void store_codes(const FloatStep& values, const MutableScaledView& d,
                               const Rounder& rounder, int token, int step, bool written) {
  const int group_steps = d.format.group / kStepCols;
  std::uint32_t largest = largest_in(values);
  largest = max(largest, __shfl_xor_sync(kAllLanes, largest, group_steps - 1));
  const BlockScale scale = rounder.quantizer.fit(largest, d.global.read());
  if (written) {
    with_bits(d.format.bits, [&](auto bits) {
      CodeWriter(d.format.code, rounder.top)
          .codes<decltype(bits)::value>(values, scale.multiplier)
          .store(d, token, step);
    });
  }
  const int group = step >> (group_steps - 1);
  const int groups = static_cast<int>(d.groups());
  const bool padding = d.layout == ScaleLayout::swizzled && group < round_up(groups, 4) &&
                       (token >= d.rows || group >= groups);
  if ((step & (group_steps - 1)) == 0 && (written || padding))
    store_scale(d, d.scale_index(token, group), written ? scale.bits : 0);
}

/// Applies the epilogue, which has no activation.
NYBBLE_DEVICE void write_item(const ScaledArguments& args, const Task& task, Corner item,
                              const SharedSums& sums) {
  const Output out = task.loop.out;
  MutableScaledView d = task.scaled.d;
  d.format.scale_rows = 1;  // As it must be. Now the compiler knows, and divides by nothing.
  const Epilogue& epilogue = out.epilogue;
  const int tokens = Writer(out).tokens();
  const int own_step = thread_index() % SharedSums::kSteps;
  const int step = (item.row / kStepCols) + own_step;
  const int cols = out.rows - (step * kStepCols);
  const FloatStep factors = step_factors(task.scaled, out, step);
  const FloatStep bias =
      FloatRow({epilogue.bias.data, epilogue.bias.dtype, 1, epilogue.bias.size}, 0).step(step);

#pragma unroll 1
  for (int own = thread_index() / SharedSums::kSteps; own < kScaledItem.tokens;
       own += kScaledThreads / SharedSums::kSteps) {
    const int token = item.token + own;
    const bool written = token < tokens && cols > 0;
    FloatStep values = sums.step(own, own_step);
    const FloatStep c =
        written && epilogue.beta != 0 ? FloatRow(epilogue.c, token).step(step) : FloatStep{};
#pragma unroll
    for (int i = 0; i < kStepCols; ++i) {
      const float scaled = fmaf(values.values[i], factors.values[i], bias.values[i]);
      values.values[i] = i < cols ? fmaf(epilogue.beta, c.values[i], scaled) : 0;
    }
    if (args.rounder) {
      store_codes(values, d, *args.rounder, token, step, written);
    } else if (written) {
      store_floats(values, out.d, token, step);
    }
  }
}

}  // namespace nybble::cuda
