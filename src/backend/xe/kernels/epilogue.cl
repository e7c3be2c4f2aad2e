// From f32 sums to D.

#define OUTPUT_PARAMETERS                                                      \
  Output output, ADDRESS(c), ADDRESS(bias), ADDRESS(d), ADDRESS(device_alpha), \
      ADDRESS(device_tokens)

typedef struct {
  Output is;
  global const uchar* c;
  global const uchar* bias;  ///< May be null.
  global uchar* d;
} Writer;

/// The writer that a kernel's OUTPUT_PARAMETERS describe.
#define WRITER                                                                              \
  (Writer) {                                                                                \
    with_device_values(output, AT_OR_NULL(device_alpha), AT_OR_NULL(device_tokens)), AT(c), \
        AT_OR_NULL(bias), AT(d)                                                             \
  }

INLINE Output with_device_values(Output output, global const uchar* alpha,
                                 global const uchar* tokens) {
  if (alpha != 0) output.alpha *= float_at(alpha, 0);
  if (tokens != 0) output.tokens = min(output.tokens, int_at(tokens, 0));
  return output;
}

INLINE float activate(const Output* output, float x) {
  const int activation = output->activation;
  if (activation == ACTIVATION_NONE) return x;
  if (activation == ACTIVATION_RELU) return x < 0 ? 0 : x;
  if (activation == ACTIVATION_GELU) return 0.5F * x * erfc(-M_SQRT1_2_F * x);
  // The others are all x * sigmoid(gate).
  float gate = x;
  if (activation == ACTIVATION_GELU_TANH) {
    gate = M_SQRT2_F * M_2_SQRTPI_F * x * fma(0.044715F * x, x, 1);
  } else if (activation == ACTIVATION_CLAMPED_SWIGLU) {
    x = x > output->limit ? output->limit : x;
    gate = 1.702F * x;
  }
  return x / (1 + exp(-gate));
}

/// What an up projection multiplies its gate by. A NaN stays one, which `clamp` would not ensure.
INLINE float up_factor(const Output* output, float up) {
  if (output->activation != ACTIVATION_CLAMPED_SWIGLU) return up;
  return (fabs(up) > output->limit ? copysign(output->limit, up) : up) + 1;
}

/// What a lane needs for all the tokens of its row.
typedef struct {
  int index;
  bool exists;
  float factor;
  float bias;
} Row;

INLINE Row row_at(const Writer* out, const Weights* b, int index) {
  if (index >= out->is.rows) return (Row){index, false};
  return (Row){index, true, row_factor_of(b, index),
               out->bias != 0 ? load_float(out->bias, out->is.bias_type, index) : 0};
}

/// The lanes of a sub-group write one token's results for neighbouring rows.
INLINE void write_result(const Writer* out, int token, Row row, float sum) {
  float value = fma(sum * row.factor, out->is.alpha, row.bias);
  if (out->is.beta != 0 && row.exists) {
    const float c = load_float(out->c, out->is.c_type, token * out->is.c_stride + row.index);
    value = fma(out->is.beta, c, value);
  }
  float result = activate(&out->is, value);
  if (out->is.gated) result *= up_factor(&out->is, intel_sub_group_shuffle_xor(value, 1));
  if (row.exists && (row.index & out->is.gated) == 0) {
    const long index = token * out->is.d_stride + (row.index >> out->is.gated);
    store_float(out->d, out->is.d_type, index, result);
  }
}

// Where sub-groups split K, their sums meet in local memory.
typedef float Partials[SUB_GROUPS][BLOCK_TOKENS][PANEL_ROWS];

/// Adds them in a fixed order, so that a call's bits do not depend on timing, and writes those of
/// the block's tokens from `begin` up to `end`.
INLINE void write_split_sums(const Writer* out, const Weights* b, local Partials partials,
                             const float sums[BLOCK_TOKENS][PANEL_STRIPS], float factor,
                             int first_token, int begin, int end, int panel) {
  const int sub_group = get_sub_group_id();
  UNROLLED for (int token = 0; token < BLOCK_TOKENS; ++token) {
    UNROLLED for (int strip = 0; strip < PANEL_STRIPS; ++strip) {
      partials[sub_group][token][strip * LANES + lane_index()] = sums[token][strip];
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  const int panel_row = sub_group % PANEL_STRIPS * LANES + lane_index();
  const Row row = row_at(out, b, panel * PANEL_ROWS + panel_row);
#pragma nounroll
  for (int token = begin + sub_group / PANEL_STRIPS; token < end;
       token += SUB_GROUPS / PANEL_STRIPS) {
    float total = 0;
    UNROLLED for (int split = 0; split < SUB_GROUPS; ++split) {
      total += partials[split][token][panel_row];
    }
    write_result(out, first_token + token, row, total * factor);
  }
}
