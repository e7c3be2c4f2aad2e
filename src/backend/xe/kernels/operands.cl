// Row-major matrices, of floats or block-scaled, and what only the device knows of a product: its
// expert, or its member of a group.

#define MATRIX_PARAMETERS(name) \
  View name##_view, ADDRESS(name), ADDRESS(name##_scales), ADDRESS(name##_global)

typedef struct {
  View is;
  global uchar* data;
  global uchar* scales;
} Matrix;

/// The matrix that a kernel's MATRIX_PARAMETERS describe.
#define MATRIX(name) \
  (Matrix) { with_global(name##_view, AT_OR_NULL(name##_global)), AT(name), AT(name##_scales) }

INLINE View with_global(View view, global const uchar* value) {
  if (value != 0) view.global_value = float_at(value, 0);
  return view;
}

INLINE int group_cols_of(const View* view) { return view->group != 0 ? view->group : view->cols; }
INLINE int groups_of(const View* view) { return ceil_div(view->cols, group_cols_of(view)); }

INLINE long scale_index(const View* view, int row, int group) {
  if (!view->swizzled) return (long)(row / view->scale_rows) * groups_of(view) + group;
  const long tile = (long)(row / 128) * ceil_div(groups_of(view), 4) + group / 4;
  return tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + group % 4;
}

/// The scale of a block-scaled matrix's element, with the global one.
INLINE float scale_at(const Matrix* x, int row, int col) {
  const long index = scale_index(&x->is, row, col / group_cols_of(&x->is));
  const float scale = x->is.scale == SCALE_F32 ? float_at(x->scales, index)
                                               : decode_scale(x->is.scale, x->scales[index]);
  return x->is.global_divides ? scale / x->is.global_value : scale * x->is.global_value;
}

INLINE uint code_at(const Matrix* x, int row, int col) {
  const long position = (long)col * x->is.bits;
  global const uchar* bytes = x->data + row * x->is.stride + position / 8;
  const int shift = position % 8;
  const uint window = shift + x->is.bits > 8 ? upsample(bytes[1], bytes[0]) : bytes[0];
  return window >> shift & ((1 << x->is.bits) - 1);
}

INLINE float float_element_at(const Matrix* x, int row, int col) {
  return load_float(x->data, x->is.type, row * x->is.stride + col);
}

INLINE float element_at(const Matrix* x, int row, int col) {
  if (x->is.bits == 0) return float_element_at(x, row, col);
  return decode_small_float(x->is.code, x->is.bits, code_at(x, row, col)) * scale_at(x, row, col);
}

#define EXPERT_PARAMETERS ADDRESS(offsets), Experts experts

/// The last expert that starts at or before `position`.
INLINE int expert_at(global const int* offsets, int count, int position) {
  int expert = 0;
  for (int reach = 1 << (31 - clz(count)); reach != 0; reach /= 2) {
    if (expert + reach < count && offsets[expert + reach] <= position) expert += reach;
  }
  return expert;
}

// With a member, a kernel's other arguments give only the group's pattern.
#define MEMBER_PARAMETERS ADDRESS(member), Limits limits
#define MEMBER ((global const Member*)AT_OR_NULL(member))

INLINE bool is_skipped(global const Member* member, Limits limits) {
  return min(min(member->m, member->n), member->k) < 1 || member->permuted_cols < 0 ||
         member->m > limits.m || member->n > limits.n ||
         max(member->k, member->permuted_cols) > limits.k;
}

INLINE void move_matrix(Matrix* x, long data, long scales, int rows, int cols, long stride) {
  x->data = (global uchar*)data;
  x->scales = (global uchar*)scales;
  x->is.rows = rows;
  x->is.cols = cols;
  x->is.stride = stride;
}

/// Returns where a section starts, and moves `size` to the cache line after it.
INLINE long append_section(long* size, bool present, long bytes) {
  const long start = *size;
  if (present) *size = (start + bytes + 63) / 64 * 64;
  return start;
}

/// `PackedLayout`'s constructor, for shapes that the host never sees.
INLINE Layout layout_of(const Encoding* encoding, global const Member* member) {
  const bool permuted = encoding->bits != 0 && member->permuted_cols != 0;
  Layout layout = {.stored_cols = permuted ? member->permuted_cols : member->k};
  layout.tiles = ceil_div(layout.stored_cols, TILE_COLS);
  const int group_cols = encoding->group != 0 ? encoding->group : layout.tiles * TILE_COLS;
  layout.group_steps = group_cols / STEP_COLS;
  layout.groups = ceil_div(layout.stored_cols, group_cols);
  const long blocks =
      ceil_div(ceil_div(layout.tiles * TILE_COLS, group_cols), 1 << encoding->block_shift);
  layout.panel_record_bytes = header_at(encoding, blocks << encoding->block_shift);

  const long panels = ceil_div(member->n, PANEL_ROWS);
  const long rows = panels * PANEL_ROWS;
  const long runs = (rows * (blocks << encoding->block_shift) + NESTED_RUN - 1) / NESTED_RUN;
  const bool nested = encoding->scale == SCALE_NESTED;
  long size = 0;
  append_section(&size, true, rows * layout.tiles * encoding->bits * 4);
  layout.records = append_section(&size, true, panels * layout.panel_record_bytes);
  layout.code_table = append_section(&size, has_code_table(encoding->code), 4 * CODE_TABLE_SIZE);
  layout.nested_table = append_section(&size, nested, 4 * NESTED_TABLE_SIZE);
  layout.nested_offset = append_section(&size, nested, 4);
  layout.nested_scales = append_section(&size, nested, 4 * runs);
  layout.row_factors = append_section(&size, encoding->row_factor != FACTOR_NONE, 4 * rows);
  layout.permutation = permuted ? size : 0;
  return layout;
}
