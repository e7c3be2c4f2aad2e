// A packed matrix's scales and offsets. Their types are known only when a kernel runs.

typedef struct {
  global const uchar* data;
  Encoding encoding;
  Layout layout;
} Weights;

INLINE bool has_code_table(int code) { return code >= CODE_NF4 && code <= CODE_TABLE; }

/// V(q)
INLINE float value_of(const Weights* b, uint code) {
  if (b->encoding.code == CODE_INTEGER) return code;
  if (has_code_table(b->encoding.code)) return float_at(b->data + b->layout.code_table, code);
  return decode_small_float(b->encoding.code, b->encoding.bits, code);
}

/// A panel's codes are [word][row of the panel], and a row's words are its stream of bits.
INLINE global const uint* codes_of(const Weights* b, int panel, int bits) {
  return (global const uint*)b->data + (long)panel * b->layout.tiles * bits * PANEL_ROWS;
}

INLINE global const uchar* records_of(const Weights* b, int panel) {
  return b->data + b->layout.records + panel * b->layout.panel_record_bytes;
}

/// Within a panel's records: the start of a group's record, and of its block's header.
INLINE long record_at(const Encoding* encoding, long group) {
  return group * encoding->record_bytes +
         ((group >> encoding->block_shift) + 1) * encoding->header_bytes;
}
INLINE long header_at(const Encoding* encoding, long group) {
  return (group >> encoding->block_shift) *
         ((encoding->record_bytes << encoding->block_shift) + encoding->header_bytes);
}

/// The bits from `position` to the end of their word. So one load serves fields of any width.
INLINE uint field_at(global const uchar* record, uint position) {
  return word_at(record + position / 32 * 4) >> position % 32;
}

INLINE uint scale_field(const Encoding* encoding, global const uchar* record, uint panel_row) {
  return field_at(record, panel_row * encoding->scale_bytes * 8);
}

/// Without offsets this is some field of the record, which the caller ignores.
INLINE uint offset_field(const Encoding* encoding, global const uchar* record, uint panel_row) {
  const uint start = encoding->offset_bits != 0 ? PANEL_ROWS * encoding->scale_bytes * 8 : 0;
  return field_at(record, start + panel_row * encoding->offset_bits);
}

/// Z, unless it is a float.
INLINE uint zero_point_of(const Encoding* encoding, int bits, uint field) {
  return encoding->offset == OFFSET_ZERO_POINT ? field & ((1 << bits) - 1) : 1 << (bits - 1);
}

/// S, unless it depends on a block's header.
INLINE float scale_of(const Weights* b, uint field, int row, int group) {
  if (b->encoding.scale != SCALE_NESTED) return decode_scale(b->encoding.scale, field);
  const ulong run = ((ulong)row * b->layout.groups + group) / NESTED_RUN;
  return float_at(b->data + b->layout.nested_table, field & 255) *
             float_at(b->data + b->layout.nested_scales, run) +
         float_at(b->data + b->layout.nested_offset, 0);
}

/// S, Z and B, of any format.
typedef struct {
  float scale;
  float zero;
  float bias;
} Terms;

INLINE Terms terms_of(const Weights* b, int row, int group) {
  const Encoding* encoding = &b->encoding;
  const uint panel_row = row % PANEL_ROWS;
  global const uchar* records = records_of(b, row / PANEL_ROWS);
  global const uchar* header = records + header_at(encoding, group);
  const uint scale = scale_field(encoding, records + record_at(encoding, group), panel_row);
  const uint offset = offset_field(encoding, records + record_at(encoding, group), panel_row);
  const bool nibbles = encoding->scale == SCALE_BLOCK_UINT4;

  Terms terms = {0};
  if (encoding->header_bytes != 0) {
    terms.scale =
        load_float(header, TYPE_F16, panel_row) * (nibbles ? (int)scale & 15 : (char)scale);
  } else {
    terms.scale = scale_of(b, scale, row, group);
  }
  if (encoding->offset == OFFSET_FLOAT_ZERO) {
    terms.zero = widen(encoding->scale, offset);
  } else if (encoding->offset == OFFSET_BIAS) {
    terms.bias = widen(encoding->scale, offset);
  } else if (encoding->offset == OFFSET_BLOCK_MIN) {
    terms.bias = -load_float(header, TYPE_F16, PANEL_ROWS + panel_row) *
                 (nibbles ? scale >> 4 & 15 : offset & 255);
  } else if (encoding->code == CODE_INTEGER) {
    terms.zero = zero_point_of(encoding, encoding->bits, offset);
  }
  return terms;
}

/// r
INLINE float row_factor_of(const Weights* b, int row) {
  if (b->encoding.row_factor == FACTOR_NONE) return 1;
  const float factor = float_at(b->data + b->layout.row_factors, row);
  return b->encoding.row_factor == FACTOR_DIVIDES ? 1 / factor : factor;
}
