// One point of a benchmark: a product, checked and then timed beside its peer and the ceilings.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "nybble/reference.hpp"
#include "report.hpp"
#include "timing/rig.hpp"

namespace nybble::cli {

inline DType default_dtype(Device device) { return device == Device{} ? DType::f32 : DType::bf16; }

/// A call, but for its weights and M.
struct Recipe {
  std::optional<DType> a;  ///< By default the device's.
  std::optional<DType> d;  ///< By default A's.
  std::optional<DType> c;  ///< By default D's.
  float alpha = 1;
  float beta = 0;
  bool bias = false;
  Activation activation = Activation::none;
  bool gated = false;
  Precision precision = Precision::exact;
  bool batch_invariant = false;
};

/// How much is measured, and how carefully.
struct Method {
  int samples = 15;  ///< Of each figure, at most. 0 only checks.
  /// No more than three samples are taken after this time.
  double milliseconds = 300;
  int rotation_mib = 256;
  bool peer = true;
  bool unfused = true;
  std::int64_t checked_products = std::int64_t{1} << 23;

  [[nodiscard]] std::size_t rotation_bytes() const {
    return samples != 0 ? static_cast<std::size_t>(rotation_mib) << 20 : 0;
  }
};

/// The weights of one call, packed once and then copied until they outgrow every cache.
class Weights {
 public:
  Weights(std::vector<QuantizedMatrix> group, Device device, std::size_t rotation_bytes);

  [[nodiscard]] std::span<const QuantizedMatrix> group() const { return group_; }
  [[nodiscard]] int copies() const { return static_cast<int>(packed_.size() / group_.size()); }
  [[nodiscard]] const PackedMatrix& packed(int copy, std::size_t member) const {
    return packed_[copy * group_.size() + member];
  }

 private:
  std::vector<QuantizedMatrix> group_;
  Buffer memory_;
  std::vector<PackedMatrix> packed_;
};

/// Medians, in microseconds a call.
struct Timing {
  double time = 0;
  std::optional<double> unfused_time;
  std::optional<double> peer_time;
  double bytes = 0;  ///< Of the weights as their format stores them.
  double operations = 0;
  double memory_time = 0;  ///< That reading those bytes takes at best.
  std::optional<double> compute_time;
  double limit = 0;  ///< The larger of those two.
};

struct Measurement {
  std::string kernel;
  double error = 0;
  double bound = 0;
  bool repeatable = true;  ///< The timed calls gave the bits that were checked.
  std::optional<Timing> timing;

  [[nodiscard]] bool passed() const { return error <= bound && repeatable; }
};

/// Both calls, one after the other: their times added, and the larger error.
Measurement operator+(Measurement first, const Measurement& second);

/// The fields that docs/cli.md describes.
Record to_record(const Measurement& measurement);

/// Measures products on one device.
class Bench {
 public:
  /// Throws if the device is absent.
  Bench(Device device, const Method& method);

  [[nodiscard]] Weights prepare(std::vector<QuantizedMatrix> group) const;
  Measurement measure(const Weights& weights, std::int64_t m, Recipe recipe);

  [[nodiscard]] Device device() const { return info_.device; }
  /// The device, and the types that the recipe comes to on it.
  [[nodiscard]] Record describe(Recipe recipe) const;

 private:
  [[nodiscard]] Recipe with_default_types(Recipe recipe) const;
  Timing time(const Call& call, const Weights& weights, std::int64_t m, const Recipe& recipe,
              const std::string& kernel);

  DeviceInfo info_;
  Method method_;
  std::unique_ptr<Rig> rig_;  ///< Null if nothing is timed.
};

}  // namespace nybble::cli
