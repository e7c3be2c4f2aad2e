#pragma once

#include "backend/cpu/loops/numbers.hpp"
#include "backend/cpu/loops/prefetch.hpp"

namespace nybble::cpu::NYBBLE_PATH {

/// The coefficients run from the highest power down.
template <std::size_t kCount>
F32 polynomial(F32 x, const float (&coefficients)[kCount]) {
  F32 sum = {};
  for (const float coefficient : coefficients) sum = mul_add(sum, x, splat(coefficient));
  return sum;
}

/// e^x for x <= 0, to a few units in the last place, and 0 where that would be subnormal.
inline F32 exp_of_negative(F32 x) {
  constexpr float kPivot = 0x1.8p23F;
  // ln 2 in two parts, the first short enough for its multiples to be exact.
  constexpr float kLn2High = 355.0F / 512;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  constexpr float kTaylor[] = {1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24,
                               1.0F / 6,    0.5F,       1,          1};
  const F32 shifted = mul_add(x, splat(std::numbers::log2e_v<float>), splat(kPivot));
  const F32 n = shifted - kPivot;
  const F32 rest = mul_add(n, splat(-kLn2Low), mul_add(n, splat(-kLn2High), x));
  const F32 power = as<F32>((as<U32>(shifted) + 127) << 23);
  return x < -87 ? 0 : polynomial(rest, kTaylor) * power;
}

inline F32 magnitude(F32 x) { return as<F32>(as<U32>(x) & 0x7FFFFFFFU); }

inline F32 sigmoid(F32 x) {
  const F32 small = exp_of_negative(-magnitude(x));
  return (x < 0 ? small : 1) / (1 + small);
}

/// The standard normal distribution function, with a small relative error in its lower tail too.
inline F32 normal_cdf(F32 x) {
  // A least-squares fit of erfc(z) e^(z^2) / t, with t = 1 / (1 + z/2). Within 7e-8 up to z = 10.
  constexpr float kFit[] = {-0.0601087077F, 0.289446101F,   -0.496829576F,
                            0.288515146F,   -0.0333990198F, 0.205360429F,
                            0.242479379F,   0.282453842F,   0.282082358F};
  const F32 t = 1 / mul_add(magnitude(x), splat(std::numbers::sqrt2_v<float> / 4), splat(1.0F));
  const F32 tail = 0.5F * t * polynomial(t, kFit) * exp_of_negative(-0.5F * x * x);
  return x < 0 ? tail : 1 - tail;
}

inline F32 activate(Activation activation, F32 x) {
  constexpr auto kTanhGain = static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  switch (activation) {
    case Activation::relu: return x < 0 ? 0 : x;
    case Activation::gelu: return x * normal_cdf(x);
    case Activation::gelu_tanh: return x * sigmoid(kTanhGain * x * (1 + (0.044715F * x * x)));
    case Activation::silu: return x * sigmoid(x);
    default: return x;
  }
}

inline F32 apply_gate(const Epilogue& epilogue, F32 gate, F32 up) {
  if (epilogue.activation != Activation::clamped_swiglu)
    return activate(epilogue.activation, gate) * up;
  const F32 limit = splat(epilogue.limit);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up;
  return gate * sigmoid(1.702F * gate) * ((up < -limit ? -limit : up) + 1);
}

/// The even (0) or odd (1) elements of two vectors.
inline F32 alternate(F32 first, F32 second, unsigned parity) {
  const U32 index = ((2 * lane_numbers()) + parity) % kLanes;
  return as<F32>(lane_numbers() < kLanes / 2 ? permute(as<U32>(first), index)
                                             : permute(as<U32>(second), index));
}

/// alpha * P + beta * C + bias for one strip, with what its rows share read once.
class LinearOutput {
 public:
  LinearOutput(const Epilogue& epilogue, const Weights& weights, std::int64_t first)
      : c_(epilogue.c),
        first_(first),
        alpha_(epilogue.alpha * (epilogue.device_alpha != nullptr ? *epilogue.device_alpha : 1)),
        beta_(epilogue.beta),
        row_factor_(weights.layout.spec.row_factor) {
    const VectorView bias = epilogue.bias;
    const std::byte* factors = weights.data + weights.layout.row_factors;
    unroll<kStripPanels>([&](int p) {
      const std::int64_t col = first + (p * kLanes);
      factors_[p] = row_factor_ != RowFactor::none ? read<F32>(factors + (4 * col)) : splat(1.0F);
      // Adding -0 changes no number.
      biases_[p] = bias.size != 0 ? read_floats({bias.data, bias.dtype, 1, bias.size}, 0, col)
                                  : splat(-0.0F);
    });
  }

  void operator()(const float* products, std::int64_t row, F32 (&to)[kStripPanels]) const {
    unroll<kStripPanels>([&](int p) { to[p] = read<F32>(products + (p * kLanes)); });
    if (row_factor_ == RowFactor::divides) {
      unroll<kStripPanels>([&](int p) { to[p] = to[p] / factors_[p] * alpha_; });
    } else {
      unroll<kStripPanels>([&](int p) { to[p] = to[p] * factors_[p] * alpha_; });
    }
    if (beta_ != 0) {
      unroll<kStripPanels>([&](int p) {
        to[p] = mul_add(read_floats(c_, row, first_ + (p * kLanes)), splat(beta_), to[p]);
      });
    }
    unroll<kStripPanels>([&](int p) { to[p] += biases_[p]; });
  }

 private:
  F32 factors_[kStripPanels];
  F32 biases_[kStripPanels];
  MatrixView c_;
  std::int64_t first_;
  float alpha_;
  float beta_;
  RowFactor row_factor_;
};

[[gnu::flatten]] inline void finish(const Problem& problem, const Weights& weights,
                                    const float* sums, std::int64_t first_row, int rows,
                                    std::int64_t strip) {
  const Epilogue& epilogue = problem.epilogue;
  const MutableMatrixView d = problem.d;
  const std::int64_t first = strip * kStripRows;
  const LinearOutput linear_output(epilogue, weights, first);
  const int width = epilogue.gated ? 2 : 1;
  const std::int64_t size = size_of(d.dtype);
  const bool plain =
      !epilogue.gated && epilogue.activation == Activation::none && first + kStripRows <= d.cols;
  for (auto row = first_row; row < first_row + rows; ++row, sums += kStripRows) {
    std::byte* to =
        static_cast<std::byte*>(d.data) + (((row * d.stride) + (first >> (width - 1))) * size);
    // Rows of D are far apart, which defeats the hardware's prefetcher.
    constexpr int kRowsAhead = 8;
    for (int i = 0; row + kRowsAhead < d.rows && i < kStripRows * size; i += kCacheLine)
      prefetch<kWeightCache>(reinterpret_cast<std::uintptr_t>(to) + (kRowsAhead * d.stride * size) +
                             i);

    F32 linear[kStripPanels];
    linear_output(sums, row, linear);
    if (plain) {
      unroll<kStripPanels>(
          [&](int p) { write_floats(to + (p * kLanes * size), d.dtype, linear[p]); });
      continue;
    }
    for (int p = 0; p < kStripPanels; p += width) {
      const F32 output = epilogue.gated
                             ? apply_gate(epilogue, alternate(linear[p], linear[p + 1], 0),
                                          alternate(linear[p], linear[p + 1], 1))
                             : activate(epilogue.activation, linear[p]);
      const std::int64_t col = first + (p * kLanes);
      write_floats(d, row, epilogue.gated ? col / 2 : col, output);
    }
  }
}

}  // namespace nybble::cpu::NYBBLE_PATH
