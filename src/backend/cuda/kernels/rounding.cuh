#pragma once

// Rounds floats to codes and scales, with the bits of `BlockQuantizer`. A team of threads takes a
// group, and each thread a step at a time: most groups are read once, into registers.

#include "backend/cuda/kernels/steps.cuh"
#include "format/block_quantizer.hpp"

namespace nybble::cuda {

/// `BlockQuantizer::code` in half the integer instructions, which would be slower than memory.
class CodeWriter {
 public:
  NYBBLE_DEVICE CodeWriter(Code code, float top)
      : top_(top),
        least_binade_(std::bit_cast<float>((128 - fields_of(code).bias()) << 23)),
        shift_(23 - fields_of(code).mantissa) {
    // A float this much larger has the code's step as its last place, so adding it rounds. Its own
    // last bits then cancel the exponent's bias, and are even, so that ties go to even codes.
    const int bias = (128 - fields_of(code).bias() + shift_) << fields_of(code).mantissa;
    pivot_ = __uint_as_float(((127 + shift_) << 23) | (-bias & 0xFF));
  }

  template <int kBits>
  [[nodiscard]] NYBBLE_DEVICE CodeStep<kBits> codes(const FloatStep& step, float multiplier) const {
    constexpr int kRun = kBits == 4 ? 8 : 4;  // Codes that are put together in a word.
    CodeStep<kBits> result;
    if (multiplier == 0) return result;
    // Multiplying adds the exponent to the last bits, and leaves the code at the top of the word.
    const std::uint32_t gather = (1U << (33 - kBits)) + (1U << (33 - kBits - shift_));
#pragma unroll
    for (int first = 0; first < kStepCols; first += kRun) {
      std::uint32_t run = 0;
#pragma unroll
      for (int i = kRun - 1; i >= 0; --i) {
        const float value = step.values[first + i] * multiplier;
        const float magnitude = fminf(fabsf(value), top_);
        const float binade = __uint_as_float(__float_as_uint(magnitude) & kInfinityBits);
        const float sum = fmaf(fmaxf(binade, least_binade_), pivot_, magnitude);
        run = __funnelshift_l(__float_as_uint(value), run, 1);
        run = __funnelshift_l(__float_as_uint(sum) * gather, run, kBits - 1);
      }
      result.template set<kRun>(first, run);
    }
    return result;
  }

 private:
  float top_;
  float least_binade_;
  int shift_;
  float pivot_;
};

NYBBLE_DEVICE std::uint32_t larger(std::uint32_t a, std::uint32_t b) { return max(a, b); }

/// The greatest `magnitude_bits` of finite values, or else those of a NaN.
NYBBLE_DEVICE std::uint32_t largest_in(const FloatStep& step) {
  float largest = 0;
  float zero_if_finite = 0;
#pragma unroll
  for (const float value : step.values) {
    largest = fmaxf(largest, fabsf(value));
    zero_if_finite = fmaf(value, 0, zero_if_finite);
  }
  return magnitude_bits(largest + zero_if_finite);
}

NYBBLE_DEVICE void store_scale(const MutableScaledView& to, std::int64_t index,
                               std::uint32_t bits) {
  if (to.format.scale == Scale::f32) {
    static_cast<std::uint32_t*>(to.scales)[index] = bits;
  } else {
    static_cast<std::uint8_t*>(to.scales)[index] = static_cast<std::uint8_t>(bits);
  }
}

NYBBLE_DEVICE void clear_swizzle_padding(const MutableScaledView& to) {
  const int groups = static_cast<int>(to.groups());
  const int padded_groups = round_up(groups, 4);
  for (std::int64_t row = grid_thread(); groups < padded_groups && row < to.rows;
       row += grid_threads()) {
    for (int group = groups; group < padded_groups; ++group)
      store_scale(to, to.scale_index(row, group), 0);
  }
  const std::int64_t count = (round_up(to.rows, 128) - to.rows) * padded_groups;
  for (std::int64_t i = grid_thread(); i < count; i += grid_threads())
    store_scale(to, to.scale_index(to.rows + (i / padded_groups), i % padded_groups), 0);
}

/// Writes the codes of a group's `steps`, and returns its scale. The whole block calls it. With
/// `kHeld`, the team has a thread for each step.
template <bool kHeld>
NYBBLE_DEVICE std::uint32_t round_group(const FloatRow& from, const MutableScaledView& to,
                                        std::int64_t row, Range steps, int team,
                                        const BlockQuantizer& quantizer, const CodeWriter& writer,
                                        float global) {
  const int first = steps.begin + (thread_index() & (team - 1));
  const int end = steps.begin + steps.size;
  FloatStep held;
  std::uint32_t largest = 0;
  int step = first;
#pragma unroll 1
  for (; step < end; step += team) {
    held = from.step(step);
    largest = max(largest, largest_in(held));
    if (kHeld) break;
  }
  const BlockScale scale = quantizer.fit(join_team(largest, team, larger), global);
  const auto write = [&](int index) {
    with_bits(to.format.bits, [&](auto bits) {
      writer.codes<decltype(bits)::value>(held, scale.multiplier).store(to, row, index);
    });
  };
  if constexpr (kHeld) {
    if (first < end) write(first);
  } else {
    // Backwards, so that the last step need not be read again.
#pragma unroll 1
    for (step -= team; step >= steps.begin; step -= team) {
      if (step + team < end) held = from.step(step);
      write(step);
    }
  }
  return scale.bits;
}

/// `top` is the largest value of a code.
NYBBLE_DEVICE void round_to_codes(const Rounding& args, const BlockQuantizer& quantizer, float top,
                                  int least_turns) {
  MutableScaledView to = args.to;
  if (to.rows == 0) return;
  to.format.scale_rows = 1;  // As it must be. Now the compiler knows, and divides by nothing.
  if (to.layout == ScaleLayout::swizzled) clear_swizzle_padding(to);
  int rows = static_cast<int>(to.rows);
  if (args.device_rows != nullptr) rows = min(rows, *args.device_rows);
  const float global = to.global.read();
  const CodeWriter writer(to.format.code, top);

  const int groups = static_cast<int>(to.groups());
  const int row_steps = ceil_div(static_cast<int>(to.cols), kStepCols);
  const int group_steps = min(ceil_div(static_cast<int>(to.group_cols()), kStepCols), row_steps);
  const int team = team_for(group_steps);
  const auto round_groups = [&](auto held) {
    for_each_cell(rows, groups, team, least_turns, [&](int group) {
      return
          [&, begin = group * group_steps, scales = ScaleColumn(to, group)](int row, bool exists) {
            const Range steps{begin, exists ? min(group_steps, row_steps - begin) : 0};
            const std::uint32_t scale = round_group<decltype(held)::value>(
                {args.from, row}, to, row, steps, team, quantizer, writer, global);
            if (exists && (thread_index() & (team - 1)) == 0) store_scale(to, scales[row], scale);
          };
    });
  };
  if (group_steps <= team) return round_groups(std::true_type{});
  round_groups(std::false_type{});
}

/// The greatest `magnitude_bits` of the finite values that fall to this block.
NYBBLE_DEVICE std::uint32_t largest_finite(const MatrixView& matrix) {
  const int steps = ceil_div(static_cast<int>(matrix.cols), kStepCols);
  std::uint32_t largest = 0;
#pragma unroll 1
  for (std::int64_t i = grid_thread(); i < matrix.rows * steps; i += grid_threads()) {
    for (const float value : FloatRow(matrix, i / steps).step(static_cast<int>(i % steps)).values) {
      if (magnitude_bits(value) < kInfinityBits) largest = max(largest, magnitude_bits(value));
    }
  }
  return join_team(largest, kElementwiseThreads, larger);
}

}  // namespace nybble::cuda
