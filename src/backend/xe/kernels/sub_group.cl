// What a sub-group does as one: block reads, and the matrix instruction.
//
// With MODEL defined the program is for a CPU runtime. Such a runtime has no `dpas`, and accepts
// block reads that a GPU does not. Nothing else in the source differs.

#define LANES LANES_OF(ENGINE)

#ifdef MODEL
#define UNROLLED _Pragma("nounroll")  // Registers are no concern there, and compile time is.
/// A misaligned read gives all ones, which is NaN as a float and wrong as a code.
#define CHECKED(type, read, address) ((ulong)(address) % 4 == 0 ? read(address) : (type) - 1)
#else
#define UNROLLED _Pragma("unroll")
#define CHECKED(type, read, address) read(address)
#endif

INLINE int lane_index(void) { return get_sub_group_local_id(); }

/// Lane l gets the words l, l + LANES and so on. `count` is 2, 4, or a multiple of 8.
INLINE void read_words(global const uint* from, int count, uint* words) {
  if (count == 2) vstore2(CHECKED(uint2, intel_sub_group_block_read2, from), 0, words);
  if (count == 4) vstore4(CHECKED(uint4, intel_sub_group_block_read4, from), 0, words);
  UNROLLED for (int i = 0; i < count / 8; ++i) {
    vstore8(CHECKED(uint8, intel_sub_group_block_read8, from + i * 8 * LANES), i, words);
  }
}

/// Starts `size` bytes on their way from memory to the L3 cache.
INLINE void prefetch_bytes(global const void* from, int size) {
  prefetch((global const uint*)from + lane_index() * (size / 4 / LANES), 1);
}

/// The same for the L1 cache, which only Xe-HPC and later can be asked to fill.
INLINE void prefetch_bytes_closely(global const void* from, int size) {
#ifdef cl_intel_subgroup_buffer_prefetch
  UNROLLED for (int word = 0; word < size / 4; word += 4 * LANES) {
    intel_sub_group_block_prefetch_ui4((global const uint*)from + word);
  }
#endif
}

#if ENGINE != ENGINE_FMA

// `dpas` multiplies 1 or 8 tokens by LANES rows over 16 columns. A lane holds one row of B, as
// eight pairs, and that row's sums. Each token's columns are spread over the lanes, in order.
#if LANES == 8
typedef int Token;
typedef int8 Tokens;
INLINE Token read_token(global const ushort* from) {
  return as_int(CHECKED(uint, intel_sub_group_block_read, (global const uint*)from));
}
INLINE Tokens read_tokens(global const ushort* from) {
  return as_int8(CHECKED(uint8, intel_sub_group_block_read8, (global const uint*)from));
}
#else
typedef short Token;
typedef short8 Tokens;
INLINE Token read_token(global const ushort* from) {
  return CHECKED(ushort, intel_sub_group_block_read_us, from);
}
INLINE Tokens read_tokens(global const ushort* from) {
  return as_short8(CHECKED(ushort8, intel_sub_group_block_read_us8, from));
}
#endif

#ifdef MODEL
// cl_intel_subgroup_matrix_multiply_accumulate, as its specification has it.
INLINE float __attribute__((overloadable)) dpas(Token a, int8 b, float sum) {
  const int lane_cols = STEP_COLS / LANES;
#pragma unroll
  for (int k = 0; k < STEP_COLS; ++k) {
    const float x = sub_group_broadcast(widen(TYPE, a >> k % lane_cols * 16), k / lane_cols);
    sum = fma(x, widen(TYPE, b[k / 2] >> k % 2 * 16), sum);
  }
  return sum;
}
INLINE float8 __attribute__((overloadable)) dpas(Tokens a, int8 b, float8 sums) {
  Token tokens[8];
  float results[8];
  vstore8(a, 0, tokens);
  vstore8(sums, 0, results);
  UNROLLED for (int i = 0; i < 8; ++i) results[i] = dpas(tokens[i], b, results[i]);
  return vload8(0, results);
}
#elif TYPE == TYPE_F16
#define dpas intel_sub_group_f16_f16_matrix_mad_k16
#else
#define dpas intel_sub_group_bf16_bf16_matrix_mad_k16
#endif

#endif
