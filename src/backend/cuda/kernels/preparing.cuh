#pragma once

// Makes an A that is block-scaled, or has a norm, into floats for a main loop. A team of threads
// takes a token: once through it for what it is to be multiplied by, and once more to write it.

#include "backend/cuda/kernels/steps.cuh"

namespace nybble::cuda {

/// A step's codes times `scale()`, which is called once they are on their way.
template <class ScaleOf>
NYBBLE_DEVICE FloatStep decode_step(const ScaledView& matrix, const CodeReader& reader,
                                    std::int64_t row, int step, ScaleOf scale) {
  FloatStep result;
  with_bits(matrix.format.bits, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    const auto codes = CodeStep<kBits>::load(matrix, row, step);
#pragma unroll
    for (int i = 0; i < kStepCols; ++i) result.values[i] = reader.value<kBits>(codes.from(i));
  });
  const float factor = scale();
#pragma unroll
  for (float& value : result.values) value *= factor;
  return result;
}

/// One row of A: floats times the norm's weight, or codes times their scales.
class Token {
 public:
  NYBBLE_DEVICE Token(const Preparing& args, std::int64_t index)
      : args_(args),
        index_(index),
        floats_(args.from.matrix, index),
        weights_({args.norm.weight.data, args.norm.weight.dtype, 1, args.from.matrix.cols}, 0),
        codes_(args.scaled.format.code),
        scales_(args.scaled, index),
        sole_scale_(args.factors != nullptr && args.scaled.groups() == 1) {}

  [[nodiscard]] NYBBLE_DEVICE bool is_scaled() const { return args_.scaled.codes != nullptr; }
  /// True if the row has one scale, which is left to its factor.
  [[nodiscard]] NYBBLE_DEVICE bool has_sole_scale() const { return sole_scale_; }
  [[nodiscard]] NYBBLE_DEVICE float sole_scale() const { return scales_.at_step(0); }
  [[nodiscard]] NYBBLE_DEVICE int steps() const { return ceil_div(floats_.cols, kStepCols); }

  /// Without the norm's weight.
  [[nodiscard]] NYBBLE_DEVICE FloatStep bare_step(int step) const {
    if (!is_scaled()) return floats_.step(step);
    return decode_step(args_.scaled, codes_, index_, step, [&] { return scale_at(step); });
  }

  [[nodiscard]] NYBBLE_DEVICE FloatStep step(int step, float gain) const {
    FloatStep result = bare_step(step);
#pragma unroll
    for (float& value : result.values) value *= gain;
    if (is_scaled()) return result;
    const FloatStep weights = weights_.step(step);
#pragma unroll
    for (int i = 0; i < kStepCols; ++i)
      result.values[i] *= weights.values[i] + args_.norm.weight_offset;
    return result;
  }

  [[nodiscard]] NYBBLE_DEVICE float at(int col, float gain) const {
    if (!is_scaled()) return floats_.at(col) * gain * (weights_.at(col) + args_.norm.weight_offset);
    float value = 0;
    with_bits(args_.scaled.format.bits, [&](auto bits) {
      constexpr int kBits = decltype(bits)::value;
      const auto* byte = static_cast<const std::uint8_t*>(args_.scaled.codes) +
                         (index_ * args_.scaled.stride) + (std::int64_t{col} * kBits / 8);
      const int shift = col % 8 * kBits % 8;
      value = codes_.value<kBits>((byte[0] | (shift + kBits > 8 ? byte[1] << 8 : 0)) >> shift);
    });
    return value * scale_at(col / kStepCols) * gain;
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE float scale_at(int step) const {
    return sole_scale_ ? 1 : scales_.at_step(step);
  }

  const Preparing& args_;
  std::int64_t index_;
  FloatRow floats_;
  FloatRow weights_;
  CodeReader codes_;
  ScaleRow scales_;
  bool sole_scale_;
};

/// What a token's values are multiplied by: the inverse of their root mean square, or the power of
/// two that takes the largest near the top of f16.
NYBBLE_DEVICE float gain_of(const Preparing& args, const Token& token, int team) {
  const bool scaled = token.is_scaled();
  if (scaled && (args.factors == nullptr || token.has_sole_scale())) return 1;
  const auto join = [scaled](float a, float b) { return scaled ? fmaxf(a, b) : a + b; };
  float measure = 0;
#pragma unroll 1
  for (int step = thread_index() & (team - 1); step < token.steps(); step += team) {
    for (const float value : token.bare_step(step).values)
      measure = join(measure, scaled ? fabsf(value) : value * value);
  }
  measure = join_team(measure, team, join);
  if (scaled) return gain_for(measure * 0x1p-14, false);
  return 1 / sqrtf((measure / static_cast<float>(args.from.matrix.cols)) + args.norm.epsilon);
}

/// Within a step, codes take the order in which `narrow_to_fp8` leaves the weights.
NYBBLE_DEVICE uint4 in_fp8_order(const CodeStep<8>& step) {
  const std::uint32_t (&words)[4] = step.words;
  return {__byte_perm(words[0], words[2], 0x5410), __byte_perm(words[0], words[2], 0x7632),
          __byte_perm(words[1], words[3], 0x5410), __byte_perm(words[1], words[3], 0x7632)};
}

NYBBLE_DEVICE void* row_of(const MutableMatrixView& matrix, std::int64_t index) {
  return static_cast<std::byte*>(matrix.data) + (index * matrix.stride * size_of(matrix.dtype));
}

/// Writes a token's columns in B's order, from `first` on and `stride` apart.
NYBBLE_DEVICE void gather_columns(const Preparing& args, const Token& token, void* row, float gain,
                                  int first, int stride) {
#pragma unroll 2
  for (int stored = first; stored < args.to.cols; stored += stride) {
    const int col = args.from.column(stored);
    store_element(row, args.to.dtype, stored, col >= 0 ? token.at(col, gain) : 0);
  }
}

/// Writes a thread's share of a token.
NYBBLE_DEVICE void write_token(const Preparing& args, const Token& token, std::int64_t index,
                               float gain, int team) {
  const MutableMatrixView& to = args.to;
  const int cols = static_cast<int>(to.cols);
  const int rank = thread_index() & (team - 1);
  if (args.keeps_codes) {
    uint4* row = static_cast<uint4*>(to.data) + (index * (cols / kStepCols));
    for (int step = rank; step < cols / kStepCols; step += team)
      row[step] = in_fp8_order(CodeStep<8>::load(args.scaled, index, step));
    return;
  }
  void* row = row_of(to, index);
  if (args.from.permutation != nullptr) return gather_columns(args, token, row, gain, rank, team);
#pragma unroll 1
  for (int step = rank; step < cols / kStepCols; step += team)
    (step < token.steps() ? token.step(step, gain) : FloatStep{}).store(row, to.dtype, step);
}

NYBBLE_DEVICE void write_alpha(const Preparing& args) {
  if (grid_thread() != 0) return;
  const float alpha = args.device_alpha != nullptr ? *args.device_alpha : 1;
  const GlobalScale& global = args.scaled.global;
  *args.alpha = global.divides ? alpha / global.read() : alpha * global.read();
}

/// `prepare` for a scaled A that needs no factors, whose steps are therefore independent.
NYBBLE_DEVICE void decode(const Preparing& args, int least_turns) {
  const ScaledView& from = args.scaled;
  const MutableMatrixView& to = args.to;
  const auto tokens = static_cast<int>(to.rows);
  const auto steps = static_cast<int>(to.cols / kStepCols);
  if (tokens == 0) return;
  write_alpha(args);
  if (args.from.permutation != nullptr) {
    return for_each_cell(tokens, steps, 1, least_turns, [&](int first) {
      return [&, first](int index, bool exists) {
        if (exists) gather_columns(args, Token(args, index), row_of(to, index), 1, first, steps);
      };
    });
  }
  const CodeReader reader(from.format.code);
  const int group_steps = ceil_div(static_cast<int>(from.group_cols()), kStepCols);
  for_each_cell(tokens, steps, 1, least_turns, [&](int step) {
    return [&, step, scales = ScaleColumn(from, step / group_steps)](int index, bool exists) {
      FloatStep values;
      if (exists && step < ceil_div(static_cast<int>(from.cols), kStepCols)) {
        const std::uint32_t stored = load_scale(from, scales[index]);
        values = decode_step(from, reader, index, step,
                             [&] { return scale_value(from.format.scale, stored); });
      }
      values.store_in_pairs(row_of(to, index), to.dtype, step, exists);
    };
  });
}

NYBBLE_DEVICE void prepare(const Preparing& args) {
  const std::int64_t tokens = args.to.rows;
  if (tokens == 0) return;
  write_alpha(args);

  const int team = team_for(static_cast<int>(args.to.cols / kStepCols));
  const int teams = kElementwiseThreads / team;
#pragma unroll 1
  for (std::int64_t first = std::int64_t{blockIdx.x} * teams; first < tokens;
       first += std::int64_t{gridDim.x} * teams) {
    const std::int64_t index = first + (thread_index() / team);
    const Token token(args, min(index, tokens - 1));
    const float gain = gain_of(args, token, team);
    if (index >= tokens) continue;
    if (args.factors != nullptr && (thread_index() & (team - 1)) == 0)
      args.factors[index] = token.has_sole_scale() ? token.sole_scale() : 1 / gain;
    write_token(args, token, index, gain, team);
  }
}

}  // namespace nybble::cuda
