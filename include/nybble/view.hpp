#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>

#include "nybble/export.h"

namespace nybble {

/// The type of activations, outputs, biases and float weights.
enum class DType : std::uint8_t { f32, f16, bf16 };

constexpr int size_of(DType dtype) { return dtype == DType::f32 ? 4 : 2; }
NYBBLE_API std::string_view name_of(DType dtype);
NYBBLE_API DType parse_dtype(std::string_view name);

/// A row-major matrix in memory that the caller owns. `data` need only be aligned to an element.
template <class Void>
struct BasicMatrixView {
  Void* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t stride = cols;  ///< Elements from one row to the next.

  template <std::same_as<const void> Const>
  // NOLINTNEXTLINE(google-explicit-constructor): adding const is implicit, as for a pointer.
  constexpr operator BasicMatrixView<Const>() const {
    return {data, dtype, rows, cols, stride};
  }
};
using MatrixView = BasicMatrixView<const void>;
using MutableMatrixView = BasicMatrixView<void>;

/// A contiguous vector in memory that the caller owns.
struct VectorView {
  const void* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t size = 0;
};

/// Copies between two host matrices of one shape, rounding to nearest even.
NYBBLE_API void convert(MatrixView from, MutableMatrixView to);

}  // namespace nybble
