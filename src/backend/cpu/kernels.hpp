#pragma once

// What the driver, compiled once, and the loops, compiled for each instruction set, agree on.
//
//     panel   one row of B for each lane of a vector
//     strip   `kStripPanels` panels, stored and multiplied together: the layout's "panel"
//     slab    a range of a strip's columns, small enough to stay in L1 once decoded
//     step    columns of a slab that share their scales: a group, or an equal part of one

#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>

#include "backend/cpu/minifloats.hpp"
#include "backend/cpu/row_kernels.hpp"
#include "backend/cpu/tile_map.hpp"
#include "layout/packed_layout.hpp"
#include "nybble/matmul.hpp"

namespace nybble::cpu {

inline constexpr int kCacheLine = 64;
/// Also the most activations that share an int8 scale.
inline constexpr int kMaxStepCols = 128;

/// The largest power of two that divides a group, and is at most `kMaxStepCols`.
constexpr int step_cols_of(const Format& format) { return std::gcd(format.group, kMaxStepCols); }

constexpr bool has_zeros(const Format& format) {
  return format.offset == Offset::zero_point || format.offset == Offset::float_zero;
}

/// B, and what the loops need of it in every slab.
struct Weights {
  Weights(const PackedMatrix& matrix, int lanes, int max_slab_cols);

  const std::byte* data;
  PackedLayout layout;
  int slab_cols;  ///< Evened out, so that the last slab is no sliver.
  int step_cols;
  bool has_zeros;  ///< Whether each group has its own.
  bool has_biases;
  /// V(q) for 4-bit codes.
  alignas(kCacheLine) std::array<float, kCodeTableSize> values{};
  /// A 4-bit table of integers as unsigned bytes: V(q) = (bytes[q] - zero) * unit.
  std::array<std::uint8_t, kCodeTableSize> bytes{};
  float unit = 1;
  /// The byte that stands for 0, unless groups have their own.
  int zero = 0;
  bool a_fits_bytes = false;  ///< See the function of that name.

  [[nodiscard]] const Format& format() const { return layout.spec.format; }
};

struct Slab {
  std::int64_t strip;
  const std::byte* codes;
  const std::byte* records;  ///< Of the whole strip.
  std::int64_t first_group;
  std::int64_t first_group_cols;  ///< From the slab's start to that group's end.
  unsigned chunks;                ///< Even.
  unsigned steps;                 ///< The last may be short.
  /// What the next slab reads, which is prefetched.
  std::span<const std::byte> codes_ahead;
  std::span<const std::byte> records_ahead;
};

/// Rows of A, as a loop's `prepare` left them for one slab, and their sums with one strip.
struct Rows {
  const std::byte* prepared;
  float* sums;  ///< [count][kStripPanels * lanes]
  int count;
  /// This call's share of the rows' next slab, which is prefetched.
  std::span<const std::byte> ahead;
};

struct Loop {
  int max_slab_cols;
  int row_bytes;   ///< Of a prepared row, in each slab.
  int tile_rows;   ///< `multiply` is best at multiples of this, and may touch rows up to the next.
  int block_rows;  ///< The most rows that one call of `multiply` should take.
  /// Converts a row of A into its slabs, which are `slab_pitch` bytes apart.
  void (*prepare)(const Weights& weights, MatrixView row, std::byte* prepared,
                  std::int64_t slab_pitch);
  /// Adds the rows' products with the slab to their sums.
  void (*multiply)(const Weights& weights, const Slab& slab, Rows rows);
};

/// The most that an inner loop keeps in registers.
struct TileLimits {
  int rows;
  int accumulators;
};

/// Applies the epilogue to some rows' sums with one strip, and writes them to D.
using Finish = void (*)(const Problem& problem, const Weights& weights, const float* sums,
                        std::int64_t first_row, int rows, std::int64_t strip);

/// The loops of one arithmetic.
struct Loops {
  Loop few_rows;      ///< Decodes weights in registers, again for every tile of rows.
  Loop many_rows;     ///< Decodes a slab into L1 once.
  int most_few_rows;  ///< Up to here `few_rows` is the quicker.
};

struct FloatKernels {
  int lanes;
  Loops loops;
  Finish finish;
  RowKernels rows;
};

// Each is defined by the file of that name in paths/. Reading them is safe on any CPU.
// clang-format off
namespace generic    { extern const FloatKernels kFloat; }
namespace avx2       { extern const FloatKernels kFloat; extern const Loops kInt8; }
namespace avxvnni    { extern const Loops kInt8; }
namespace avx512     { extern const FloatKernels kFloat; extern const Loops kInt8; }
namespace avx512bf16 { extern const FloatKernels kFloat; extern const Loops kInt8; extern const Loop kBf16;
                       extern const Loop kTableBf16; }
namespace amx        { extern const Loop kBf16; extern const Loop kLongSteps; }
namespace neon       { extern const FloatKernels kFloat; }
namespace dotprod    { extern const Loops kInt8; }
namespace i8mm       { extern const Loops kInt8; }
// clang-format on

}  // namespace nybble::cpu
