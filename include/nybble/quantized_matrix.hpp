#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <type_traits>

#include "nybble/context.hpp"
#include "nybble/device.hpp"
#include "nybble/export.h"
#include "nybble/format.hpp"

namespace nybble {

/// The arrays of the canonical form: row-major, and empty where the format has no use for them.
template <bool kMutable>
struct BasicPlanes {
  template <class T>
  using Span = std::span<std::conditional_t<kMutable, T, const T>>;

  Span<std::uint8_t> codes;          ///< [rows, code_stride], low bits first; padding is zero.
  Span<std::uint8_t> scales;         ///< [rows, groups] of `scale_bytes` each.
  Span<std::uint8_t> offsets;        ///< [rows, groups] of `offset_bytes` each.
  Span<std::uint16_t> block_scales;  ///< f16 [rows, blocks]
  Span<std::uint16_t> block_mins;    ///< f16 [rows, blocks]
  Span<float> code_table;            ///< [kCodeTableSize]
  Span<float> nested_table;          ///< [kNestedTableSize]
  Span<float> nested_scales;         ///< [ceil(rows * groups / kNestedRun)]
  Span<float> nested_offset;         ///< [1]
  Span<float> row_factors;           ///< [rows]
  /// [permuted_cols]: the column of W that each stored column holds, or -1 for padding, whose
  /// codes must be zero.
  Span<std::int32_t> permutation;
};
using Planes = BasicPlanes<false>;
using MutablePlanes = BasicPlanes<true>;

/// An [N,K] weight in the canonical form, in host memory. Immutable; copies share their values.
class NYBBLE_API QuantizedMatrix {
 public:
  /// Allocates zeroed planes, has `fill` write them, and checks what it wrote.
  QuantizedMatrix(const MatrixSpec& spec, const std::function<void(const MutablePlanes&)>& fill);

  [[nodiscard]] const MatrixSpec& spec() const { return spec_; }
  [[nodiscard]] const Format& format() const { return spec_.format; }
  [[nodiscard]] std::int64_t rows() const { return spec_.rows; }
  [[nodiscard]] std::int64_t cols() const { return spec_.cols; }
  [[nodiscard]] const Planes& planes() const { return planes_; }
  /// The bytes of all planes together.
  [[nodiscard]] std::size_t size() const;

  /// Writes the [N,K] weights, each rounded once to f32.
  void dequantize(std::span<float> weights, const Context& context = {}) const;
  /// Writes the K weights of one row.
  void dequantize_row(std::int64_t row, std::span<double> weights) const;

  /// True if the specs and every stored bit agree.
  bool operator==(const QuantizedMatrix& other) const;

 private:
  MatrixSpec spec_;
  Buffer storage_;
  Planes planes_;
};

/// Seeded random codes, with scales of the size that trained weights have. For tests and
/// benchmarks: it makes every format, with or without a quantizer, and quickly.
NYBBLE_API QuantizedMatrix random_matrix(const MatrixSpec& spec, std::uint64_t seed);

}  // namespace nybble
