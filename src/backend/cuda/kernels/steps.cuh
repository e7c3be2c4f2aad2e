#pragma once

// Rows of floats and of small-float codes, as the caller holds them, a step of 16 columns at a
// time. A step is in one group, and its codes are whole bytes.

#include <bit>
#include <cstdint>

#include "backend/cuda/kernels/epilogue.cuh"
#include "backend/cuda/kernels/run.cuh"
#include "backend/cuda/task.hpp"

namespace nybble::cuda {

/// In a row of the grid of an elementwise kernel.
NYBBLE_DEVICE std::int64_t grid_thread() {
  return (std::int64_t{blockIdx.x} * kElementwiseThreads) + thread_index();
}
NYBBLE_DEVICE std::int64_t grid_threads() { return std::int64_t{gridDim.x} * kElementwiseThreads; }

/// Eight 16-bit floats.
NYBBLE_DEVICE void widen(uint4 vector, DType type, float* to) {
  const std::uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = widen_pair(type, words[i]);
    to[2 * i] = pair.x;
    to[(2 * i) + 1] = pair.y;
  }
}

NYBBLE_DEVICE uint4 narrow(const float* from, DType type) {
  const auto pair = [&](int i) { return round_pair(type, {from[i], from[i + 1]}); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

struct FloatStep {
  float values[kStepCols] = {};

  /// To 16-byte aligned memory.
  NYBBLE_DEVICE void store(void* row, DType type, int step) const {
    if (type == DType::f32) {
#pragma unroll
      for (int i = 0; i < kStepCols; i += 4) {
        static_cast<float4*>(row)[(4 * step) + (i / 4)] = {values[i], values[i + 1], values[i + 2],
                                                           values[i + 3]};
      }
    } else {
      static_cast<uint4*>(row)[2 * step] = narrow(values, type);
      static_cast<uint4*>(row)[(2 * step) + 1] = narrow(values + 8, type);
    }
  }

  /// The same for a whole warp, whose lanes have neighbouring steps in pairs. They swap halves,
  /// since L2 takes as long to write half a sector as a whole one.
  NYBBLE_DEVICE void store_in_pairs(void* row, DType type, int step, bool exists) const {
    if (type == DType::f32) return exists ? store(row, type, step) : void();
    const bool odd = step % 2 != 0;
    const uint4 low = narrow(values, type);
    const uint4 high = narrow(values + 8, type);
    const auto swap = [&](std::uint32_t from_low, std::uint32_t from_high) {
      return __shfl_xor_sync(kAllLanes, odd ? from_low : from_high, 1);
    };
    const uint4 other = {swap(low.x, high.x), swap(low.y, high.y), swap(low.z, high.z),
                         swap(low.w, high.w)};
    if (!exists) return;
    uint4* first = static_cast<uint4*>(row) + (2 * step) - (odd ? 1 : 0);
    first[0] = odd ? other : low;
    first[2] = odd ? high : other;
  }
};

struct FloatRow {
  const std::byte* data;
  DType type;
  int cols;

  NYBBLE_DEVICE FloatRow(const MatrixView& matrix, std::int64_t row)
      : data(static_cast<const std::byte*>(matrix.data) +
             (row * matrix.stride * size_of(matrix.dtype))),
        type(matrix.dtype),
        cols(static_cast<int>(matrix.cols)) {}

  [[nodiscard]] NYBBLE_DEVICE float at(int col) const { return load_element(data, type, col); }

  /// Zeros follow the last column.
  [[nodiscard]] NYBBLE_DEVICE FloatStep step(int index) const {
    const int first = index * kStepCols;
    const auto* vectors = reinterpret_cast<const uint4*>(data);
    FloatStep step;
    if (first + kStepCols > cols || !is_aligned(data, 16)) {
#pragma unroll
      for (int i = 0; i < kStepCols; ++i) step.values[i] = first + i < cols ? at(first + i) : 0;
    } else if (type == DType::f32) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 vector = vectors[(4 * index) + i];
        memcpy(&step.values[4 * i], &vector, sizeof vector);
      }
    } else {
      const uint4 halves[] = {vectors[2 * index], vectors[(2 * index) + 1]};
      widen(halves[0], type, step.values);
      widen(halves[1], type, step.values + 8);
    }
    return step;
  }
};

template <int kBits>
struct CodeStep {
  static constexpr int kBytes = kStepCols * kBits / 8;
  static constexpr int kWords = kBytes / 4;
  std::uint32_t words[kWords] = {};

  /// Zeros follow the last column.
  static NYBBLE_DEVICE CodeStep load(const ScaledView& matrix, std::int64_t row, int index) {
    const auto* from = static_cast<const std::uint8_t*>(matrix.codes) + (row * matrix.stride) +
                       (std::int64_t{index} * kBytes);
    const int bits = cols_in(matrix.cols, index) * kBits;
    CodeStep step;
    if (bits == 8 * kBytes && is_aligned(from, sizeof(Vector))) {
#pragma unroll
      for (int at = 0; at < kBytes; at += sizeof(Vector)) {
        const Vector vector = *reinterpret_cast<const Vector*>(from + at);
        memcpy(&step.words[at / 4], &vector, sizeof vector);
      }
      return step;
    }
#pragma unroll
    for (int i = 0; i < kBytes; ++i) {
      if (8 * i < bits)
        step.words[i / 4] |= (from[i] & ((1U << min(bits - (8 * i), 8)) - 1)) << (i % 4 * 8);
    }
    return step;
  }

  /// Writes no byte past the last column's.
  NYBBLE_DEVICE void store(const MutableScaledView& matrix, std::int64_t row, int index) const {
    auto* to = static_cast<std::uint8_t*>(matrix.codes) + (row * matrix.stride) +
               (std::int64_t{index} * kBytes);
    const int bits = cols_in(matrix.cols, index) * kBits;
    if (bits == 8 * kBytes && is_aligned(to, sizeof(Vector))) {
#pragma unroll
      for (int at = 0; at < kBytes; at += sizeof(Vector)) {
        Vector vector;
        memcpy(&vector, &words[at / 4], sizeof vector);
        *reinterpret_cast<Vector*>(to + at) = vector;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kBytes; ++i) {
      if (8 * i < bits) to[i] = static_cast<std::uint8_t>(words[i / 4] >> (i % 4 * 8));
    }
  }

  /// A column's code in the low bits. The next codes may lie above it.
  [[nodiscard]] NYBBLE_DEVICE std::uint32_t from(int col) const {
    const int word = col * kBits / 32;
    const int shift = col * kBits % 32;
    if (shift + kBits <= 32) return words[word] >> shift;
    return (words[word] >> shift) | (words[word + 1] << (32 - shift));
  }

  /// Moves every code two columns down.
  NYBBLE_DEVICE void drop_pair() {
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words[i] =
          (words[i] >> (2 * kBits)) | (i + 1 < kWords ? words[i + 1] << (32 - (2 * kBits)) : 0);
  }

  /// For `kCols` columns that hold 0.
  template <int kCols = 1>
  NYBBLE_DEVICE void set(int col, std::uint32_t codes) {
    const int word = col * kBits / 32;
    const int shift = col * kBits % 32;
    words[word] += codes << shift;
    if (shift + (kCols * kBits) > 32) words[word + 1] += codes >> (32 - shift);
  }

 private:
  using Vector =
      std::conditional_t<kBits == 8, uint4, std::conditional_t<kBits == 4, uint2, uint1>>;

  static NYBBLE_DEVICE int cols_in(std::int64_t cols, int index) {
    return max(min(static_cast<int>(cols) - (index * kStepCols), kStepCols), 0);
  }
};

/// Calls `body` with the width of a small-float code as a compile-time constant.
template <class Body>
NYBBLE_DEVICE void with_bits(int bits, Body body) {
  if (bits == 4) return body(std::integral_constant<int, 4>{});
  if (bits == 6) return body(std::integral_constant<int, 6>{});
  body(std::integral_constant<int, 8>{});
}

/// Reads codes of a small float by moving their bits to their places in an f32.
class CodeReader {
 public:
  NYBBLE_DEVICE explicit CodeReader(Code code)
      : shift_(8 - fields_of(code).exponent),
        gain_(std::bit_cast<float>((254 - fields_of(code).bias()) << 23)),
        first_special_(code == Code::e5m2 ? kE5M2Infinity : 0x7F) {}

  /// Bits above the code's are ignored.
  template <int kBits>
  [[nodiscard]] NYBBLE_DEVICE float value(std::uint32_t code) const {
    const std::uint32_t top = code << (32 - kBits);
    std::uint32_t magnitude = (top & ~kSign) >> shift_;
    if (kBits == 8 && (code & 0x7F) >= first_special_)
      magnitude = (code & 0x7F) == kE5M2Infinity ? 0x7F800000 : 0x7FC00000;
    return __uint_as_float((top & kSign) | magnitude) * gain_;
  }

  /// False if one of four 8-bit codes is an infinity or a NaN.
  [[nodiscard]] NYBBLE_DEVICE bool are_finite(std::uint32_t codes) const {
    return (((codes & 0x7F7F7F7F) + ((0x80 - first_special_) * 0x01010101)) & 0x80808080) == 0;
  }

 private:
  static constexpr std::uint32_t kSign = 0x80000000;
  static constexpr std::uint32_t kE5M2Infinity = 0x7C;

  int shift_;
  float gain_;
  std::uint32_t first_special_;
};

/// The top mantissa bit makes 2^-127 of the lowest code, and NaN of the highest.
NYBBLE_DEVICE float e8m0_value(std::uint32_t code) {
  return __uint_as_float((code << 23) | (code == 0 || code == 255 ? 1U << 22 : 0));
}

NYBBLE_DEVICE std::uint32_t load_scale(const ScaledView& matrix, std::int64_t index) {
  if (matrix.format.scale == Scale::f32)
    return static_cast<const std::uint32_t*>(matrix.scales)[index];
  return static_cast<const std::uint8_t*>(matrix.scales)[index];
}

NYBBLE_DEVICE float scale_value(Scale kind, std::uint32_t stored) {
  if (kind == Scale::f32) return __uint_as_float(stored);
  return kind == Scale::e4m3 ? CodeReader(Code::e4m3).value<8>(stored) : e8m0_value(stored);
}

/// `scale_index` down one column of groups, with its divisions done once.
class ScaleColumn {
 public:
  NYBBLE_DEVICE ScaleColumn(const ScaledView& matrix, int group)
      : swizzled_(matrix.layout == ScaleLayout::swizzled),
        band_rows_(swizzled_ ? kTileRows : matrix.format.scale_rows),
        first_(matrix.scale_index(0, group)),
        band_(matrix.scale_index(band_rows_, 0)) {}

  NYBBLE_DEVICE std::int64_t operator[](unsigned row) const {
    if (swizzled_) {
      const ScaledView tile{.cols = 1, .layout = ScaleLayout::swizzled};
      return first_ + (row / kTileRows * band_) + tile.scale_index(row % kTileRows, 0);
    }
    return first_ + ((band_rows_ == 1 ? row : row / band_rows_) * band_);
  }

 private:
  static constexpr unsigned kTileRows = 128;

  bool swizzled_;
  unsigned band_rows_;
  std::int64_t first_;
  std::int64_t band_;  ///< From a band of rows to the next.
};

/// The scales of one row of a `ScaledView`, without its global scale.
class ScaleRow {
 public:
  NYBBLE_DEVICE ScaleRow(const ScaledView& matrix, std::int64_t row)
      : matrix_(matrix),
        row_(row),
        group_steps_(ceil_div(static_cast<int>(matrix.group_cols()), kStepCols)) {}

  /// As it is stored.
  [[nodiscard]] NYBBLE_DEVICE std::uint32_t bits(int group) const {
    return load_scale(matrix_, matrix_.scale_index(row_, group));
  }

  [[nodiscard]] NYBBLE_DEVICE float at_step(int step) const {
    return scale_value(matrix_.format.scale, bits(step / group_steps_));
  }

 private:
  const ScaledView& matrix_;
  std::int64_t row_;
  int group_steps_;
};

/// The threads that share so many steps: a power of two, and at most a block.
NYBBLE_DEVICE int team_for(int steps) {
  return 1 << (32 - __clz(min(steps, kElementwiseThreads) - 1));
}

/// Deals the cells of a matrix to a row of the grid, in teams of threads. A team goes down a
/// column, so that most of its arithmetic on addresses is done once: `for_column(col)` returns what
/// is to be called with `(row, exists)`, equally often in all threads. Blocks that would get fewer
/// than `least_turns` leave the work to the others.
template <class ForColumn>
NYBBLE_DEVICE void for_each_cell(int rows, int cols, int team, int least_turns,
                                 ForColumn for_column) {
  const int block_teams = kElementwiseThreads / team;
  const auto blocks = static_cast<int>(
      min(ceil_div(std::int64_t{rows} * cols, block_teams * least_turns), std::int64_t{gridDim.x}));
  if (static_cast<int>(blockIdx.x) >= blocks) return;
  const int teams = blocks * block_teams;
  const int own = static_cast<int>(grid_thread()) / team;
  const int rows_at_once = max(teams / cols, 1);
  const int own_row = own / cols;
#pragma unroll 1
  for (int first_col = 0; first_col < cols; first_col += teams) {
    const int col = first_col + (own % cols);
    const int end = col < cols && own_row < rows_at_once ? rows : 0;
    const auto visit = for_column(col);
#pragma unroll 1
    for (int first = 0; first < rows; first += rows_at_once)
      visit(first + own_row, first + own_row < end);
  }
}

/// Joins the values of each `team` neighbouring threads, a power of two, in a fixed order. The
/// whole block calls it.
template <class T, class Join>
NYBBLE_DEVICE T join_team(T value, int team, Join join) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory is never initialized.
  __shared__ T parts[kElementwiseThreads / kLanes];
  for (int other = 1; other < min(team, kLanes); other *= 2)
    value = join(value, __shfl_xor_sync(kAllLanes, value, other));
  if (team <= kLanes) return value;
  __syncthreads();
  if (lane_index() == 0) parts[thread_index() / kLanes] = value;
  __syncthreads();
  const int first = (thread_index() & -team) / kLanes;
  value = parts[first];
  for (int i = 1; i < team / kLanes; ++i) value = join(value, parts[first + i]);
  return value;
}

}  // namespace nybble::cuda
