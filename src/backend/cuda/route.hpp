#pragma once

// Choosing what runs around the main loop, and in which type that multiplies. Like the choice of a
// plan, it is a pure function of plain data.

#include <cstdint>
#include <optional>

#include "nybble/matmul.hpp"

namespace nybble::cuda {

struct Capabilities;

/// How an operand is stored.
struct Storage {
  bool scaled = false;      ///< As a `ScaledView`. If not, A and D are floats, and B is packed.
  DType type = DType::f32;  ///< Of floats. A scaled operand counts as f32.
  Format format{};
  ScaleLayout layout = ScaleLayout::plain;
  bool global_divides = false;

  template <class Void>
  [[nodiscard]] constexpr BasicScaledView<Void> view(Void* codes, Void* scales, std::int64_t rows,
                                                     std::int64_t cols, std::int64_t stride,
                                                     GlobalScale global) const {
    return {format, codes, scales, rows, cols, stride, layout, global};
  }
  bool operator==(const Storage&) const = default;
};

/// What products must have in common to share their launches.
struct Pattern {
  Storage a;
  Storage b;
  Storage d;
  RowFactor row_factor = RowFactor::none;  ///< B's.
  bool normalized = false;
  Activation activation = Activation::none;
  bool gated = false;
  float limit = 0;

  static Pattern of(const Problem& problem);
  bool operator==(const Pattern&) const = default;
};

/// Which of a `Task`'s kernels run.
struct Route {
  DType type = DType::f32;  ///< Of A, as the main loop gets it.
  bool packs = false;
  bool prepares = false;
  bool factors = false;  ///< Each token's sums still lack a factor, which `type` could not hold.
  bool finishes = false;
  bool rounds = false;
  bool keeps_codes = false;  ///< A is not decoded, as the plan is one for the fp8 loop.
  int scaled_bits = 0;       ///< If not 0, the block-scaled loop multiplies, in codes so wide.
  bool restages = false;
};

/// A few outputs are held to the error bound one by one, and over a few columns the roundings of
/// 16-bit weights do not average out.
inline constexpr int kTinyCols = 31;
constexpr bool is_tiny(std::int64_t rows, std::int64_t cols) {
  return rows < 256 && cols <= kTinyCols;
}

/// True if the 16-bit loops round no weight of such a matrix.
constexpr bool decodes_exactly(const Format& format, bool one_group) {
  if (format.has_code_table()) return false;
  if (format.offset != Offset::none && format.offset != Offset::zero_point) return false;
  // A row's only scale is applied to its sums.
  if (one_group) return true;
  return format.code != Code::integer &&
         (format.scale == Scale::e4m3 || format.scale == Scale::e8m0);
}

/// The route that keeps the promised accuracy for every B up to this size.
Route choose_route(const Capabilities& gpu, const Pattern& pattern, const MatrixSpec& b,
                   Precision precision);

/// The route through the block-scaled loop, if the product is to take it. One that does not with
/// some `tokens` does not with fewer.
std::optional<Route> scaled_route(const Capabilities& gpu, const Pattern& pattern,
                                  const MatrixSpec& b, std::int64_t tokens, bool batch_invariant);

/// True if A is already what the fp8 loop takes, but for the order of its codes.
bool has_fp8_codes(const Pattern& pattern, const MatrixSpec& b);

}  // namespace nybble::cuda
