#pragma once

// Every kind of scale and offset becomes floats here, once for each slab, so that the inner loops
// are specialized by decoder alone.

#include "backend/cpu/loops/decoders.hpp"
#include "backend/cpu/loops/numbers.hpp"
#include "backend/cpu/loops/prefetch.hpp"

namespace nybble::cpu::NYBBLE_PATH {

/// A weight is scale * (code - zero) + bias. The last two are set only if the weights have them.
struct StepTerms {
  F32 scale[kStripPanels];
  F32 zero[kStripPanels];  ///< An integer.
  F32 bias[kStripPanels];
};

inline F32 zero_of(const Weights& weights, const StepTerms& step, int panel) {
  return weights.has_zeros ? step.zero[panel] : splat(static_cast<float>(weights.zero));
}

/// What a strip stores for one group, as one of its panels sees it.
struct Record {
  const std::byte* scale_array;
  const std::byte* offset_array;
  const std::byte* header;
  int first_lane;
  std::int64_t first_row;
  std::int64_t group;

  [[nodiscard]] const std::byte* scales(int bits) const { return own(scale_array, bits); }
  [[nodiscard]] const std::byte* offsets(int bits) const { return own(offset_array, bits); }
  [[nodiscard]] F32 block_scales() const { return read_f16(own(header, 16)); }
  [[nodiscard]] F32 block_minima() const { return read_f16(own(header + (2 * kStripRows), 16)); }

 private:
  [[nodiscard]] const std::byte* own(const std::byte* array, int bits) const {
    return array + (first_lane / 2 * bits / 4);
  }
};

/// Calls `body(record, terms, panel of the strip)` for each step and panel.
template <class Body>
[[gnu::flatten]] void for_each_record(const Weights& weights, const Slab& slab, StepTerms* terms,
                                      const Body& body) {
  const RecordShape shape = weights.layout.record;
  const std::int64_t group_cols = weights.layout.group_cols;
  const int step_cols = weights.step_cols;
  const std::byte* records = slab.records;
  const std::int64_t first_row = slab.strip * kStripRows;
  std::int64_t group = slab.first_group;
  std::int64_t cols_left = slab.first_group_cols;
  for (const StepTerms* end = terms + slab.steps; terms != end; ++terms) {
    const std::byte* scales = records + shape.record_at(group);
    const std::byte* header = records + shape.header_at(group);
    unroll<kStripPanels>([&](int p) {
      const int lane = p * kLanes;
      body({scales, scales + shape.scale_bytes, header, lane, first_row + lane, group}, *terms, p);
    });
    cols_left -= step_cols;
    if (cols_left <= 0) {
      ++group;
      cols_left = group_cols;
    }
  }
}

inline F32 e8m0_scale(U32 bytes) {
  const I32 bits = as<I32>(bytes << 23);
  const F32 power = as<F32>(bits > (1 << 22) ? bits : 1 << 22);  // 0 is the subnormal 2^-127.
  return mul_add(power, F32{}, power);                           // 255 is NaN, not infinity.
}

inline F32 e4m3_scale(const std::byte* bytes) {
  const Halves halves = e4m3_to_f16(read_i8_halves(bytes) << 7);
  return read_f16(&halves) * 0x1p8F;
}

inline F32 nested_scale(const Weights& weights, std::int64_t groups, const Record& record) {
  const PackedLayout& layout = weights.layout;
  const std::int64_t first = (record.first_row * groups) + record.group;
  const U32 runs = ((lane_numbers() * static_cast<std::uint32_t>(groups)) +
                    static_cast<std::uint32_t>(first % kNestedRun)) /
                   kNestedRun;
  const F32 factors =
      gather(weights.data + layout.nested_scales + (4 * (first / kNestedRun)), runs);
  // Not fused: the format rounds after each step.
  return (gather(weights.data + layout.nested_table, read_u8(record.scales(8))) * factors) +
         load<float>(weights.data + layout.nested_offset);
}

inline void read_scales(const Weights& weights, const Slab& slab, StepTerms* terms) {
  const auto set = [&](const auto& scale_of) {
    for_each_record(weights, slab, terms, [=](const Record& record, StepTerms& step, int p) {
      step.scale[p] = scale_of(record);
    });
  };
  switch (weights.format().scale) {
    case Scale::f32:
      set([&](const Record& r) { return read_floats(r.scales(32), DType::f32); });
      break;
    case Scale::f16:
      set([&](const Record& r) { return read_floats(r.scales(16), DType::f16); });
      break;
    case Scale::bf16:
      set([&](const Record& r) { return read_floats(r.scales(16), DType::bf16); });
      break;
    case Scale::e4m3: set([&](const Record& r) { return e4m3_scale(r.scales(8)); }); break;
    case Scale::e8m0: set([&](const Record& r) { return e8m0_scale(read_u8(r.scales(8))); }); break;
    case Scale::block_int8:
      set([&](const Record& r) { return r.block_scales() * to_float(read_i8(r.scales(8))); });
      break;
    case Scale::block_uint4:
      set([&](const Record& r) { return r.block_scales() * to_float(read_u8(r.scales(8)) & 15); });
      break;
    case Scale::nested:
      set([&weights, groups = weights.layout.spec.groups()](const Record& r) {
        return nested_scale(weights, groups, r);
      });
      break;
  }
}

inline U32 read_nibbles(const std::byte* from) {
  std::uint32_t words[2] = {};
  std::memcpy(words, from, kLanes / 2);
  const U32 lanes = lane_numbers();
  return ((lanes < 8 ? words[0] + U32{} : words[1] + U32{}) >> (4 * (lanes % 8))) & 15;
}

/// The nearest integer in [0, 255].
inline F32 nearest_byte(F32 values) {
  const F32 positive = values > 0 ? values : 0;
  return ((positive < 255 ? positive : 255) + 0x1p23F) - 0x1p23F;
}

inline void read_offsets(const Weights& weights, const Slab& slab, StepTerms* terms) {
  const Format& format = weights.format();
  const DType half_type = format.scale == Scale::f16 ? DType::f16 : DType::bf16;
  const DType dtype = format.scale == Scale::f32 ? DType::f32 : half_type;
  const auto each = [&](const auto& body) { for_each_record(weights, slab, terms, body); };
  switch (format.offset) {
    case Offset::none: break;
    case Offset::zero_point:
      each([packed = format.bits <= 4](const Record& r, StepTerms& step, int p) {
        step.zero[p] = to_float(packed ? read_nibbles(r.offsets(4)) : read_u8(r.offsets(8)));
      });
      break;
    case Offset::float_zero:
      each([dtype](const Record& r, StepTerms& step, int p) {
        const F32 zero = read_floats(r.offsets(8 * size_of(dtype)), dtype);
        step.zero[p] = nearest_byte(zero);
        step.bias[p] = (step.zero[p] - zero) * step.scale[p];
      });
      break;
    case Offset::bias:
      each([dtype](const Record& r, StepTerms& step, int p) {
        step.bias[p] = read_floats(r.offsets(8 * size_of(dtype)), dtype);
      });
      break;
    case Offset::block_min:
      each([shared = format.scale == Scale::block_uint4](const Record& r, StepTerms& step, int p) {
        const U32 count = shared ? read_u8(r.scales(8)) >> 4 : read_u8(r.offsets(8));
        step.bias[p] = -r.block_minima() * to_float(count);
      });
      break;
  }
}

/// Fills one `StepTerms` for each step of the slab.
inline void read_terms(const Weights& weights, const Slab& slab, StepTerms* terms) {
  Prefetcher<1, kWeightCache>(slab.records_ahead, 1).advance();
  read_scales(weights, slab, terms);
  read_offsets(weights, slab, terms);
}

/// The same, for the decoders of `with_float_decoder`.
inline void read_float_terms(const Weights& weights, const Slab& slab, StepTerms* terms) {
  read_terms(weights, slab, terms);
  if (!floats_come_from_bytes(weights) || weights.unit == 1) return;
  for (StepTerms& step : std::span(terms, slab.steps))
    unroll<kStripPanels>([&, unit = weights.unit](int p) { step.scale[p] *= unit; });
}

}  // namespace nybble::cpu::NYBBLE_PATH
