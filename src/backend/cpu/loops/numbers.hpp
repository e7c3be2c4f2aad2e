#pragma once

// Arrays of any float type, and sums across lanes.

namespace nybble::cpu::NYBBLE_PATH {

inline F32 read_floats(const void* from, DType dtype) {
  if (dtype == DType::f32) return read<F32>(from);
  return dtype == DType::f16 ? read_f16(from) : as<F32>(read_u16(from) << 16);
}

inline U32 to_bf16(F32 values) {
  const U32 bits = as<U32>(values);
  const U32 rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return (bits & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FC0 : rounded;
}

/// Rounds to nearest even.
inline void write_floats(void* to, DType dtype, F32 values) {
  switch (dtype) {
    case DType::f32: write(to, values); break;
    case DType::f16: write_f16(to, values); break;
    case DType::bf16: write_u16(to, to_bf16(values)); break;
  }
}

/// A vector from one row of a matrix. Columns past its end are not touched, and read as 0.
inline F32 read_floats(MatrixView matrix, std::int64_t row, std::int64_t col) {
  if (col >= matrix.cols) return F32{};
  const int size = size_of(matrix.dtype);
  const auto* from =
      static_cast<const std::byte*>(matrix.data) + (((row * matrix.stride) + col) * size);
  if (col + kLanes <= matrix.cols) [[likely]]
    return read_floats(from, matrix.dtype);
  std::byte padded[kVectorBytes] = {};
  std::memcpy(padded, from, (matrix.cols - col) * size);
  return read_floats(padded, matrix.dtype);
}

inline void write_floats(MutableMatrixView matrix, std::int64_t row, std::int64_t col, F32 values) {
  if (col >= matrix.cols) return;
  const int size = size_of(matrix.dtype);
  auto* to = static_cast<std::byte*>(matrix.data) + (((row * matrix.stride) + col) * size);
  if (col + kLanes <= matrix.cols) [[likely]] {
    write_floats(to, matrix.dtype, values);
    return;
  }
  std::byte padded[kVectorBytes];
  write_floats(padded, matrix.dtype, values);
  std::memcpy(to, padded, (matrix.cols - col) * size);
}

/// Combines all lanes, and leaves the result in each.
template <class Vector, class Combine>
Vector across_lanes(Vector vector, const Combine& combine) {
  unroll<__builtin_ctz(kLanes)>([&](int level) {
    vector = combine(vector, as<Vector>(permute(as<U32>(vector), lane_numbers() ^ (1U << level))));
  });
  return vector;
}

template <class Vector>
auto sum_of_lanes(Vector vector) {
  return across_lanes(vector, [&](Vector a, Vector b) { return a + b; })[0];
}

/// Copies `count` columns of a row of A as floats, in the order in which B stores its columns.
/// Padding becomes 0.
inline void read_activations(const Weights& weights, MatrixView row, std::int64_t first, int count,
                             float* to) {
  const std::int64_t permuted = weights.layout.spec.permuted_cols;
  if (permuted == 0) {
    for (int i = 0; i < count; i += kLanes) write(to + i, read_floats(row, 0, first + i));
    return;
  }
  const std::byte* permutation = weights.data + weights.layout.permutation;
  const auto collect = [&](auto zero, std::byte* elements, int offset) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::int64_t at = first + offset + lane;
      const std::int32_t col = at < permuted ? load<std::int32_t>(permutation, at) : -1;
      store(elements, lane, col < 0 ? zero : load<decltype(zero)>(row.data, col));
    }
  };
  for (int i = 0; i < count; i += kLanes) {
    std::byte elements[kVectorBytes];
    if (row.dtype == DType::f32) {
      collect(std::uint32_t{}, elements, i);
    } else {
      collect(std::uint16_t{}, elements, i);
    }
    write(to + i, read_floats(elements, row.dtype));
  }
}

/// Calls `convert(floats, cols, slab)` for each slab of a row of A. `cols` is whole steps.
template <class Row, class Convert>
void prepare_slabs(const Weights& weights, MatrixView row, std::byte* prepared,
                   std::int64_t slab_pitch, const Convert& convert) {
  const std::int64_t total = round_up(weights.layout.padded_cols(), weights.step_cols);
  for (std::int64_t first = 0; first < total; first += weights.slab_cols, prepared += slab_pitch) {
    alignas(kVectorBytes) float floats[Row::kCols];
    const int cols = static_cast<int>(std::min<std::int64_t>(weights.slab_cols, total - first));
    read_activations(weights, row, first, cols, floats);
    convert(floats, cols, *reinterpret_cast<Row*>(prepared));
  }
}

}  // namespace nybble::cpu::NYBBLE_PATH
