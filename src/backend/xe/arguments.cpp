#include "backend/xe/arguments.hpp"

#include <cstddef>

#include "nybble/device_group.hpp"

namespace nybble::xe {
namespace {

/// An enumerator, or a size that the API has limited to 2^30.
template <class Value>
constexpr int number(Value value) {
  return static_cast<int>(value);
}

template <class... Enums>
constexpr bool counts_up(Enums... values) {
  int expected = 0;
  return ((number(values) == expected++) && ...);
}

// The kernels number each of these from 0, in this order.
static_assert(counts_up(DType::f32, DType::f16, DType::bf16));
static_assert(counts_up(Code::integer, Code::nf4, Code::iq4, Code::table, Code::e2m1, Code::e2m3,
                        Code::e3m2, Code::e4m3, Code::e5m2));
static_assert(counts_up(Scale::f32, Scale::f16, Scale::bf16, Scale::e4m3, Scale::e8m0,
                        Scale::block_int8, Scale::block_uint4, Scale::nested));
static_assert(counts_up(Offset::none, Offset::zero_point, Offset::float_zero, Offset::bias,
                        Offset::block_min));
static_assert(counts_up(RowFactor::none, RowFactor::multiplies, RowFactor::divides));
static_assert(counts_up(Activation::none, Activation::relu, Activation::gelu, Activation::gelu_tanh,
                        Activation::silu, Activation::clamped_swiglu));
static_assert(device::CODE_TABLE_SIZE == kCodeTableSize &&
              device::NESTED_TABLE_SIZE == kNestedTableSize && device::NESTED_RUN == kNestedRun);
static_assert(sizeof(device::Member) == sizeof(GroupMember) &&
              offsetof(device::Member, a) == offsetof(GroupMember, a) &&
              offsetof(device::Member, d_stride) == offsetof(GroupMember, d_stride));

}  // namespace

MatrixArguments arguments_of(MatrixView matrix) {
  device::View view{};
  view.stride = matrix.stride;
  view.rows = number(matrix.rows);
  view.cols = number(matrix.cols);
  view.type = number(matrix.dtype);
  return {view, matrix.data, nullptr, nullptr};
}

MatrixArguments arguments_of(const ScaledView& matrix) {
  const Format& format = matrix.format;
  return {{.stride = matrix.stride,
           .rows = number(matrix.rows),
           .cols = number(matrix.cols),
           .type = TYPE_F32,
           .code = number(format.code),
           .bits = format.bits,
           .group = format.group,
           .scale = number(format.scale),
           .scale_rows = format.scale_rows,
           .swizzled = number(matrix.layout == ScaleLayout::swizzled),
           .global_divides = number(matrix.global.divides),
           .global_value = matrix.global.value},
          matrix.codes,
          matrix.scales,
          matrix.global.device_value};
}

WeightArguments arguments_of(const void* data, const PackedLayout& layout) {
  const MatrixSpec& spec = layout.spec;
  const Format& format = spec.format;
  return {data,
          {.code = number(format.code),
           .bits = format.bits,
           .group = format.group,
           .scale = number(format.scale),
           .offset = number(format.offset),
           .row_factor = number(spec.row_factor),
           .scale_bytes = format.scale_bytes(),
           .offset_bits = layout.record.offset_bits,
           .record_bytes = layout.record.bytes,
           .header_bytes = layout.record.header_bytes,
           .block_shift = layout.record.block_shift},
          {.records = layout.records,
           .panel_record_bytes = layout.panel_record_bytes,
           .code_table = layout.code_table,
           .nested_table = layout.nested_table,
           .nested_offset = layout.nested_offset,
           .nested_scales = layout.nested_scales,
           .row_factors = layout.row_factors,
           .permutation = spec.permuted_cols != 0 ? layout.permutation : 0,
           .stored_cols = number(spec.stored_cols()),
           .tiles = number(layout.tiles),
           .group_steps = number(layout.group_cols / STEP_COLS),
           .groups = number(spec.groups())}};
}

OutputArguments arguments_of(const Epilogue& epilogue, MutableMatrixView d, std::int64_t rows,
                             const std::int32_t* device_rows) {
  return {{.c_stride = epilogue.c.stride,
           .d_stride = d.stride,
           .tokens = number(d.rows),
           .rows = number(rows),
           .c_type = number(epilogue.c.dtype),
           .bias_type = number(epilogue.bias.dtype),
           .d_type = number(d.dtype),
           .activation = number(epilogue.activation),
           .gated = number(epilogue.gated),
           .alpha = epilogue.alpha,
           .beta = epilogue.beta,
           .limit = epilogue.limit},
          epilogue.beta != 0 ? epilogue.c.data : nullptr,
          epilogue.bias.data,
          d.data,
          epilogue.device_alpha,
          device_rows};
}

}  // namespace nybble::xe
