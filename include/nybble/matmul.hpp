#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "nybble/context.hpp"
#include "nybble/export.h"
#include "nybble/packed_matrix.hpp"
#include "nybble/scaled_view.hpp"
#include "nybble/view.hpp"

namespace nybble {

enum class Precision : std::uint8_t {
  exact,  ///< Activations keep their precision.
  fast,   ///< Activations may be quantized on the fly, where that is quicker.
};

enum class Activation : std::uint8_t {
  none,
  relu,
  gelu,
  gelu_tanh,
  silu,
  /// gpt-oss's, and only for a gated product: g * sigmoid(1.702 g) * (u + 1), where the gate g is
  /// clamped to at most `Epilogue::limit`, and u to within that of 0.
  clamped_swiglu,
};

/// What becomes of P = A * B^T:  D = activation(alpha * P + beta * C + bias).
struct Epilogue {
  float alpha = 1;
  /// If set, a further factor of P, read from the device's memory when the kernel runs.
  const float* device_alpha = nullptr;
  float beta = 0;
  MatrixView c{};     ///< [M,N]. Not read if beta is 0. May be D itself; stride 0 repeats a row.
  VectorView bias{};  ///< [N], or empty.
  Activation activation = Activation::none;
  /// Takes B's rows as alternating gate and up projections. D is then [M,N/2], and with T the
  /// sum above, D[m,j] = activation(T[m,2j]) * T[m,2j+1].
  bool gated = false;
  float limit = 7;  ///< Of `clamped_swiglu`.
};

/// Replaces each row a of A by a * (weight + weight_offset) / sqrt(mean(a^2) + epsilon), which may
/// be rounded to A's type.
struct RmsNorm {
  VectorView weight;  ///< [K]
  float epsilon = 1e-6F;
  float weight_offset = 0;  ///< Gemma's is 1.
};

/// One product. All memory is on B's device; A, C, D and the bias may each have their own type.
struct Problem {
  MatrixView a{};                   ///< [M,K]. Must not overlap D.
  const PackedMatrix* b = nullptr;  ///< [N,K]
  MutableMatrixView d{};            ///< [M,N]
  Epilogue epilogue{};
  /// If set, only this many of the M rows of D are written. Read from the device's memory when
  /// the kernel runs, so that one captured graph serves a batch whose size varies.
  const std::int32_t* device_rows = nullptr;
  std::optional<RmsNorm> norm{};  ///< For an A of floats.

  // Block-scaled matrices. Each takes the place of `a`, `b` or `d`, which must then be left empty.
  std::optional<ScaledView> scaled_a{};
  std::optional<ScaledView> scaled_b{};  ///< For a B that is used once, and not worth packing.
  /// Receives the f32 result as `quantize_into` rounds it by the rule `cutlass`.
  std::optional<MutableScaledView> scaled_d{};

  [[nodiscard]] std::int64_t m() const { return scaled_a ? scaled_a->rows : a.rows; }
  [[nodiscard]] std::int64_t n() const { return scaled_b ? scaled_b->rows : b->rows(); }
  [[nodiscard]] std::int64_t k() const { return scaled_b ? scaled_b->cols : b->cols(); }
  [[nodiscard]] Device device() const { return scaled_b ? scaled_b->device : b->device(); }
};

struct Options {
  Precision precision = Precision::exact;
  /// Makes a row's bits independent of M and of the other rows.
  bool batch_invariant = false;
  Context context{};
  /// Scratch memory on the device, of at least `workspace_size` bytes, with any alignment and
  /// contents. Calls that may overlap in time need one each. If empty, nybble finds its own.
  std::span<std::byte> workspace{};
};

/// Computes a group of problems on one device. On a GPU the work is queued on the context's
/// stream, without synchronizing. Nothing is computed unless every problem is valid. The problems
/// may run at the same time, so none may read what another writes.
NYBBLE_API void matmul(std::span<const Problem> problems, const Options& options = {});
inline void matmul(const Problem& problem, const Options& options = {}) {
  matmul({&problem, 1}, options);
}

/// A workspace size that serves these problems with these options, and any with fewer rows of A.
/// Only shapes and types count: the pointers of A, C, D and the bias may be null.
NYBBLE_API std::size_t workspace_size(std::span<const Problem> problems,
                                      const Options& options = {});
inline std::size_t workspace_size(const Problem& problem, const Options& options = {}) {
  return workspace_size({&problem, 1}, options);
}

/// The kernel that `matmul` chooses, as "device/path/loop/details": "cuda/sm_90/plain/int4".
/// Where a group takes several, their names are joined by " + ". Without rows it is "none".
NYBBLE_API std::string kernel_name(std::span<const Problem> problems, const Options& options = {});
inline std::string kernel_name(const Problem& problem, const Options& options = {}) {
  return kernel_name({&problem, 1}, options);
}

}  // namespace nybble
