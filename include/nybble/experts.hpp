#pragma once

// A mixture-of-experts layer, and its three stages. Each token chooses `top_k` experts; choice j of
// token t is slot t * top_k + j. Sorting gives each slot a position, by expert and then by slot.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "nybble/export.h"
#include "nybble/matmul.hpp"
#include "nybble/packed_matrix.hpp"
#include "nybble/tensor.hpp"

namespace nybble {

inline constexpr std::int64_t kMaxExperts = 4096;

/// Packed matrices of one spec, equally far apart in one buffer.
class NYBBLE_API PackedExperts {
 public:
  /// The bytes from one expert to the next. `pack_into` may fill each in turn.
  static std::size_t stride_of(const MatrixSpec& spec, Device device);

  /// Views packed bytes on `device` without owning them.
  PackedExperts(const MatrixSpec& spec, std::int64_t count, Device device,
                std::span<const std::byte> memory);

  [[nodiscard]] const MatrixSpec& spec() const { return first_.spec(); }
  [[nodiscard]] Device device() const { return first_.device(); }
  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::size_t stride() const { return stride_; }
  [[nodiscard]] const std::byte* data() const { return first_.data(); }
  /// A view of one expert.
  PackedMatrix operator[](std::int64_t expert) const;

 private:
  friend NYBBLE_API PackedExperts pack(std::span<const QuantizedMatrix>, Device, const Context&);

  PackedMatrix first_;
  std::int64_t count_;
  std::size_t stride_;
  Buffer owned_;
};

/// Packs matrices of one spec into memory that the result and its copies own.
NYBBLE_API PackedExperts pack(std::span<const QuantizedMatrix> experts, Device device = {},
                              const Context& context = {});

/// The router's choices, in the device's memory.
struct Routing {
  std::int64_t tokens = 0;
  std::int64_t top_k = 0;
  const void* ids = nullptr;               ///< [tokens, top_k], contiguous.
  ElementType id_type = ElementType::i32;  ///< Or i64.
  /// If set, takes each id below `map_size` to one of this device's experts. A slot whose id or
  /// expert is out of range has no position, and contributes zero.
  const std::int32_t* expert_map = nullptr;
  std::int64_t map_size = 0;
};

/// The slots in order, in the device's memory.
struct ExpertOrder {
  std::int64_t tokens = 0;
  std::int64_t top_k = 0;
  std::int64_t experts = 0;
  /// [experts + 1]: expert e has the positions from offsets[e] up to offsets[e + 1].
  std::int32_t* offsets = nullptr;
  std::int32_t* slots = nullptr;      ///< [tokens * top_k]: the slot at each position, or -1.
  std::int32_t* positions = nullptr;  ///< [tokens * top_k]: each slot's position, or -1.

  [[nodiscard]] constexpr std::int64_t size() const { return tokens * top_k; }
};

/// Fills the order's three arrays.
NYBBLE_API void sort_by_expert(Device device, const Routing& routing, const ExpertOrder& order,
                               const Context& context = {});

/// For each position p of each expert e: D[p] = activation(A[row] * B[e]^T + bias[e]). Rows of D
/// past the last position are not written.
struct ExpertProblem {
  MatrixView
      a;  ///< [tokens, K] if `gather`, and the row is p's token; else [slots, K], and it is p.
  const PackedExperts* b = nullptr;
  MutableMatrixView d;  ///< [slots, N], or [slots, N/2] if gated.
  ExpertOrder order;
  bool gather = false;
  MatrixView bias{};  ///< [experts, N], or empty.
  // As in `Epilogue`.
  Activation activation = Activation::none;
  bool gated = false;
  float limit = Epilogue{}.limit;
};

NYBBLE_API void matmul(const ExpertProblem& problem, const Options& options = {});
NYBBLE_API std::size_t workspace_size(const ExpertProblem& problem, const Options& options = {});
NYBBLE_API std::string kernel_name(const ExpertProblem& problem, const Options& options = {});

/// y[t] is the sum of weights[t,j] * outputs[position of slot j of t], in f32 and in the order of
/// j.
NYBBLE_API void combine_experts(Device device, MatrixView outputs, const ExpertOrder& order,
                                MatrixView weights, MutableMatrixView y,
                                const Context& context = {});

/// The whole layer. Results between the stages have the type of x.
struct MixtureOfExperts {
  MatrixView x;  ///< [tokens, H]
  Routing routing;
  MatrixView weights;  ///< [tokens, top_k]
  const PackedExperts* gate_up =
      nullptr;                          ///< Each [2I, H] from `interleave`, or [I, H] if not gated.
  const PackedExperts* down = nullptr;  ///< Each [H', I]
  MutableMatrixView y;                  ///< [tokens, H']. May be x.
  MatrixView gate_up_bias{};            ///< A row for each expert, or empty.
  MatrixView down_bias{};
  Activation activation = Activation::silu;
  bool gated = true;
  float limit = Epilogue{}.limit;
};

NYBBLE_API void run(const MixtureOfExperts& layer, const Options& options = {});
/// Serves this many tokens or fewer.
NYBBLE_API std::size_t workspace_size(const MixtureOfExperts& layer, const Options& options = {});

}  // namespace nybble
