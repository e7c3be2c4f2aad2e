#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "nybble/context.hpp"
#include "nybble/export.h"
#include "nybble/packed_matrix.hpp"
#include "nybble/view.hpp"

namespace nybble {

enum class Precision : std::uint8_t {
  exact,  ///< Activations keep their precision.
  fast,   ///< Activations may be quantized on the fly, where that is quicker.
};

enum class Activation : std::uint8_t { none, relu, gelu, gelu_tanh, silu };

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
};

/// One product. All memory is on B's device; A, C, D and the bias may each have their own type.
struct Problem {
  MatrixView a;                     ///< [M,K]. Must not overlap D.
  const PackedMatrix* b = nullptr;  ///< [N,K]
  MutableMatrixView d;              ///< [M,N]
  Epilogue epilogue{};
  /// If set, only this many of the M rows of D are written. Read from the device's memory when
  /// the kernel runs, so that one captured graph serves a batch whose size varies.
  const std::int32_t* device_rows = nullptr;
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
/// stream, without synchronizing. Nothing is computed unless every problem is valid.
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
NYBBLE_API std::string kernel_name(const Problem& problem, const Options& options = {});

}  // namespace nybble
