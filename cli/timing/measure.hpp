// One point of a benchmark: a product, checked and then timed beside its peer and the ceilings.

#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "nybble/reference.hpp"
#include "report.hpp"
#include "timing/operands.hpp"
#include "timing/rig.hpp"

namespace nybble::cli {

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
  std::optional<bool> repeatable;  ///< The timed calls gave the bits that were checked.
  std::optional<Timing> timing;

  [[nodiscard]] bool passed() const { return error <= bound && repeatable.value_or(true); }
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

  [[nodiscard]] Weights prepare(std::vector<QuantizedMatrix> group,
                                const Recipe& recipe = {}) const;
  /// `members` has an entry for each of the weights.
  Measurement measure(const Weights& weights, std::span<const Member> members,
                      const Recipe& recipe);
  Measurement measure(const Weights& weights, std::int64_t m, const Recipe& recipe) {
    return measure(
        weights, std::array{Member{m, recipe.alpha.value_or(1), recipe.beta.value_or(0)}}, recipe);
  }

  [[nodiscard]] Device device() const { return info_.device; }
  /// The device, and the types that the recipe comes to on it.
  [[nodiscard]] Record describe(const Recipe& recipe) const;

 private:
  Timing time(const Call& call, const Weights& weights, std::span<const Member> members,
              const Recipe& recipe, const std::string& kernel);

  DeviceInfo info_;
  Method method_;
  std::unique_ptr<Rig> rig_;  ///< Null if nothing is timed.
};

}  // namespace nybble::cli
