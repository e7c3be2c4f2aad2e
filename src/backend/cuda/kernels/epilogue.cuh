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

NYBBLE_DEVICE float2 widen_pair(DType type, std::uint32_t bits) {
  return type == DType::f16 ? __half22float2(bits_as<__half2>(bits))
                            : __bfloat1622float2(bits_as<__nv_bfloat162>(bits));
}

/// Every activation but the exact GELU, without a branch between them. Comparisons keep a NaN,
/// which `fminf` would drop.
class Activator {
 public:
  NYBBLE_DEVICE explicit Activator(const Epilogue& epilogue) {
    const Activation kind = epilogue.activation;
    has_sigmoid_ = kind != Activation::none && kind != Activation::relu;
    if (kind == Activation::relu) floor_ = 0;
    if (kind == Activation::gelu_tanh) {
      // The tanh form of GELU is x * sigmoid(2u), where SiLU is x * sigmoid(x).
      slope_ = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
      cubic_ = 0.044715F * slope_;
    }
    if (kind == Activation::clamped_swiglu) {
      limit_ = epilogue.limit;
      slope_ = 1.702F;
      up_offset_ = 1;
    }
  }

  NYBBLE_DEVICE float operator()(float value) const {
    const float x = value > limit_ ? limit_ : value;
    const float smooth = __fdividef(x, 1 + __expf(-x * fmaf(cubic_ * x, x, slope_)));
    const float rectified = x < floor_ ? floor_ : x;
    return has_sigmoid_ ? smooth : rectified;
  }

  /// What a gate is multiplied by.
  [[nodiscard]] NYBBLE_DEVICE float up(float value) const {
    return (fabsf(value) > limit_ ? copysignf(limit_, value) : value) + up_offset_;
  }

 private:
  bool has_sigmoid_;
  float floor_ = -std::numeric_limits<float>::infinity();
  float limit_ = std::numeric_limits<float>::infinity();
  float slope_ = 1;
  float cubic_ = 0;
  float up_offset_ = 0;
};

// Sums are handled in units: a strip by eight tokens, which is a float4 in each lane of a warp,
// just as the tensor cores leave it. Where K is cut, a unit's parts lie one after another.

/// The unit of a strip's sums that starts at token 8 * octet, with the rows' factors applied.
template <int kSums>
NYBBLE_DEVICE float4 unit_of(const float (&sums)[kSums], int octet, float scale, float2 factors) {
  const float* unit = &sums[4 * octet];
  return {unit[0] * scale * factors.x, unit[1] * scale * factors.x, unit[2] * scale * factors.y,
          unit[3] * scale * factors.y};
}

/// Applies the epilogue, with the values that it reads from the device's memory.
class Writer {
 public:
  NYBBLE_DEVICE explicit Writer(const Output& out)
      : out_(out), alpha_(out.epilogue.alpha), tokens_(static_cast<int>(out.d.rows)) {
    if (out.epilogue.device_alpha != nullptr) alpha_ *= *out.epilogue.device_alpha;
    if (out.device_rows != nullptr) tokens_ = max(min(tokens_, *out.device_rows), 0);
  }

  [[nodiscard]] NYBBLE_DEVICE int tokens() const { return tokens_; }
  NYBBLE_DEVICE void stop_at(int token) { tokens_ = min(tokens_, token); }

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
    if (epilogue.activation == Activation::gelu) {
      values = {values.x * normcdff(values.x),
                values.y * (epilogue.gated ? 1 : normcdff(values.y))};
    } else if (epilogue.activation != Activation::none) {
      const Activator activate(epilogue);
      values = {activate(values.x), epilogue.gated ? activate.up(values.y) : activate(values.y)};
    }

    const MutableMatrixView& d = out_.d;
    const std::int64_t start = token * d.stride;
    if (epilogue.gated) {
      store_element(d.data, d.dtype, start + (row / 2), values.x * values.y);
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
  };

  [[nodiscard]] NYBBLE_DEVICE Target target(int first_token, int strip) const {
    const int token = first_token + (lane_index() % 4 * 2);
    const int row = lane_row(strip * kStripRows);
    return {token, row, row < out_.rows ? tokens_ - token : 0, biases(min(row, out_.rows - 1))};
  }

  /// Writes the target's unit and those of the tokens after it.
  template <int kUnits>
  NYBBLE_DEVICE void write_units(const Target& to, float4 (&units)[kUnits]) const {
    if (out_.whole_pairs) return write_pairs(to, units);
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

  /// Writes a strip's sums, from the registers in which the tensor cores left them.
  template <int kSums>
  NYBBLE_DEVICE void write_sums(int first_token, int strip, float (&sums)[kSums], float scale,
                                float2 factors) const {
    constexpr int kAtOnce = kSums < 16 ? kSums / 4 : 4;  // Units.
    Target to = target(first_token, strip);
    // Registers cannot be indexed, so the sums pass by code that is compiled once.
#pragma unroll 1
    for (int done = 0; done < 2 * kSums && first_token + done < tokens_; done += 8 * kAtOnce) {
      float4 units[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) units[i] = unit_of(sums, i, scale, factors);
#pragma unroll
      for (int i = 4 * kAtOnce; i < kSums; ++i) sums[i - (4 * kAtOnce)] = sums[i];
      write_units(to, units);
      to.token += 8 * kAtOnce;
      to.tokens_left -= 8 * kAtOnce;
    }
  }

 private:
  /// The epilogue a step at a time for all units, so that loads and their latencies overlap.
  template <int kUnits>
  NYBBLE_DEVICE void write_pairs(const Target& to, const float4 (&units)[kUnits]) const {
    const Epilogue& epilogue = out_.epilogue;
    const MutableMatrixView& d = out_.d;
    float2 pairs[2 * kUnits];
    // Gives `body` each pair's index, whether its token exists, and how much later that is.
    const auto for_each_pair = [&](auto body) {
#pragma unroll
      for (int i = 0; i < 2 * kUnits; ++i) {
        const int later = (i / 2 * 8) + (i % 2);
        body(i, later < to.tokens_left, later);
      }
    };
    for_each_pair([&](int i, bool, int) {
      const float4 unit = units[i / 2];
      pairs[i] = {fmaf(i % 2 == 0 ? unit.x : unit.y, alpha_, to.bias.x),
                  fmaf(i % 2 == 0 ? unit.z : unit.w, alpha_, to.bias.y)};
    });
    if (epilogue.beta != 0) {
      const MatrixView& c = epilogue.c;
      const auto* first =
          static_cast<const std::uint16_t*>(c.data) + (to.token * c.stride) + to.row;
      for_each_pair([&](int i, bool exists, int later) {
        const auto* address = reinterpret_cast<const std::uint32_t*>(first + (later * c.stride));
        const float2 old = widen_pair(c.dtype, exists ? *address : 0);
        pairs[i] = {fmaf(epilogue.beta, old.x, pairs[i].x), fmaf(epilogue.beta, old.y, pairs[i].y)};
      });
    }
    if (epilogue.gated) {
      const Activator activate(epilogue);
      auto* first = static_cast<std::uint16_t*>(d.data) + (to.token * d.stride) + (to.row / 2);
      for_each_pair([&](int i, bool exists, int later) {
        const float result = activate(pairs[i].x) * activate.up(pairs[i].y);
        store_if(exists, first + (later * d.stride),
                 static_cast<std::uint16_t>(round_pair(d.dtype, {result, 0})));
      });
      return;
    }
    if (epilogue.activation != Activation::none) {
      const Activator activate(epilogue);
      for (float2& pair : pairs) pair = {activate(pair.x), activate(pair.y)};
    }
    const auto store_all = [&](auto stored) {
      const std::int64_t pitch = d.stride >> 1;
      auto* first = static_cast<decltype(stored({}))*>(d.data) + (to.token * pitch) + (to.row / 2);
      for_each_pair([&](int i, bool exists, int later) {
        store_if(exists, first + (later * pitch), stored(pairs[i]));
      });
    };
    if (d.dtype == DType::f32) return store_all([](float2 pair) { return pair; });
    store_all([&](float2 pair) { return round_pair(d.dtype, pair); });
  }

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
  float alpha_;
  int tokens_;
};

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

/// Starts a small kernel that a main loop follows. Let in while an earlier main loop still runs,
/// the blocks that this kernel displaces would land two to a multiprocessor, and take twice as
/// long.
NYBBLE_DEVICE void start_before_main_loop() {
  await_previous_kernel();
  release_next_kernel();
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
