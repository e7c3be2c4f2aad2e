#pragma once

// Work on one row at a time, before and after the products.

#include "backend/cpu/loops/numbers.hpp"

namespace nybble::cpu::NYBBLE_PATH {

[[gnu::flatten]] inline void normalize_row(MatrixView row, const RmsNorm& norm, float* to) {
  // Sums of a few vectors each, so that rounding does not grow with K.
  constexpr std::int64_t kRunCols = 32 * kLanes;
  double total = 0;
  for (std::int64_t first = 0; first < row.cols; first += kRunCols) {
    F32 squares = {};
    for (auto col = first; col < std::min(first + kRunCols, row.cols); col += kLanes) {
      const F32 x = read_floats(row, 0, col);
      squares = mul_add(x, x, squares);
    }
    total += sum_of_lanes(squares);
  }
  const auto gain = static_cast<float>(
      1 / __builtin_sqrt((total / static_cast<double>(row.cols)) + norm.epsilon));
  const MatrixView weight = {norm.weight.data, norm.weight.dtype, 1, row.cols};
  for (std::int64_t col = 0; col < row.cols; col += kLanes) {
    write(to + col,
          read_floats(row, 0, col) * gain * (read_floats(weight, 0, col) + norm.weight_offset));
  }
}

/// The greatest `magnitude_bits` in a range of a row's columns that is below `limit`.
inline std::uint32_t largest_below(MatrixView row, std::int64_t begin, std::int64_t end,
                                   std::int32_t limit) {
  const auto larger = [&](I32 a, I32 b) { return a > b ? a : b; };
  I32 largest = {};
  for (std::int64_t col = begin; col < end; col += kLanes) {
    const I32 bits = as<I32>(read_floats(row, 0, col)) & 0x7FFFFFFF;
    largest = larger(largest, bits <= limit ? bits : 0);
  }
  return across_lanes(largest, larger)[0];
}

[[gnu::flatten]] inline std::uint32_t largest_finite(MatrixView row) {
  return largest_below(row, 0, row.cols, kInfinityBits - 1);
}

[[gnu::flatten]] inline void quantize_row(MatrixView row, BlockQuantizer quantizer,
                                          const MutableScaledView& to, std::int64_t index) {
  constexpr int kRunCols = 256;
  const float global = to.global.read();
  const std::int64_t group_cols = round_up(to.group_cols(), kChunkCols);
  auto* stream = static_cast<std::uint8_t*>(to.codes) + (index * to.stride);
  BlockScale scale = {};
  for (std::int64_t first = 0, group = 0; first < row.cols; first += kRunCols) {
    const int cols = static_cast<int>(std::min<std::int64_t>(kRunCols, row.cols - first));
    std::uint8_t codes[kRunCols];
    for (int at = 0; at < cols; at += kChunkCols) {
      const std::int64_t col = first + at;
      if (col == group * group_cols) {
        const std::int64_t end = std::min(col + group_cols, row.cols);
        scale = quantizer.fit(largest_below(row, col, end, INT32_MAX), global);
        const std::int64_t place = to.scale_index(index, group++);
        if (to.format.scale == Scale::f32) {
          store(to.scales, place, scale.bits);
        } else {
          store(to.scales, place, static_cast<std::uint8_t>(scale.bits));
        }
      }
      float values[kChunkCols];
      for (int i = 0; i < kChunkCols; i += kLanes) write(values + i, read_floats(row, 0, col + i));
#pragma omp simd
      for (int i = 0; i < kChunkCols; ++i)
        codes[at + i] = static_cast<std::uint8_t>(quantizer.code(values[i], scale));
    }
    const int bits = to.format.bits;
    std::uint8_t packed[kRunCols];
    compress_codes({codes, round_up<std::size_t>(cols, kChunkCols)}, bits, packed);
    std::memcpy(stream + (first * bits / 8), packed, ceil_div(cols * bits, 8));
  }
}

[[gnu::flatten]] inline void combine_rows(MatrixView outputs, const std::int32_t* positions,
                                          MatrixView weights, MutableMatrixView y,
                                          std::int64_t token) {
  constexpr int kVectors = 64;
  for (std::int64_t first = 0; first < y.cols; first += kVectors * kLanes) {
    const auto count = std::min<std::int64_t>(kVectors, ceil_div(y.cols - first, kLanes));
    F32 sums[kVectors] = {};
    for (std::int64_t choice = 0; choice < weights.cols; ++choice) {
      const std::int32_t position = positions[choice];
      if (position < 0 || position >= outputs.rows) continue;
      const F32 weight = splat(read_floats(weights, token, choice)[0]);
      for (int i = 0; i < count; ++i)
        sums[i] = mul_add(read_floats(outputs, position, first + (i * kLanes)), weight, sums[i]);
    }
    for (int i = 0; i < count; ++i) write_floats(y, token, first + (i * kLanes), sums[i]);
  }
}

inline constexpr RowKernels kRowKernels = {normalize_row, largest_finite, quantize_row,
                                           combine_rows};

}  // namespace nybble::cpu::NYBBLE_PATH
