#pragma once

// From f32 sums to D.

#include <cstdint>
#include <limits>
#include <numbers>

#include "backend/cuda/arguments.hpp"
#include "backend/cuda/kernels/records.cuh"

namespace nybble::cuda {

NYBBLE_DEVICE float load_element(const void* array, DType type, std::int64_t index) {
  if (type == DType::f32) return static_cast<const float*>(array)[index];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(array)[index];
  return type == DType::f16 ? __half2float(__ushort_as_half(bits))
                            : __uint_as_float(std::uint32_t{bits} << 16);
}

NYBBLE_DEVICE std::uint32_t round_pair(DType type, float2 values) {
  return type == DType::f16 ? bits_as<std::uint32_t>(round_pair<DType::f16>(values))
                            : bits_as<std::uint32_t>(round_pair<DType::bf16>(values));
}

NYBBLE_DEVICE void store_element(void* array, DType type, std::int64_t index, float value) {
  if (type == DType::f32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<std::uint16_t*>(array)[index] =
        static_cast<std::uint16_t>(round_pair(type, {value, 0}));
  }
}

NYBBLE_DEVICE float activate(Activation activation, float x) {
  if (activation == Activation::relu) return x < 0 ? 0 : x;
  if (activation == Activation::gelu) return x * normcdff(x);
  // The tanh form of GELU is x * sigmoid(2u), where SiLU is x * sigmoid(x).
  constexpr float kTwiceRoot = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  const float gate =
      activation == Activation::silu ? x : kTwiceRoot * x * fmaf(0.044715F * x, x, 1);
  return __fdividef(x, 1 + __expf(-gate));
}

/// A gated `Activation::silu` or `Activation::clamped_swiglu`, without a branch between them.
class Swiglu {
 public:
  NYBBLE_DEVICE explicit Swiglu(const Epilogue& epilogue) {
    if (epilogue.activation != Activation::clamped_swiglu) return;
    limit_ = epilogue.limit;
    slope_ = 1.702F;
    offset_ = 1;
  }

  /// The two factors of the result. `fminf` would drop a NaN.
  [[nodiscard]] NYBBLE_DEVICE float2 factors(float2 values) const {
    const float gate = values.x > limit_ ? limit_ : values.x;
    const float up = fabsf(values.y) > limit_ ? copysignf(limit_, values.y) : values.y;
    return {__fdividef(gate, 1 + __expf(-slope_ * gate)), up + offset_};
  }

 private:
  float limit_ = std::numeric_limits<float>::infinity();
  float slope_ = 1;
  float offset_ = 0;
};

/// Applies the epilogue, with the values that it reads from the device's memory.
class Writer {
 public:
  /// The loops for one product do without `Swiglu`'s code. Their SiLU goes the long way, and the
  /// finishing kernel clamps.
  static NYBBLE_DEVICE Writer dense(const Output& out) { return Writer(out, false); }

  NYBBLE_DEVICE explicit Writer(const Output& out, bool has_swiglu = true)
      : out_(out),
        has_swiglu_(has_swiglu),
        alpha_(out.epilogue.alpha),
        tokens_(static_cast<int>(out.d.rows)) {
    if (out.epilogue.device_alpha != nullptr) alpha_ *= *out.epilogue.device_alpha;
    if (out.device_rows != nullptr) tokens_ = max(min(tokens_, *out.device_rows), 0);
  }

  [[nodiscard]] NYBBLE_DEVICE int tokens() const { return tokens_; }

  /// Writes what becomes of the sums of rows `row`, which is even, and `row + 1`.
  NYBBLE_DEVICE void write(int token, int row, float2 sums) const {
    if (token >= tokens_ || row >= out_.rows) return;
    const Epilogue& epilogue = out_.epilogue;
    const float2 bias = biases(row);
    float2 values = {fmaf(sums.x, alpha_, bias.x), fmaf(sums.y, alpha_, bias.y)};
    if (epilogue.beta != 0) {
      const float2 c = load_pair(epilogue.c.data, epilogue.c.dtype, token * epilogue.c.stride, row);
      values = {fmaf(epilogue.beta, c.x, values.x), fmaf(epilogue.beta, c.y, values.y)};
    }
    if (has_swiglu_ && epilogue.activation == Activation::clamped_swiglu) {
      values = Swiglu(epilogue).factors(values);
    } else if (epilogue.activation != Activation::none) {
      values.x = activate(epilogue.activation, values.x);
      if (!epilogue.gated) values.y = activate(epilogue.activation, values.y);
    }

    const MutableMatrixView& d = out_.d;
    const std::int64_t start = token * d.stride;
    if (epilogue.gated) {
      store_element(d.data, d.dtype, start + (row / 2), values.x * values.y);
    } else if (out_.aligned_pairs) {
      static_cast<std::uint32_t*>(d.data)[(start + row) / 2] = round_pair(d.dtype, values);
    } else {
      store_element(d.data, d.dtype, start + row, values.x);
      if (row + 1 < out_.rows) store_element(d.data, d.dtype, start + row + 1, values.y);
    }
  }

  /// Where a lane's share of a unit of sums goes. It can be worked out while waiting for them.
  struct Target {
    int token;
    int row;
    int tokens_left;
    float2 bias;
    std::uint32_t* pairs;
  };

  [[nodiscard]] NYBBLE_DEVICE Target target(int first_token, int strip) const {
    const int token = first_token + (lane_index() % 4 * 2);
    const int row = lane_row(strip * kStripRows);
    return {token, row, row < out_.rows ? tokens_ - token : 0, biases(min(row, out_.rows - 1)),
            static_cast<std::uint32_t*>(out_.d.data) + (token * pitch()) + (row / 2)};
  }

  /// Writes the target's unit and those of the tokens after it.
  template <int kUnits>
  NYBBLE_DEVICE void write_units(const Target& to, float4 (&units)[kUnits]) const {
    if (out_.simple) {
#pragma unroll
      for (int i = 0; i < kUnits; ++i) write_simple_unit(out_.d.dtype, to, 8 * i, units[i]);
      return;
    }
    if (has_swiglu_ && out_.simple_gate) return write_gated_units(to, units);
    // The long way is compiled once: the units pass by it, as registers cannot be indexed.
#pragma unroll 1
    for (int i = 0; i < 2 * kUnits; ++i) {
      const float4 unit = units[0];
      write(to.token + (i / 2 * 8) + (i % 2), to.row,
            i % 2 == 0 ? float2{unit.x, unit.z} : float2{unit.y, unit.w});
#pragma unroll
      for (int j = 1; j < kUnits; ++j) {
        if (i % 2 != 0) units[j - 1] = units[j];
      }
    }
  }

  /// For a `simple` output: writes the unit that is `later` tokens after the target.
  NYBBLE_DEVICE void write_simple_unit(DType type, const Target& to, int later, float4 sums) const {
    const auto finished = [&](float even, float odd) {
      return round_pair(type, {fmaf(even, alpha_, to.bias.x), fmaf(odd, alpha_, to.bias.y)});
    };
    std::uint32_t* pairs = to.pairs + (later * pitch());
    store_if(later < to.tokens_left, pairs, finished(sums.x, sums.z));
    store_if(later + 1 < to.tokens_left, pairs + pitch(), finished(sums.y, sums.w));
  }

 private:
  template <int kUnits>
  NYBBLE_DEVICE void write_gated_units(const Target& to, const float4 (&units)[kUnits]) const {
    const Swiglu swiglu(out_.epilogue);
    const MutableMatrixView d = out_.d;
    auto* first = static_cast<std::uint16_t*>(d.data) + (to.token * d.stride) + (to.row / 2);
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const auto result = [&](float gate, float up) {
        const float2 factors =
            swiglu.factors({fmaf(gate, alpha_, to.bias.x), fmaf(up, alpha_, to.bias.y)});
        return factors.x * factors.y;
      };
      const std::uint32_t both =
          round_pair(d.dtype, {result(units[i].x, units[i].z), result(units[i].y, units[i].w)});
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const int later = (8 * i) + odd;
        if (later < to.tokens_left)
          first[later * d.stride] = static_cast<std::uint16_t>(both >> (16 * odd));
      }
    }
  }

  [[nodiscard]] NYBBLE_DEVICE std::int64_t pitch() const { return out_.d.stride >> 1; }
  [[nodiscard]] NYBBLE_DEVICE float2 biases(int row) const {
    const VectorView& bias = out_.epilogue.bias;
    return bias.size != 0 ? load_pair(bias.data, bias.dtype, 0, row) : float2{};
  }
  [[nodiscard]] NYBBLE_DEVICE float2 load_pair(const void* array, DType type, std::int64_t start,
                                               int row) const {
    return {load_element(array, type, start + row),
            load_element(array, type, start + min(row + 1, out_.rows - 1))};
  }

  const Output& out_;
  bool has_swiglu_;
  float alpha_;
  int tokens_;
};

// Partial sums are exchanged in units: a strip by eight tokens, which is a float4 in each lane of a
// warp, just as the tensor cores leave it. A unit's parts lie one after another.

/// The unit of a strip's sums that starts at token 8 * octet, with the rows' factors applied.
template <int kSums>
NYBBLE_DEVICE float4 unit_of(const float (&sums)[kSums], int octet, float scale, float2 factors) {
  const float* unit = &sums[4 * octet];
  return {unit[0] * scale * factors.x, unit[1] * scale * factors.x, unit[2] * scale * factors.y,
          unit[3] * scale * factors.y};
}

/// Adds up this lane's share of the parts of `kUnits` neighbouring units, in a fixed order.
template <int kUnits>
NYBBLE_DEVICE void add_up(const float4* first, int parts, float4 (&totals)[kUnits]) {
  constexpr int kAtOnce = kUnits == 1 ? 4 : 2;
#pragma unroll
  for (float4& total : totals) total = {};
#pragma unroll 1
  for (int done = 0; done < parts; done += kAtOnce) {
    float4 loaded[kUnits][kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kUnits * kAtOnce; ++i) {
      const int part = done + (i % kAtOnce);
      if (part < parts)
        loaded[i / kAtOnce][i % kAtOnce] =
            first[(((i / kAtOnce * parts) + part) * kLanes) + lane_index()];
    }
#pragma unroll
    for (int i = 0; i < kUnits * kAtOnce; ++i) {
      float4& total = totals[i / kAtOnce];
      const float4 part = loaded[i / kAtOnce][i % kAtOnce];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
  }
}

/// Where in the workspace the mma loop's splits leave their parts of a unit.
NYBBLE_DEVICE float4* split_sums(const Arguments& args, int strip, int octet) {
  const int unit = (octet * args.b.panels * kTileStrips) + strip;
  return static_cast<float4*>(args.partials) + (unit * args.tiling.splits * kLanes);
}

/// Reads every cache line of the kernel's arguments. The first read of each takes as long as one
/// from L2, and so is better done while the previous kernel is still running.
template <class Parameters>
NYBBLE_DEVICE void touch(const Parameters& args) {
  constexpr int kLineWords = 16;
  unsigned sum = 0;
#pragma unroll
  for (unsigned i = 0; i < sizeof args / 4; i += kLineWords)
    sum += reinterpret_cast<const unsigned*>(&args)[i];
  sum += reinterpret_cast<const unsigned*>(&args)[(sizeof args / 4) - 1];
  // Harmless, but the compiler cannot know.
  if (sum == 0x12345678) __nanosleep(1);
}

}  // namespace nybble::cuda
