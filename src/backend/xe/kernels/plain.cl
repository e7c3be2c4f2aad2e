// The kernel that takes any product, on the FMA engine. It has the shape of the one for few rows,
// but knows nothing of B when it is compiled.

/// Four codes of a lane's stream, from the bit `position`.
INLINE uint4 four_codes(global const uint* words, long position, int bits) {
  global const uint* word = words + position / 32 * PANEL_ROWS;
  const uint window = upsample(word[PANEL_ROWS], word[0]) >> position % 32;
  return (uint4)window >> (uint4)(0, 1, 2, 3) * bits & ((1 << bits) - 1);
}

INLINE Strip packed_strip(const Weights* b, local const float* values, int row, int step) {
  const int bits = b->encoding.bits;
  global const uint* words = codes_of(b, row / PANEL_ROWS, bits) + lane_index();
  Strip strip;
#pragma unroll
  for (int quad = 0; quad < STEP_COLS / 4; ++quad) {
    const uint4 codes = four_codes(words, ((long)step * STEP_COLS + quad * 4) * bits, bits);
#pragma unroll
    for (int i = 0; i < 4; ++i) strip[quad * 4 + i] = values[codes[i]];
  }
  const Terms terms = terms_of(b, row, step / b->layout.group_steps);
  return fma(strip - terms.zero, terms.scale, terms.bias);
}

INLINE Strip unpacked_strip(const Matrix* b, local const float* values, int row, int step) {
  const int first = step * STEP_COLS;
  if (row >= b->is.rows) return 0;
  Strip strip;
#pragma unroll
  for (int k = 0; k < STEP_COLS; ++k) {
    // The last column stands in for those after it, whose activations are zero.
    strip[k] = values[code_at(b, row, min(first + k, b->is.cols - 1))];
  }
  return strip * scale_at(b, row, first);
}

/// Writes the block's tokens from `begin` up to `end`. B is `unpacked` if that has `bits`.
INLINE void multiply_block(global const Element* a, const Weights* b, const Matrix* unpacked,
                           const Writer* out, int first_token, int begin, int end,
                           local float* values, local Partials partials) {
  const View* view = &unpacked->is;
  for (uint code = get_local_id(0); code < 1 << (b->encoding.bits | view->bits);
       code += SUB_GROUPS * LANES) {
    values[code] =
        view->bits != 0 ? decode_small_float(view->code, view->bits, code) : value_of(b, code);
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  const int panel = get_group_id(1);
  const int row = panel * PANEL_ROWS + lane_index();
  Sums total = 0;
  for (int step = get_sub_group_id(); step * STEP_COLS < b->layout.stored_cols;
       step += SUB_GROUPS) {
    const Strip strip = view->bits != 0 ? unpacked_strip(unpacked, values, row, step)
                                        : packed_strip(b, values, row, step);
    total += multiply(load_fragment(a + (long)step * BLOCK_TOKENS * STEP_COLS), strip, 0);
  }
  float sums[BLOCK_TOKENS][1];
  vstore8(total, 0, sums[0]);
  write_split_sums(out, b, partials, sums, 1, first_token, begin, end, panel);
}

__attribute__((intel_reqd_sub_group_size(LANES)))
__attribute__((reqd_work_group_size(SUB_GROUPS * LANES, 1, 1))) kernel void
product(ADDRESS(a), ADDRESS(b), Encoding encoding, Layout layout, MATRIX_PARAMETERS(unpacked),
        OUTPUT_PARAMETERS, MEMBER_PARAMETERS, EXPERT_PARAMETERS) {
  local float values[256];
  local Partials partials;
  Weights b = {AT(b), encoding, layout};
  Matrix unpacked = MATRIX(unpacked);
  global const Member* member = MEMBER;
  if (member != 0) {
    if (is_skipped(member, limits)) return;
    b.data = (global const uchar*)member->b;
    b.layout = layout_of(&b.encoding, member);
    move_matrix(&unpacked, member->b, member->b_scales, member->n, member->k, member->b_stride);
    output.tokens = member->m;
    output.rows = member->n;
    output.alpha = member->alpha;
    output.beta = member->beta;
    output.c_stride = member->c_stride;
    c_base = (global uchar*)member->c;
    bias_base = (global uchar*)member->bias;
    if (!IS_SET(d)) {  // Otherwise it is the workspace, on the way to a scaled D.
      d_base = (global uchar*)member->d;
      output.d_stride = member->d_stride;
    }
  }
  Writer out = WRITER;
  const int first_token = get_group_id(0) * BLOCK_TOKENS;
  const int last_token = min(first_token + BLOCK_TOKENS, out.is.tokens);
  if (first_token >= last_token || get_group_id(1) * PANEL_ROWS >= out.is.rows) return;
  global const Element* a =
      (global const Element*)AT(a) + (long)first_token * b.layout.tiles * TILE_COLS;

  // The block is multiplied by each expert that has tokens in it. Any other product is as one
  // expert.
  global const int* offsets = (global const int*)AT_OR_NULL(offsets);
  global const uchar* first_b = b.data;
  global const uchar* first_bias = out.bias;
  const int end = offsets != 0 ? min(last_token, offsets[experts.count]) : last_token;
  for (int token = first_token, next; token < end; token = next) {
    const int expert = offsets != 0 ? expert_at(offsets, experts.count, token) : 0;
    next = offsets != 0 ? clamp(offsets[expert + 1], token + 1, end) : end;
    b.data = first_b + expert * experts.stride;
    out.bias = first_bias + expert * experts.bias_stride;
    multiply_block(a, &b, &unpacked, &out, first_token, token - first_token, next - first_token,
                   values, partials);
  }
}
