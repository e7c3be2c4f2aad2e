// The kernel that readies A for a main loop, and one that copies.

INLINE float root_mean_square(const Matrix* a, int token, float epsilon) {
  float sum = 0;
  for (int col = get_local_id(0); col < a->is.cols; col += STEP_ITEMS) {
    const float value = float_element_at(a, token, col);
    sum = fma(value, value, sum);
  }
  return sqrt(work_group_reduce_add(sum) / a->is.cols + epsilon);
}

/// Gathers, decodes, normalizes, permutes and pads, into the order of engines.cl. A work-group
/// takes a part of one token, of whole blocks.
STEP_KERNEL void stage(MATRIX_PARAMETERS(a), ADDRESS(slots), ADDRESS(norm_weight), Staging staging,
                       ADDRESS(b), Encoding encoding, Layout layout, MEMBER_PARAMETERS,
                       EXPERT_PARAMETERS, ADDRESS(staged)) {
  Matrix a = MATRIX(a);
  global const Member* member = MEMBER;
  const int position = get_group_id(0);
  if (member != 0) {
    if (is_skipped(member, limits)) return;
    move_matrix(&a, member->a, member->a_scales, member->m, member->k, member->a_stride);
    b_base = (global uchar*)member->b;
    layout = layout_of(&encoding, member);
  }
  const int block_tokens = staging.block_tokens;
  const int first_position = position - position % block_tokens;
  if (first_position >= a.is.rows) return;
  int token = position < a.is.rows ? position : -1;
  if (IS_SET(slots) && token >= 0) {
    const int slot = int_at(AT(slots), position);
    token = slot >= 0 ? slot / staging.top_k : -1;
  }
  if (IS_SET(offsets)) {  // Each expert has its own permutation.
    b_offset += expert_at((global const int*)AT(offsets), experts.count, position) * experts.stride;
  }
  const bool normalizes = IS_SET(norm_weight) && token >= 0;
  const float gain = normalizes ? 1 / root_mean_square(&a, token, staging.epsilon) : 1;

  const int padded_cols = layout.tiles * TILE_COLS;
  const long start = (long)first_position * padded_cols + (position - first_position) * STEP_COLS;
  const int first = get_group_id(1) * STAGING_COLS;
  for (int col = first + get_local_id(0); col < min(first + STAGING_COLS, padded_cols);
       col += STEP_ITEMS) {
    int source = token >= 0 && col < layout.stored_cols ? col : -1;
    if (source >= 0 && layout.permutation != 0) source = int_at(AT(b) + layout.permutation, col);
    float value = source >= 0 ? element_at(&a, token, source) : 0;
    if (source >= 0 && normalizes) {
      value *=
          gain * (load_float(AT(norm_weight), staging.norm_type, source) + staging.weight_offset);
    }
    store_float(AT(staged), staging.type,
                start + (long)(col - col % STEP_COLS) * block_tokens + col % STEP_COLS, value);
  }
}

/// OpenCL has no call that copies between a buffer and a pointer.
STEP_KERNEL void copy_bytes(ADDRESS(to), ADDRESS(from), long size) {
  for (long i = get_global_id(0); i < size; i += get_global_size(0)) AT(to)[i] = AT(from)[i];
}
