// Kernel arguments, and single numbers in memory.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL FP_CONTRACT OFF  // Products are fused where `fma` says so, on every compiler.

#define INLINE static inline __attribute__((always_inline))
#define STEP_KERNEL __attribute__((reqd_work_group_size(STEP_ITEMS, 1, 1))) kernel

// A `cl_mem` cannot be offset on the host, so every address is passed in two parts.
#define ADDRESS(name) global uchar *name##_base, long name##_offset
#define AT(name) (name##_base + name##_offset)
#define IS_SET(name) (name##_base != 0)
#define AT_OR_NULL(name) (IS_SET(name) ? AT(name) : (global uchar*)0)

INLINE int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

INLINE uint word_at(global const uchar* address) { return *(global const uint*)address; }
INLINE float float_at(global const uchar* array, long index) {
  return ((global const float*)array)[index];
}
INLINE int int_at(global const uchar* array, long index) {
  return ((global const int*)array)[index];
}

/// The float whose bits are the lowest of `bits`.
INLINE float widen(int type, uint bits) {
  if (type == TYPE_F16) return as_half((ushort)bits);
  return as_float(type == TYPE_BF16 ? bits << 16 : bits);
}

/// Rounds to nearest even, in a 16-bit type.
INLINE ushort narrow(int type, float value) {
  if (type == TYPE_F16) return as_ushort(convert_half_rte(value));
  const uint bits = as_uint(value);
  return isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE float load_float(global const uchar* array, int type, long index) {
  if (type == TYPE_F32) return float_at(array, index);
  return widen(type, ((global const ushort*)array)[index]);
}

INLINE void store_float(global uchar* array, int type, long index, float value) {
  if (type == TYPE_F32) {
    ((global float*)array)[index] = value;
  } else {
    ((global ushort*)array)[index] = narrow(type, value);
  }
}

INLINE float power_of_two(int exponent) { return as_float((exponent + 127) << 23); }

INLINE int mantissa_bits_of(int code) {
  if (code == CODE_E2M1) return 1;
  return code == CODE_E2M3 || code == CODE_E4M3 ? 3 : 2;
}

INLINE int exponent_bias_of(int code, int bits) {
  return (1 << (bits - mantissa_bits_of(code) - 2)) - 1;
}

/// With its mantissa in f16's place, a small float reads as its value times a power of two.
INLINE float decode_small_float(int code, int bits, uint value) {
  const uint magnitude = value & ((1 << (bits - 1)) - 1);
  const uint sign = value >> (bits - 1) << 15;
  if (code == CODE_E4M3 && magnitude == 0x7F) return NAN;
  return widen(TYPE_F16, sign | magnitude << (10 - mantissa_bits_of(code))) *
         power_of_two(15 - exponent_bias_of(code, bits));
}

/// A scale that is a number by itself, from the lowest of `bits`.
INLINE float decode_scale(int scale, uint bits) {
  if (scale == SCALE_E4M3) return decode_small_float(CODE_E4M3, 8, bits & 255);
  if (scale != SCALE_E8M0) return widen(scale, bits);
  const uint exponent = bits & 255;
  return exponent == 255 ? NAN : as_float(max(exponent << 23, 1U << 22));
}
