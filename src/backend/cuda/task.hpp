#pragma once

// A main loop multiplies floats by packed weights, into floats. Any other product becomes one of
// those, with small kernels before and after it:
//
//     pack B  ->  prepare A  ->  main loop  ->  finish  ->  round D
//
// The block-scaled loop multiplies codes, and restages A and B in place of the first two.
//
// A `Task` tells each of them where its data are. The host works it out for a single product, and
// a kernel for the members of a group.

#include <cstddef>
#include <cstdint>

#include "backend/cuda/addresses.hpp"
#include "backend/cuda/arguments.hpp"
#include "backend/cuda/route.hpp"
#include "backend/cuda/scaled_operand.hpp"
#include "nybble/device_group.hpp"

namespace nybble::cuda {

/// An A of floats, and the order in which B's stored columns want it.
struct Source {
  MatrixView matrix;
  const std::int32_t* permutation;  ///< May be null.
  int stored_cols;

  /// The column of A that goes with a stored column, or -1 for padding.
  [[nodiscard]] constexpr int column(int stored) const {
    if (stored >= stored_cols) return -1;
    return permutation != nullptr ? permutation[stored] : stored;
  }
};

/// What a main loop sees.
struct Operands {
  Weights b;
  Source a;
  Output out;
};

/// Decodes or normalizes A, in the main loop's type and order.
struct Preparing {
  Source from;        ///< For a scaled A, only its shape and order.
  ScaledView scaled;  ///< Without codes if A is floats.
  RmsNorm norm;
  MutableMatrixView to;
  float* factors;  ///< If set, takes from each token a factor that `to`'s type could not hold.
  /// A's global scale joins the epilogue's `device_alpha` in `alpha`.
  const float* device_alpha;
  float* alpha;
  bool keeps_codes;  ///< Of fp8, which `to` then gets in place of floats.
};

/// Packs a B that came as codes and scales.
struct Packing {
  ScaledView from;
  std::byte* image;
};

/// Applies the tokens' factors to the main loop's sums, and then the epilogue.
struct Finishing {
  MatrixView sums;
  const float* factors;  ///< May be null.
  Output out;
};

/// Rounds floats to codes and scales.
struct Rounding {
  MatrixView from;
  MutableScaledView to;
  const std::int32_t* device_rows;
};

/// Of `find_global_scale`.
enum class ScalePhase : std::uint8_t { whole, clear, gather, convert };

/// `Task{}` has nothing to do.
struct Task {
  Packing packing;
  Preparing preparing;
  Operands loop;
  ScaledOperands scaled;
  Finishing finishing;
  Rounding rounding;
};

/// One task, or a table of them in the device's memory.
struct Tasks {
  Task only;
  const Task* table = nullptr;
  int count = 1;
};

/// What a `Pattern` leaves open.
struct Member : GroupMember {
  GlobalScale a_global;
  GlobalScale b_global;
  GlobalScale d_global;
  const float* device_alpha;
  const std::int32_t* device_rows;
  DType c_type;
  DType bias_type;
  std::byte* scratch;  ///< Of `TaskScratch::size` bytes.
};

/// Where a task keeps what passes between its kernels. Nothing shrinks as M, N or K grows.
struct TaskScratch {
  std::int64_t image = 0;
  std::int64_t alpha = 0;
  std::int64_t prepared = 0;
  std::int64_t factors = 0;
  std::int64_t staged_a = 0;
  std::int64_t staged_b = 0;
  std::int64_t sums = 0;
  std::int64_t result = 0;
  std::int64_t size = 0;
  std::int64_t stride;  ///< Of the sums and the result, which are f32.

  constexpr TaskScratch(const Route& route, std::int64_t tokens, const ImageLayout& b)
      : stride(round_up(b.packed.spec.rows, 4)) {
    const auto append = [this](bool present, std::int64_t bytes) {
      const std::int64_t start = size;
      if (present) size += round_up(bytes, Buffer::kAlignment);
      return start;
    };
    constexpr std::int64_t kFloat = sizeof(float);
    image = append(route.packs, b.size);
    alpha = append(route.prepares, kFloat);
    prepared = append(route.prepares, tokens * b.packed.padded_cols() * size_of(route.type));
    factors = append(route.prepares, kFloat * round_up(tokens, kFp8Tokens));
    if (route.restages) {
      // Staged, A and B have one width and one group.
      const MatrixSpec& spec = b.packed.spec;
      staged_a = append(
          true, staged_bytes(staged_shape(spec.format, tokens, spec.cols, route.scaled_bits)));
      staged_b = append(
          true, staged_bytes(staged_shape(spec.format, spec.rows, spec.cols, route.scaled_bits)));
    }
    sums = append(route.finishes, kFloat * tokens * stride);
    result = append(route.rounds, kFloat * tokens * stride);
  }
};

NYBBLE_ANYWHERE bool rows_aligned(const MatrixView& matrix, int bytes) {
  return is_aligned(matrix.data, bytes) &&
         (matrix.rows == 1 || matrix.stride * size_of(matrix.dtype) % bytes == 0);
}

NYBBLE_ANYWHERE Output output_of(const MutableMatrixView& d, const Epilogue& epilogue,
                                 const std::int32_t* device_rows, int rows) {
  const bool d_fits =
      epilogue.gated ? d.dtype != DType::f32 : rows_aligned(d, 2 * size_of(d.dtype));
  const bool c_fits =
      epilogue.beta == 0 || (epilogue.c.dtype != DType::f32 && rows_aligned(epilogue.c, 4));
  return {d, epilogue, device_rows, rows,
          rows % 2 == 0 && d_fits && c_fits && epilogue.activation != Activation::gelu};
}

NYBBLE_ANYWHERE Weights weights_of(const std::byte* bytes, const ImageLayout& image) {
  const PackedLayout& layout = image.packed;
  const Format& format = layout.spec.format;
  return {.codes = bytes,
          .records = bytes + layout.records,
          .row_ranges = array_at<RowRange>(bytes, image.row_ranges),
          .unit_table = array_at<float>(bytes, image.unit_table),
          .nested_table = array_at<float>(bytes, layout.nested_table),
          .nested_offset = array_at<float>(bytes, layout.nested_offset),
          .nested_scales = array_at<float>(bytes, layout.nested_scales),
          .panel_record_bytes = layout.panel_record_bytes,
          .panels = static_cast<int>(layout.panels),
          .tiles = static_cast<int>(layout.tiles),
          .groups = static_cast<int>(layout.spec.groups()),
          .group_steps = Divisor(layout.group_cols / kStepCols),
          .record = layout.record,
          .floats = FloatPair::of(format.scale),
          .scale = format.scale,
          .offset = format.offset,
          .odd_steps = layout.group_cols / kStepCols % 2 != 0};
}

NYBBLE_ANYWHERE Source source_of(const MatrixView& a, const std::byte* bytes,
                                 const PackedLayout& b) {
  return {a, b.spec.permuted_cols != 0 ? array_at<std::int32_t>(bytes, b.permutation) : nullptr,
          static_cast<int>(b.spec.stored_cols())};
}

constexpr MatrixSpec spec_of(const Pattern& pattern, const GroupMember& member) {
  return {pattern.b.format, member.n, member.k, pattern.row_factor,
          pattern.b.scaled ? 0 : member.permuted_cols};
}

NYBBLE_ANYWHERE ScaledOperands scaled_operands_of(const Pattern& pattern, const Route& route,
                                                  const Member& member, const PackedLayout& layout,
                                                  const TaskScratch& at) {
  const ScaledView a = pattern.a.view(member.a, member.a_scales, member.m, member.k,
                                      member.a_stride, member.a_global);
  ScaledView b = pattern.b.view(member.b, member.b_scales, member.n, member.k, member.b_stride,
                                member.b_global);
  const auto* image = static_cast<const std::byte*>(member.b);
  const bool packed = !pattern.b.scaled;
  if (packed) b.scales = image + layout.records;
  return {scaled_operand(a, false, route.scaled_bits, member.scratch + at.staged_a),
          scaled_operand(b, packed, route.scaled_bits, member.scratch + at.staged_b),
          pattern.row_factor, packed ? array_at<float>(image, layout.row_factors) : nullptr,
          pattern.d.view(member.d, member.d_scales, member.m, member.n, member.d_stride,
                         member.d_global)};
}

/// `task` starts with nothing to do.
NYBBLE_ANYWHERE void fill_task(Task& task, const Pattern& pattern, const Route& route,
                               const Member& member) {
  const ImageLayout image(spec_of(pattern, member));
  const TaskScratch at(route, member.m, image);
  const auto floats = [&](std::int64_t position) {
    return array_at<float>(member.scratch, position);
  };
  const int d_cols = pattern.gated ? member.n / 2 : member.n;

  const auto* b = static_cast<const std::byte*>(member.b);
  if (route.packs) {
    task.packing = {pattern.b.view(member.b, member.b_scales, member.n, member.k, member.b_stride,
                                   member.b_global),
                    member.scratch + at.image};
    b = task.packing.image;
  }
  task.loop.b = weights_of(b, image);
  if (route.scaled_bits != 0)
    task.scaled = scaled_operands_of(pattern, route, member, image.packed, at);

  Epilogue epilogue{.alpha = member.alpha,
                    .device_alpha = member.device_alpha,
                    .beta = member.beta,
                    .c = {member.c, member.c_type, member.m, member.n, member.c_stride},
                    .bias = {member.bias, member.bias_type, member.bias != nullptr ? member.n : 0},
                    .activation = pattern.activation,
                    .gated = pattern.gated,
                    .limit = pattern.limit};

  task.loop.a =
      source_of({member.a, pattern.a.type, member.m, member.k, member.a_stride}, b, image.packed);
  Preparing& preparing = task.preparing;
  if (pattern.a.scaled) {
    preparing.scaled = pattern.a.view(member.a, member.a_scales, member.m, member.k,
                                      member.a_stride, member.a_global);
  }
  if (route.prepares) {
    const std::int64_t cols = image.packed.padded_cols();
    preparing.from = task.loop.a;
    preparing.to = {member.scratch + at.prepared, route.type, member.m, cols};
    if (route.factors || route.keeps_codes) preparing.factors = floats(at.factors);
    preparing.keeps_codes = route.keeps_codes;
    preparing.device_alpha = member.device_alpha;
    epilogue.device_alpha = preparing.alpha = floats(at.alpha);
    task.loop.a = {preparing.to, nullptr, static_cast<int>(cols)};
  }

  MutableMatrixView d{member.d, pattern.d.type, member.m, d_cols, member.d_stride};
  if (route.rounds) {
    d = {floats(at.result), DType::f32, member.m, d_cols, at.stride};
    task.rounding = {d,
                     pattern.d.view(member.d, member.d_scales, member.m, d_cols, member.d_stride,
                                    member.d_global),
                     member.device_rows};
  }
  task.loop.out = output_of(d, epilogue, member.device_rows, member.n);
  if (route.finishes) {
    const MutableMatrixView sums{floats(at.sums), DType::f32, member.m, member.n, at.stride};
    task.finishing = {sums, route.factors ? preparing.factors : nullptr, task.loop.out};
    task.loop.out = output_of(sums, {}, member.device_rows, member.n);
  }
}

}  // namespace nybble::cuda
