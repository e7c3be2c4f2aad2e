#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "format/block_quantizer.hpp"
#include "format/code_stream.hpp"
#include "nybble/matmul.hpp"

namespace nybble::cpu {

template <class Void>
BasicMatrixView<Void> rows_of(BasicMatrixView<Void> matrix, std::int64_t first,
                              std::int64_t count = 1) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  matrix.data = static_cast<Byte*>(matrix.data) + (first * matrix.stride * size_of(matrix.dtype));
  matrix.rows = count;
  return matrix;
}

/// What loops/rows.hpp compiles for each vector width.
struct RowKernels {
  /// Writes whole vectors.
  void (*normalize)(MatrixView row, const RmsNorm& norm, float* to);
  /// As `magnitude_bits` has it.
  std::uint32_t (*largest_finite)(MatrixView row);
  /// Writes the codes and the scales of row `index`.
  void (*quantize)(MatrixView row, BlockQuantizer quantizer, const MutableScaledView& to,
                   std::int64_t index);
  /// Writes one token's row of y, from its own `positions`.
  void (*combine)(MatrixView outputs, const std::int32_t* positions, MatrixView weights,
                  MutableMatrixView y, std::int64_t token);
};

}  // namespace nybble::cpu
