// From a step's codes to a strip, in registers.
//
// A strip holds V(q) - Z, without the scale. Integers and e2m1 are then exact in either 16-bit
// type, whatever the range of the scales, and the loop applies those to the sums in f32.

#define BITS (SCHEME == SCHEME_INT8 ? 8 : 4)
#define STEP_WORDS (BITS / 2)

#if SCHEME == SCHEME_INT4 || SCHEME == SCHEME_INT8

#define DECODER_WORDS 1  // Integers need no table.

INLINE float prepare_decoder(const Weights* b, local uint* state) { return 1; }

// A code that is masked into the mantissa of a power of two adds itself to that power. Taking away
// the power and the zero point leaves V(q) - Z, exactly and with no conversion. Each place in a
// half word has its own power, so a word is shifted only once.
#define WORD_PAIRS (16 / BITS)
#define CODE_MASK ((1U << BITS) - 1)

INLINE float code_as_float(uint word, int position, float zero) {
  const int shift = position % 16;
  const float power = power_of_two(23 - shift);
  return as_float((word >> (position - shift) & CODE_MASK << shift) | as_uint(power)) -
         (power + zero);
}

INLINE Strip decode(const uint words[STEP_WORDS], float zero, local const uint* state) {
  Strip strip;
#pragma unroll
  for (int pair = 0; pair < STEP_COLS / 2; ++pair) {
    const uint word = words[pair / WORD_PAIRS];
    const int position = pair % WORD_PAIRS * 2 * BITS;
    const float even = code_as_float(word, position, zero);
    const float odd = code_as_float(word, position + BITS, zero);
#if TYPE == TYPE_F16
    strip[pair] = as_int((half2)((half)even, (half)odd));
#elif TYPE == TYPE_BF16
    strip[pair] = as_uint(odd) | as_uint(even) >> 16;  // Their low halves are zero.
#else
    strip[2 * pair] = even;
    strip[2 * pair + 1] = odd;
#endif
  }
  return strip;
}

#elif ENGINE == ENGINE_FMA

// The table has one entry in each bank of local memory, so lanes never collide.
#define DECODER_WORDS CODE_TABLE_SIZE

INLINE float prepare_decoder(const Weights* b, local uint* table) {
  const uint code = get_local_id(0);
  if (code < CODE_TABLE_SIZE) table[code] = as_uint(value_of(b, code));
  barrier(CLK_LOCAL_MEM_FENCE);
  return 1;
}

INLINE Strip decode(const uint words[STEP_WORDS], float zero, local const uint* table) {
  Strip strip;
#pragma unroll
  for (int k = 0; k < STEP_COLS; ++k) strip[k] = as_float(table[words[k / 8] >> k % 8 * 4 & 15]);
  return strip;
}

#else

// A byte of codes looks up a pair of values, as `dpas` takes them. Copies of the table lie in
// different banks of local memory, and a lane keeps to one.
#define TABLE_COPIES 8
#define DECODER_WORDS (256 * TABLE_COPIES)

/// Returns the power of two by which the table was divided, to bring it into f16's range.
INLINE float prepare_decoder(const Weights* b, local uint* pairs) {
  int exponent = 0;
  if (has_code_table(b->encoding.code)) {
    const int code = lane_index();
    const float larger = fmax(fabs(value_of(b, code)), fabs(value_of(b, 15 - code)));
    exponent = clamp(ilogb(sub_group_reduce_max(larger)), -126, 126);
  }
  const float gain = power_of_two(-exponent);
  for (uint byte = get_local_id(0); byte < 256; byte += SUB_GROUPS * LANES) {
    const uint pair = upsample(narrow(TYPE, value_of(b, byte >> 4) * gain),
                               narrow(TYPE, value_of(b, byte & 15) * gain));
    vstore8((uint8)pair, byte, pairs);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return power_of_two(exponent);
}

INLINE Strip decode(const uint words[STEP_WORDS], float zero, local const uint* pairs) {
  local const uint* copy = pairs + lane_index() % TABLE_COPIES;
  const uchar8 bytes = as_uchar8(vload2(0, words));
  Strip strip;
#pragma unroll
  for (int i = 0; i < 8; ++i) strip[i] = copy[bytes[i] * TABLE_COPIES];
  return strip;
}

#endif
