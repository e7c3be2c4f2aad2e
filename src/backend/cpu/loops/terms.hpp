#pragma once

// Every kind of scale and offset becomes floats here, once for each slab, so that the inner loops
// are specialized by decoder alone.

#include "backend/cpu/loops/decoders.hpp"
#include "backend/cpu/loops/numbers.hpp"

namespace nybble::cpu::NYBBLE_PATH {

/// A weight is scale * (code - zero) + bias.
struct StepTerms {
  F32 scale[kStripPanels];
  F32 zero[kStripPanels];  ///< An integer.
  F32 bias[kStripPanels];  ///< Set only if the weights have biases.
};

inline int step_count(const Weights& weights, const Slab& slab) {
  return ceil_div(slab.chunks * kChunkCols, weights.step_cols);
}

/// What one panel stores for one group.
struct Record {
  const std::byte* scales;
  const std::byte* offsets;
  const std::byte* header;
  std::int64_t panel;
  std::int64_t group;
};

/// Calls `body(record, terms, panel of the strip)` for each step and panel.
template <class Body>
[[gnu::flatten]] void for_each_record(const Weights& weights, const Slab& slab, StepTerms* terms,
                                      const Body& body) {
  const PackedLayout& layout = weights.layout;
  const RecordShape shape = layout.record;
  const std::int64_t group_cols = layout.group_cols;
  const int step_cols = weights.step_cols;
  const auto panels = slab.panels;
  const std::byte* starts[kStripPanels];
  unroll<kStripPanels>([&](int p) { starts[p] = weights.data + layout.records_at(panels[p]); });

  std::int64_t group = slab.first_col / group_cols;
  std::int64_t cols_left = ((group + 1) * group_cols) - slab.first_col;
  for (const StepTerms* end = terms + step_count(weights, slab); terms != end; ++terms) {
    const std::int64_t record = shape.record_at(group);
    const std::int64_t header = shape.header_at(group);
    unroll<kStripPanels>([&](int p) {
      const std::byte* scales = starts[p] + record;
      body({scales, scales + shape.scale_bytes, starts[p] + header, panels[p], group}, *terms, p);
    });
    cols_left -= step_cols;
    if (cols_left <= 0) {
      ++group;
      cols_left = group_cols;
    }
  }
}

inline F32 e8m0_scale(U32 bytes) {
  const U32 bits = bytes << 23;
  // The top bit of the mantissa turns 0 into the subnormal 2^-127, and infinity into NaN.
  return as<F32>(as<I32>((bytes + 1) & 0xFE) == 0 ? bits | (1U << 22) : bits);
}

inline F32 nested_scale(const Weights& weights, std::int64_t groups, const Record& record) {
  const PackedLayout& layout = weights.layout;
  const std::int64_t first = (record.panel * kLanes * groups) + record.group;
  const U32 runs = ((lane_numbers() * static_cast<std::uint32_t>(groups)) +
                    static_cast<std::uint32_t>(first % kNestedRun)) /
                   kNestedRun;
  const F32 factors =
      gather(weights.data + layout.nested_scales + (4 * (first / kNestedRun)), runs);
  // Not fused: the format rounds after each step.
  return (gather(weights.data + layout.nested_table, read_u8(record.scales)) * factors) +
         load<float>(weights.data + layout.nested_offset);
}

inline void read_scales(const Weights& weights, const Slab& slab, float unit, StepTerms* terms) {
  const F32 zero = splat(static_cast<float>(weights.zero));
  const auto set = [&](const auto& scale_of) {
    for_each_record(weights, slab, terms, [=](const Record& record, StepTerms& step, int p) {
      step.scale[p] = scale_of(record) * unit;
      step.zero[p] = zero;
    });
  };
  switch (weights.format().scale) {
    case Scale::f32: return set([&](const Record& r) { return read_floats(r.scales, DType::f32); });
    case Scale::f16: return set([&](const Record& r) { return read_floats(r.scales, DType::f16); });
    case Scale::bf16:
      return set([&](const Record& r) { return read_floats(r.scales, DType::bf16); });
    case Scale::e4m3:
      return set([&](const Record& r) {
        return from_f16(e4m3_to_f16(read_u8(r.scales) << 8), 0) * 0x1p8F;
      });
    case Scale::e8m0: return set([&](const Record& r) { return e8m0_scale(read_u8(r.scales)); });
    case Scale::block_int8:
      return set([&](const Record& r) {
        return read_f16(r.header) * to_float(as<I32>(read_u8(r.scales) << 24) >> 24);
      });
    case Scale::block_uint4:
      return set(
          [&](const Record& r) { return read_f16(r.header) * to_float(read_u8(r.scales) & 15); });
    case Scale::nested:
      return set([&weights, groups = weights.layout.spec.groups()](const Record& r) {
        return nested_scale(weights, groups, r);
      });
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
    case Offset::none: return;
    case Offset::zero_point:
      return each([packed = format.bits <= 4](const Record& r, StepTerms& step, int p) {
        step.zero[p] = to_float(packed ? read_nibbles(r.offsets) : read_u8(r.offsets));
      });
    case Offset::float_zero:
      return each([dtype](const Record& r, StepTerms& step, int p) {
        const F32 zero = read_floats(r.offsets, dtype);
        step.zero[p] = nearest_byte(zero);
        step.bias[p] = (step.zero[p] - zero) * step.scale[p];
      });
    case Offset::bias:
      return each([dtype](const Record& r, StepTerms& step, int p) {
        step.bias[p] = read_floats(r.offsets, dtype);
      });
    case Offset::block_min:
      return each(
          [shared = format.scale == Scale::block_uint4](const Record& r, StepTerms& step, int p) {
            const U32 count = shared ? read_u8(r.scales) >> 4 : read_u8(r.offsets);
            step.bias[p] = -read_f16(r.header + (2 * kLanes)) * to_float(count);
          });
  }
}

/// Asks for a line that will be read once.
inline void prefetch(const std::byte* base, std::ptrdiff_t offset) {
  // The address may lie outside the buffer, which a pointer must not.
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + offset),
                     0, 2);
}

/// Fills one `StepTerms` for each step of the slab, with scales `unit` times the stored ones.
inline void read_terms(const Weights& weights, const Slab& slab, float unit, StepTerms* terms) {
  const PackedLayout& layout = weights.layout;
  const std::int64_t first = layout.record.record_at(slab.first_col / layout.group_cols);
  const int bytes = (step_count(weights, slab) * layout.record.bytes) + layout.record.header_bytes;
  for (const std::int64_t panel : slab.panels) {
    const std::byte* records = weights.data + layout.records_at(panel) + first;
    for (int at = 0; at < bytes + kCacheLine - 1; at += kCacheLine) {
      prefetch(records, slab.records_ahead + at);
    }
  }
  read_scales(weights, slab, unit, terms);
  read_offsets(weights, slab, terms);
}

}  // namespace nybble::cpu::NYBBLE_PATH
