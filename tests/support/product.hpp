#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <ostream>
#include <string>

#include "nybble/matmul.hpp"
#include "nybble/quantized_matrix.hpp"
#include "support/environment.hpp"
#include "support/families.hpp"
#include "support/operand.hpp"
#include "support/scaled_operand.hpp"

namespace nybble::test {

/// Where C comes from.
enum class Addend : std::uint8_t { separate, in_place, one_row };

/// A description of one call, from which seeded operands are made.
struct Case {
  Family family{};
  std::int64_t m = 1;
  std::int64_t n = 1;
  std::int64_t k = 1;
  DType a = DType::f32;
  DType d = a;
  Precision precision = Precision::exact;
  bool batch_invariant = false;
  Placement placement{};  ///< Of A, C, D and the bias.
  bool outliers = false;  ///< One channel of A in 512 is 100 times larger.

  float alpha = 1;
  std::optional<float> device_alpha{};
  float beta = 0;
  Addend addend = Addend::separate;
  DType c = d;
  std::optional<DType> bias{};
  Activation activation = Activation::none;
  bool gated = false;
  std::optional<std::int32_t> device_rows{};
  std::optional<DType> norm{};  ///< The type of an RMSNorm's weight.

  // Each takes the place of its floats, or of `family`.
  std::optional<Scaling> scaled_a{};
  std::optional<Scaling> scaled_b{};
  std::optional<Scaling> scaled_d{};

  std::uint64_t seed = 1;
};
std::ostream& operator<<(std::ostream& out, const Case& test);

/// A case's operands on the device under test, and the problem that multiplies them.
class Product {
 public:
  /// With random weights.
  explicit Product(const Case& test);
  /// With these weights, whose shape must be the case's.
  Product(const Case& test, const QuantizedMatrix& weights);
  Product(const Product&) = delete;
  Product& operator=(const Product&) = delete;
  ~Product() = default;

  /// Gives D the contents that it has before any call.
  void reset();
  /// Resets D, multiplies, and returns D's bytes.
  Bytes run();
  /// Holds D against the reference and its promised bound, and checks that the kernel that is due
  /// was chosen and that nothing else was written.
  [[nodiscard]] testing::AssertionResult verify();
  [[nodiscard]] testing::AssertionResult run_and_verify();
  /// The case and its kernel.
  [[nodiscard]] std::string describe() const;

  [[nodiscard]] Operand& a() { return a_; }
  [[nodiscard]] Operand& d() { return d_; }
  [[nodiscard]] ScaledOperand& scaled_a() { return scaled_a_.value(); }
  [[nodiscard]] ScaledOperand& scaled_d() { return scaled_d_.value(); }
  /// D's bytes, whatever its kind.
  [[nodiscard]] Bytes result() const { return scaled_d_ ? scaled_d_->bytes() : d_.bytes(); }
  [[nodiscard]] const QuantizedMatrix& weights() const { return weights_; }
  [[nodiscard]] const GuardedMemory& packed_memory() const { return packed_memory_; }
  [[nodiscard]] Problem& problem() { return problem_; }
  [[nodiscard]] Options& options() { return options_; }

 private:
  [[nodiscard]] Epilogue epilogue_over(MatrixView c, const void* bias,
                                       const float* device_alpha) const;
  void add_scaled_operands();
  [[nodiscard]] double error(std::int64_t rows);
  [[nodiscard]] double bound() const;

  Case case_;
  Device device_ = test_device();
  QuantizedMatrix weights_;
  GuardedMemory packed_memory_;
  PackedMatrix packed_;
  Operand a_;
  Operand d_;
  std::optional<Operand> c_;
  std::optional<Operand> bias_;
  std::optional<Operand> norm_;
  std::optional<ScaledOperand> scaled_a_;
  std::optional<ScaledOperand> scaled_b_;
  std::optional<ScaledOperand> scaled_d_;
  std::optional<GuardedMemory> device_alpha_;
  std::optional<GuardedMemory> device_rows_;
  Problem problem_;
  Options options_;
};

/// Builds, runs and verifies a case.
testing::AssertionResult passes(const Case& test);

}  // namespace nybble::test
