// The seeded operands of a call that is checked and timed.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "nybble/device_group.hpp"
#include "timing/device_matrix.hpp"

namespace nybble::cli {

inline DType default_dtype(Device device) { return device == Device{} ? DType::f32 : DType::bf16; }

/// Floats, or a block-scaled format.
struct OperandType {
  DType dtype = DType::bf16;  ///< With a format, that of the floats around it.
  std::optional<Format> format{};

  static OperandType parse(std::string_view name);
  [[nodiscard]] std::string name() const {
    return format ? format->name() : std::string(name_of(dtype));
  }
};

/// A call, but for its weights and M.
struct Recipe {
  std::optional<OperandType> a;
  std::optional<OperandType> d;
  std::optional<DType> c;
  std::optional<float> alpha;
  std::optional<float> beta;
  bool bias = false;
  Activation activation = Activation::none;
  bool gated = false;
  bool norm = false;
  std::optional<Scale> d_scale;
  std::optional<float> norm_constant;
  bool plain_scales = false;
  bool unpacked_b = false;
  bool device_group = false;
  Precision precision = Precision::exact;
  bool batch_invariant = false;

  [[nodiscard]] OperandType a_type(Device device) const {
    return a.value_or(OperandType{default_dtype(device)});
  }
  [[nodiscard]] OperandType d_type(Device device) const;
  /// A view without memory.
  [[nodiscard]] MutableScaledView scaled_shape(const Format& format, std::int64_t rows,
                                               std::int64_t cols, Device device) const;
};

/// What a product of a group has for itself, beside its weight.
struct Member {
  std::int64_t m;
  float alpha;
  float beta;
};

/// Everything in a problem but its weight.
class Operands {
 public:
  Operands(Device device, const MatrixSpec& b, Member member, const Recipe& recipe,
           std::uint64_t seed);

  [[nodiscard]] Problem problem() const;
  [[nodiscard]] const DeviceMatrix& d() const { return d_; }
  /// A copy on the host, of the rows that `DeviceMatrix::sample` takes.
  [[nodiscard]] Operands sample() const;

 private:
  Epilogue epilogue_;
  DeviceMatrix a_;
  DeviceMatrix c_;
  DeviceMatrix bias_;
  DeviceMatrix norm_;
  DeviceMatrix d_;
};

/// The weights of one call, laid out once and then copied until they outgrow every cache.
class Weights {
 public:
  Weights(std::vector<QuantizedMatrix> group, Device device, std::size_t rotation_bytes,
          const Recipe& recipe);

  [[nodiscard]] std::span<const QuantizedMatrix> group() const { return group_; }
  [[nodiscard]] int copies() const { return copies_; }
  /// Gives the problem its B.
  void bind(Problem& problem, int copy, std::size_t member) const;

 private:
  std::vector<QuantizedMatrix> group_;
  int copies_;
  Buffer memory_;
  std::vector<PackedMatrix> packed_;  ///< One of these two is empty.
  std::vector<ScaledView> unpacked_;
};

/// Calls, each with its members in the device's memory.
class DeviceGroups {
 public:
  explicit DeviceGroups(const std::vector<std::vector<Problem>>& calls);
  const DeviceGroup& operator[](int call) const { return groups_[call]; }

 private:
  std::vector<Buffer> tables_;
  std::vector<DeviceGroup> groups_;
};

}  // namespace nybble::cli
