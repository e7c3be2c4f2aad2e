#pragma once

// Chooses one group's scale and offset, and rounds its weights. Loops over weights have no branches
// and sum in a fixed number of lanes, so that they vectorize and yet give the same bits everywhere.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <type_traits>

#include "format/code_tables.hpp"
#include "format/element.hpp"
#include "nybble/quantize.hpp"
#include "support/fail.hpp"

namespace nybble {

using Weights = std::span<const float>;

/// Folds `step(partial, weight)` over the weights in independent lanes, and `merge` over those.
template <class Step, class Merge>
float fold(Weights weights, float start, const Step& step, const Merge& merge) {
  constexpr std::size_t kLanes = 8;
  std::array<float, kLanes> lanes{};
  lanes.fill(start);
  const std::size_t whole = weights.size() / kLanes * kLanes;
  for (std::size_t i = 0; i < whole; i += kLanes) {
#pragma omp simd
    for (std::size_t lane = 0; lane < kLanes; ++lane)
      lanes[lane] = step(lanes[lane], weights[i + lane]);
  }
#pragma omp simd
  for (std::size_t lane = 0; lane < 4; ++lane) lanes[lane] = merge(lanes[lane], lanes[lane + 4]);
  float result = merge(merge(lanes[0], lanes[1]), merge(lanes[2], lanes[3]));
  for (const float weight : weights.subspan(whole)) result = step(result, weight);
  return result;
}

struct Range {
  float low;
  float high;

  static Range of(Weights weights) {
    const auto lesser = [](float a, float b) { return a < b ? a : b; };
    const auto greater = [](float a, float b) { return a > b ? a : b; };
    return {fold(weights, weights[0], lesser, lesser), fold(weights, weights[0], greater, greater)};
  }
  [[nodiscard]] float magnitude() const { return std::max(-low, high); }
  [[nodiscard]] Range with_zero() const { return {std::min(low, 0.0F), std::max(high, 0.0F)}; }
  /// The width over `steps`. The width itself may overflow f32.
  [[nodiscard]] float step(float steps) const {
    return static_cast<float>((double{high} - low) / steps);
  }
};

// A codebook rounds a weight, in units of the scale, to a value or to that value's code.

struct IntegerCodebook {
  float largest;

  [[nodiscard]] float nearest(float x) const {
    constexpr float kPivot = 0x1p23F;
    return (std::min(std::max(x, 0.0F), largest) + kPivot) - kPivot;
  }
  [[nodiscard]] int code(float x) const { return static_cast<int>(nearest(x)); }
};

struct MinifloatCodebook {
  Minifloat type;
  float largest = type.largest();

  [[nodiscard]] float nearest(float x) const {
    return std::copysign(type.nearest(std::min(std::fabs(x), largest)), x);
  }
  [[nodiscard]] int code(float x) const { return static_cast<int>(type.encode_saturating(x)); }
};

struct Nf4Codebook {
  float largest = 1;

  [[nodiscard]] static float nearest(float x) {
    float value = kNf4Table[0];
    for (int i = 1; i < kCodeTableSize; ++i) value = reaches(x, i) ? kNf4Table[i] : value;
    return value;
  }
  [[nodiscard]] static int code(float x) {
    int code = 0;
    for (int i = 1; i < kCodeTableSize; ++i) code += reaches(x, i) ? 1 : 0;
    return code;
  }

 private:
  static bool reaches(float x, int code) { return x > (kNf4Table[code - 1] + kNf4Table[code]) / 2; }
};

/// The positive scales that a format can store. Their bits count up with their values.
class ScaleLadder {
 public:
  ScaleLadder(Scale type, float global) : type_(type), global_(global) {}

  [[nodiscard]] float value(std::uint32_t bits) const {
    if (type_ == Scale::e8m0) return decode_e8m0(static_cast<std::uint8_t>(bits));
    return type_ == Scale::e4m3 ? kE4M3.decode(bits) * global_
                                : load_float(&bits, dtype_of(type_), 0);
  }
  /// Never zero, which other libraries would divide by. E8M0 rounds down.
  [[nodiscard]] std::uint32_t nearest(float scale) const {
    std::uint32_t bits = 0;
    if (type_ == Scale::e8m0) return std::bit_cast<std::uint32_t>(scale) >> 23;
    if (type_ == Scale::e4m3) {
      bits = kE4M3.encode_saturating(scale / global_);
    } else {
      store_float(&bits, dtype_of(type_), 0, scale);
    }
    return std::max(bits, 1U);
  }
  [[nodiscard]] std::uint32_t at_least(float scale) const {
    const std::uint32_t bits = nearest(scale);
    return value(bits) < scale ? moved(bits, 1) : bits;
  }
  [[nodiscard]] std::uint32_t moved(std::uint32_t bits, int rungs) const {
    if (is_float(type_)) return bits + rungs;
    const int to = static_cast<int>(bits) + rungs;
    return type_ == Scale::e8m0 ? std::clamp(to, 0, 254)
                                : std::clamp<int>(to, 1, kE4M3.largest_code());
  }

 private:
  Scale type_;
  float global_;
};

/// A group's terms, with exactly the values that will be stored.
struct Fit {
  std::uint32_t scale_bits = 0;
  float scale = 0;
  float zero = 0;
  float bias = 0;
  float multiplier = 0;  ///< Of a `BlockScale`.
};

template <class Codebook>
class GroupQuantizer {
 public:
  GroupQuantizer(const Format& format, Codebook codebook, ScaleRule rule, float global_scale)
      : format_(format), codebook_(codebook), rule_(rule), ladder_(format.scale, global_scale) {}

  [[nodiscard]] Fit fit(Weights weights) const {
    const Range range = Range::of(weights);
    if (range.magnitude() == 0) return with_scale(ladder_.nearest(0x1p-14F), range);
    if (rule_ == ScaleRule::least_error) return search(weights, range);
    return rule_ == ScaleRule::standard ? standard(range) : unclipped(range);
  }

  void encode(Weights weights, Fit fit, std::span<std::uint8_t> codes) const {
    std::ranges::transform(weights, codes.begin(), [fit, codebook = codebook_](float weight) {
      return static_cast<std::uint8_t>(codebook.code(in_steps(weight, fit)));
    });
  }

 private:
  static constexpr bool kInteger = std::is_same_v<Codebook, IntegerCodebook>;

  static float in_steps(float weight, const Fit& fit) {
    return kInteger ? ((weight - fit.bias) / fit.scale) + fit.zero : weight / fit.scale;
  }

  [[nodiscard]] float middle() const { return static_cast<float>(1 << (format_.bits - 1)); }
  [[nodiscard]] bool symmetric() const { return format_.offset == Offset::none; }
  /// What offsets are fitted to. A zero point can only place zero among the codes.
  [[nodiscard]] Range covered(Range range) const {
    return format_.offset == Offset::bias ? range : range.with_zero();
  }

  [[nodiscard]] float as_stored(float offset) const {
    std::uint32_t bits = 0;
    store_float(&bits, dtype_of(format_.scale), 0, offset);
    return load_float(&bits, dtype_of(format_.scale), 0);
  }

  /// Puts the lowest code at the range's low end.
  [[nodiscard]] Fit with_scale(std::uint32_t scale_bits, Range range) const {
    Fit fit{scale_bits, ladder_.value(scale_bits)};
    if constexpr (kInteger) {
      const float low = covered(range).low;
      switch (format_.offset) {
        case Offset::zero_point: fit.zero = codebook_.nearest(-low / fit.scale); break;
        case Offset::float_zero: fit.zero = as_stored(-low / fit.scale); break;
        case Offset::bias: fit.bias = as_stored(low); break;
        default: fit.zero = middle();
      }
    }
    return fit;
  }

  /// Symmetric integers have one more code below zero. A negative scale gives it to the positive
  /// side.
  [[nodiscard]] Fit facing_the_peak(float magnitude, Range range) const {
    Fit fit = with_scale(ladder_.nearest(magnitude / middle()), range);
    if (range.high > -range.low) {
      fit.scale = -fit.scale;
      fit.scale_bits |= 1U << ((8 * format_.scale_bytes()) - 1);
    }
    return fit;
  }

  [[nodiscard]] Fit standard(Range range) const {
    const float top = codebook_.largest;
    if constexpr (kInteger) {
      // Rounded up, so that every weight is within half a step of a code.
      const float step = symmetric() ? range.magnitude() / (top / 2) : covered(range).step(top);
      return with_scale(ladder_.at_least(step), range);
    }
    // The MX specification divides by the largest power of two among the codes.
    const float divisor = format_.scale == Scale::e8m0 ? std::ldexp(1.0F, std::ilogb(top)) : top;
    return with_scale(ladder_.nearest(range.magnitude() / divisor), range);
  }

  [[nodiscard]] Fit unclipped(Range range) const {
    if constexpr (!kInteger) {
      return with_scale(ladder_.at_least(range.magnitude() / codebook_.largest), range);
    }
    if (symmetric()) {
      const float step = std::max(range.high / (middle() - 1), -range.low / middle());
      return with_scale(ladder_.at_least(step), range);
    }
    if (format_.offset != Offset::zero_point) return standard(range);
    // Rounding the zero point shifts the codes by up to a step.
    Fit fit = with_scale(ladder_.at_least(covered(range).step(codebook_.largest - 1)), range);
    fit.zero = std::min(std::ceil(-covered(range).low / fit.scale), codebook_.largest);
    return fit;
  }

  [[nodiscard]] double squared_error(Weights weights, Fit fit) const {
    const auto add = [fit, codebook = codebook_](float sum, float weight) {
      const float steps = in_steps(weight, fit);
      const float error = codebook.nearest(steps) - steps;
      return sum + (error * error);
    };
    return double{fit.scale} * fit.scale * fold(weights, 0, add, std::plus<>());
  }

  /// The fit that spans `share` of the range, and clips the rest.
  [[nodiscard]] Fit spanning(float share, Range range) const {
    if (kInteger && symmetric()) return facing_the_peak(share * range.magnitude(), range);
    const Range all = covered(range);
    const float centre = format_.offset == Offset::bias ? (all.low / 2) + (all.high / 2) : 0;
    const Range part{centre + (share * (all.low - centre)), centre + (share * (all.high - centre))};
    const float top = codebook_.largest;
    return with_scale(ladder_.nearest(kInteger ? part.step(top) : part.magnitude() / top), part);
  }

  [[nodiscard]] Fit search(Weights weights, Range range) const {
    const Fit first = standard(range);
    Fit best = first;
    double least = squared_error(weights, best);
    const auto consider = [&](const Fit& fit) {
      if (const double error = squared_error(weights, fit); error < least) {
        least = error;
        best = fit;
      }
    };
    consider(unclipped(range));
    if (!is_float(format_.scale)) {
      const bool coarse = format_.scale == Scale::e8m0;
      for (int rungs = coarse ? -1 : -2; rungs <= (coarse ? 1 : 6); ++rungs) {
        if (rungs != 0) consider(with_scale(ladder_.moved(first.scale_bits, rungs), range));
      }
      return best;
    }
    // The fewer the codes, the more it pays to clip. Floats gain from a shifted grid instead.
    constexpr int kShares = 16;
    const float reach = std::is_same_v<Codebook, MinifloatCodebook>
                            ? -0.9F
                            : 1.5F / static_cast<float>(format_.bits);
    for (int i = 0; i < kShares; ++i)
      consider(spanning(1 - (reach * static_cast<float>(i) / kShares), range));
    return best;
  }

  Format format_;
  Codebook codebook_;
  ScaleRule rule_;
  ScaleLadder ladder_;
};

}  // namespace nybble
