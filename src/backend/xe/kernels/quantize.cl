// Rounding to block-scaled formats. Each step is that of format/block_quantizer.hpp, in its order,
// so that the bits agree.

INLINE uint magnitude_bits(float value) { return as_uint(value) & 0x7FFFFFFF; }
INLINE float finite(float value) { return fmin(value, FLT_MAX); }

INLINE uint largest_code(int code, int bits) {
  const uint specials = code == CODE_E5M2 ? 4 : code == CODE_E4M3 ? 1 : 0;
  return (1 << (bits - 1)) - 1 - specials;
}

INLINE float largest_value(int code, int bits) {
  return decode_small_float(code, bits, largest_code(code, bits));
}

/// The code of the nearest finite value, ties to even. Adding the pivot has the FPU round.
INLINE uint encode_small_float(int code, int bits, float value) {
  const int dropped = 23 - mantissa_bits_of(code);
  const uint least_binade = as_uint(power_of_two(1 - exponent_bias_of(code, bits)));
  const float magnitude = fmin(fabs(value), largest_value(code, bits));
  const uint binade = max(as_uint(magnitude) & 0x7F800000, least_binade);
  const float pivot = as_float(binade) * power_of_two(dropped);
  return (((binade - least_binade) >> dropped) + as_uint(magnitude + pivot) - as_uint(pivot)) |
         as_uint(value) >> 31 << (bits - 1);
}

/// As it is stored. E8M0 rounds up, and E4M3 to nearest. All saturate.
INLINE uint encode_scale(int scale, float wanted) {
  if (scale == SCALE_F32) return magnitude_bits(finite(wanted));
  if (scale == SCALE_E4M3) return encode_small_float(CODE_E4M3, 8, wanted);
  return wanted <= 0x1p-127F ? 0 : min((magnitude_bits(wanted) + 0x7FFFFF) >> 23, 254U);
}

typedef struct {
  uint bits;
  float multiplier;  ///< Takes a value to its code's. 0 for a group that is not finite.
} BlockScale;

/// `largest` is the greatest `magnitude_bits` of the group.
INLINE BlockScale fit_scale(const View* to, bool torchao, uint largest) {
  const int scale = to->scale;
  if (largest >= as_uint(INFINITY)) {
    return (BlockScale){scale == SCALE_F32 ? 0x7FC00000 : scale == SCALE_E8M0 ? 0xFF : 0x7F, 0};
  }
  const float magnitude = as_float(largest);
  const float top = largest_value(to->code, to->bits);
  const float gain = to->global_divides ? to->global_value : 1 / to->global_value;
  if (!torchao) {
    const uint bits = encode_scale(scale, magnitude * (gain * (1 / top)));
    const float value = decode_scale(scale, bits);
    return (BlockScale){bits, value == 0 ? FLT_MAX : finite(gain * (1 / value))};
  }
  if (scale == SCALE_E8M0) {
    const int excess = (magnitude_bits(magnitude * gain) >> 23) - (as_uint(top) >> 23);
    const int bits = clamp(excess + 127, 0, 254);
    return (BlockScale){bits, finite(gain / decode_scale(scale, max(bits, 1)))};
  }
  const float wanted =
      to->global_divides ? magnitude / top * to->global_value : magnitude / top / to->global_value;
  const uint bits = encode_scale(scale, fmax(wanted, scale == SCALE_E4M3 ? 0x1p-6F : FLT_MIN));
  return (BlockScale){bits, finite(gain / decode_scale(scale, bits))};
}

/// Writes a group's codes, and returns its scale.
INLINE uint quantize_group(const Matrix* from, const Matrix* to, bool torchao, int row, int group) {
  const int begin = group * group_cols_of(&to->is);
  const int end = min(begin + group_cols_of(&to->is), to->is.cols);
  uint largest = 0;
  for (int col = begin; col < end; ++col) {
    largest = max(largest, magnitude_bits(float_element_at(from, row, col)));
  }
  const BlockScale scale = fit_scale(&to->is, torchao, largest);

  global uchar* bytes = to->data + row * to->is.stride + (long)begin * to->is.bits / 8;
  uint pending = 0;
  int pending_bits = 0;
  for (int col = begin; col < end; ++col) {
    const float value = float_element_at(from, row, col) * scale.multiplier;
    if (scale.multiplier != 0) {
      pending |= encode_small_float(to->is.code, to->is.bits, value) << pending_bits;
    }
    pending_bits += to->is.bits;
    if (pending_bits >= 8) {
      *bytes++ = pending;
      pending >>= 8;
      pending_bits -= 8;
    }
  }
  if (pending_bits != 0) *bytes = pending;
  return scale.bits;
}

/// A work-item takes one scale, of those that the swizzle's padding makes too. With a member, `to`
/// is its D.
STEP_KERNEL void quantize(MATRIX_PARAMETERS(from), MATRIX_PARAMETERS(to), int torchao,
                          ADDRESS(device_tokens), MEMBER_PARAMETERS, int gated) {
  const Matrix from = MATRIX(from);
  Matrix to = MATRIX(to);
  global const Member* member = MEMBER;
  if (member != 0) {
    if (is_skipped(member, limits) || member->n >> gated == 0) return;
    move_matrix(&to, member->d, member->d_scales, member->m, member->n >> gated, member->d_stride);
  }
  const int groups = groups_of(&to.is);
  const int padded_groups = to.is.swizzled ? ceil_div(groups, 4) * 4 : groups;
  const long row = get_global_id(0) / padded_groups;
  const int group = get_global_id(0) % padded_groups;
  if (row >= (to.is.swizzled ? ceil_div(to.is.rows, 128) * 128 : to.is.rows)) return;
  const bool padding = row >= to.is.rows || group >= groups;
  if (!padding && IS_SET(device_tokens) && row >= int_at(AT(device_tokens), 0)) return;

  const uint scale = padding ? 0 : quantize_group(&from, &to, torchao, row, group);
  const long index = scale_index(&to.is, row, group);
  if (to.is.scale == SCALE_F32) {
    ((global uint*)to.scales)[index] = scale;
  } else {
    to.scales[index] = scale;
  }
}

// The global scale takes three kernels, which keep the largest finite magnitude in its place.

STEP_KERNEL void clear_largest(ADDRESS(largest)) {
  if (get_global_id(0) == 0) *(global uint*)AT(largest) = 0;
}

STEP_KERNEL void find_largest(MATRIX_PARAMETERS(from), ADDRESS(largest)) {
  const Matrix from = MATRIX(from);
  uint largest = 0;
  for (int row = get_group_id(0); row < from.is.rows; row += get_num_groups(0)) {
    for (int col = get_local_id(0); col < from.is.cols; col += STEP_ITEMS) {
      const uint magnitude = magnitude_bits(float_element_at(&from, row, col));
      if (magnitude < as_uint(INFINITY)) largest = max(largest, magnitude);
    }
  }
  largest = work_group_reduce_max(largest);
  if (get_local_id(0) == 0) atomic_max((global uint*)AT(largest), largest);
}

STEP_KERNEL void finish_global_scale(ADDRESS(largest), int code, int bits) {
  if (get_global_id(0) != 0) return;
  global float* result = (global float*)AT(largest);
  const float top = largest_value(code, bits) * largest_value(CODE_E4M3, 8);
  *result = *result == 0 ? 1 : fmax(*result / top, FLT_MIN);
}
