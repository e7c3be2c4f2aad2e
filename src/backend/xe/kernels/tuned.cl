// The tuned kernels. All run one loop, in which a sub-group keeps a block of tokens by a few
// strips in registers, and goes along K a window at a time. A window's columns share a scale.

#define PANELS PANELS_OF(ENGINE, LOOP)
#define STRIPS (PANELS * PANEL_STRIPS)
// Before Xe-HPC a register has 32 bytes, and 128 of them have no room for a block and two steps.
#define HAS_ROOM                                      \
  (LOOP == LOOP_ONE_ROW || ENGINE == ENGINE_DPAS16 || \
   (ENGINE == ENGINE_DPAS8 && LOOP == LOOP_MANY_ROWS))
#define WINDOW_STEPS (HAS_ROOM && SCHEME != SCHEME_TABLE_G16 ? 2 : 1)
#define WINDOW_WORDS (WINDOW_STEPS * STEP_WORDS)
#define WINDOW_ELEMENTS (WINDOW_STEPS * BLOCK_TOKENS * STEP_COLS)
#define WINDOW_BYTES (WINDOW_WORDS * PANEL_ROWS * 4)  // Of one panel's codes.
#define PREFETCH_BYTES 1024  // How far ahead a panel is asked for, to cover memory's latency.
#define GROUP_BLOCKS GROUP_BLOCKS_OF(LOOP)
#define GROUP_COLUMNS GROUP_COLUMNS_OF(LOOP)

_Static_assert(PREFETCH_BYTES <= WEIGHTS_SLACK, "loads ahead stay in B");
_Static_assert(WINDOW_ELEMENTS * sizeof(Element) <= STAGING_SLACK, "loads ahead stay in A");

INLINE int column_index(void) { return get_sub_group_id() / GROUP_BLOCKS % GROUP_COLUMNS; }

/// A lane's share of a window, as block reads leave it.
typedef struct {
  uint words[PANELS][WINDOW_WORDS][PANEL_STRIPS];
} Codes;

/// A lane's share of a group's records, not yet decoded, so that nothing waits for the loads.
typedef struct {
  uint scales[STRIPS];
  uint offsets[STRIPS];
} Fields;

/// Where a sub-group is in its weights.
typedef struct {
  global const uint* codes[PANELS];
  global const uchar* records[PANELS];
  int rows[STRIPS];  ///< The lane's own.
} Cursor;

/// A panel beyond the last repeats it, and its results are dropped.
INLINE Cursor cursor_at(const Weights* b, int first_panel, int last_panel, int window, int group) {
  Cursor cursor;
  UNROLLED for (int i = 0; i < PANELS; ++i) {
    const int panel = min(first_panel + i, last_panel);
    cursor.codes[i] = codes_of(b, panel, BITS) + (long)window * (WINDOW_BYTES / 4);
    cursor.records[i] = records_of(b, panel) + (long)group * b->encoding.record_bytes;
    UNROLLED for (int strip = 0; strip < PANEL_STRIPS; ++strip) {
      cursor.rows[i * PANEL_STRIPS + strip] = panel * PANEL_ROWS + strip * LANES + lane_index();
    }
    prefetch_bytes(cursor.codes[i], PREFETCH_BYTES);
  }
  return cursor;
}

INLINE Codes next_codes(Cursor* cursor) {
  Codes codes;
  UNROLLED for (int panel = 0; panel < PANELS; ++panel) {
    read_words(cursor->codes[panel], WINDOW_WORDS * PANEL_STRIPS, codes.words[panel][0]);
    prefetch_bytes(cursor->codes[panel] + PREFETCH_BYTES / 4, WINDOW_BYTES);
    cursor->codes[panel] += WINDOW_BYTES / 4;
  }
  return codes;
}

INLINE Fields next_fields(Cursor* cursor, const Encoding* encoding) {
  Fields fields;
  UNROLLED for (int strip = 0; strip < STRIPS; ++strip) {
    global const uchar* record = cursor->records[strip / PANEL_STRIPS];
    const uint panel_row = strip % PANEL_STRIPS * LANES + lane_index();
    fields.scales[strip] = scale_field(encoding, record, panel_row);
    fields.offsets[strip] = offset_field(encoding, record, panel_row);
  }
  UNROLLED for (int panel = 0; panel < PANELS; ++panel) {
    cursor->records[panel] += encoding->record_bytes;
  }
  return fields;
}

/// Decodes each strip once, for all fragments, and loads each fragment once, for all strips.
INLINE void multiply_window(global const Element* a, const Codes* codes, const float scales[STRIPS],
                            const float zeros[STRIPS], local const uint* decoder,
                            float sums[BLOCK_TOKENS][STRIPS]) {
  Strip strips[STRIPS][WINDOW_STEPS];
  UNROLLED for (int strip = 0; strip < STRIPS; ++strip) {
    UNROLLED for (int step = 0; step < WINDOW_STEPS; ++step) {
      uint words[STEP_WORDS];
      UNROLLED for (int i = 0; i < STEP_WORDS; ++i) {
        words[i] = codes->words[strip / PANEL_STRIPS][step * STEP_WORDS + i][strip % PANEL_STRIPS];
      }
      strips[strip][step] = decode(words, zeros[strip], decoder);
    }
  }
  UNROLLED for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
    Sums unscaled[STRIPS] = {0};
    UNROLLED for (int step = 0; step < WINDOW_STEPS; ++step) {
      const Fragment x =
          load_fragment(a + (step * BLOCK_TOKENS + fragment * FRAGMENT_TOKENS) * STEP_COLS);
      UNROLLED for (int strip = 0; strip < STRIPS; ++strip) {
        unscaled[strip] = multiply(x, strips[strip][step], unscaled[strip]);
      }
    }
    UNROLLED for (int strip = 0; strip < STRIPS; ++strip) {
      UNROLLED for (int i = 0; i < FRAGMENT_TOKENS; ++i) {
        float* sum = &sums[fragment * FRAGMENT_TOKENS + i][strip];
        *sum = fma(SUM_OF(unscaled[strip], i), scales[strip], *sum);
      }
    }
  }
}

/// Adds the windows from `begin` up to `end`. Records are loaded a group ahead.
INLINE void multiply_windows(global const Element* a, const Weights* b, int first_panel,
                             int last_panel, local const uint* decoder, int begin, int end,
                             float sums[BLOCK_TOKENS][STRIPS]) {
  if (begin >= end) return;
  const int group_windows = b->layout.group_steps / WINDOW_STEPS;
  int group = begin / group_windows;
  Cursor cursor = cursor_at(b, first_panel, last_panel, begin, group);
  Fields coming_fields = next_fields(&cursor, &b->encoding);
  a += (long)begin * WINDOW_ELEMENTS;
  for (int window = begin; window < end; ++group) {
    float scales[STRIPS];
    float zeros[STRIPS];
    UNROLLED for (int strip = 0; strip < STRIPS; ++strip) {
      scales[strip] = scale_of(b, coming_fields.scales[strip], cursor.rows[strip], group);
      zeros[strip] = zero_point_of(&b->encoding, BITS, coming_fields.offsets[strip]);
    }
    coming_fields = next_fields(&cursor, &b->encoding);
    const int group_end = min((group + 1) * group_windows, end);
#pragma nounroll
    do {
      const Codes codes = next_codes(&cursor);
#if LOOP == LOOP_MANY_ROWS
      // The sub-groups that share a block each ask for a part of its next window.
      const int share = WINDOW_ELEMENTS / GROUP_COLUMNS;
      prefetch_bytes_closely(a + WINDOW_ELEMENTS + column_index() * share, share * sizeof *a);
#endif
      multiply_window(a, &codes, scales, zeros, decoder, sums);
      a += WINDOW_ELEMENTS;
    } while (++window < group_end);
  }
}

// Work-groups that are neighbours in the first dimension read the same weights.
__attribute__((intel_reqd_sub_group_size(LANES)))
__attribute__((reqd_work_group_size(SUB_GROUPS * LANES, 1, 1))) kernel void
product(ADDRESS(a), long block_stride, ADDRESS(b), Encoding encoding, Layout layout,
        OUTPUT_PARAMETERS) {
  local uint decoder[DECODER_WORDS];
  const Weights b = {AT(b), encoding, layout};
  const Writer out = WRITER;
  const int sub_group = get_sub_group_id();
  const int block = get_group_id(0) * GROUP_BLOCKS + sub_group % GROUP_BLOCKS;
  const int first_panel = (get_group_id(1) * GROUP_COLUMNS + column_index()) * PANELS;
  const int last_panel = (out.is.rows - 1) / PANEL_ROWS;
  const int first_token = block * BLOCK_TOKENS;
  const int tokens = min(out.is.tokens - first_token, BLOCK_TOKENS);

  const float factor = prepare_decoder(&b, decoder);
  if (out.is.tokens <= first_token || first_panel > last_panel) return;

  global const Element* a = (global const Element*)AT(a) + block * block_stride;
  const int windows = layout.tiles * (TILE_COLS / STEP_COLS / WINDOW_STEPS);
  float sums[BLOCK_TOKENS][STRIPS] = {0};

#if LOOP == LOOP_MANY_ROWS
  multiply_windows(a, &b, first_panel, last_panel, decoder, 0, windows, sums);

  // The epilogue is compiled once, and registers cannot be indexed. So the sums go through local
  // memory, a fragment at a time. Each lane reads only what it wrote.
  local float parked[FRAGMENT_TOKENS][STRIPS][SUB_GROUPS * LANES];
#pragma nounroll
  for (int first = 0; first < tokens; first += FRAGMENT_TOKENS) {
    UNROLLED for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      if (fragment * FRAGMENT_TOKENS != first) continue;
      UNROLLED for (int i = 0; i < FRAGMENT_TOKENS * STRIPS; ++i) {
        parked[i / STRIPS][i % STRIPS][get_local_id(0)] =
            sums[fragment * FRAGMENT_TOKENS + i / STRIPS][i % STRIPS] * factor;
      }
    }
#pragma nounroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      const Row row = row_at(&out, &b, first_panel * PANEL_ROWS + strip * LANES + lane_index());
#pragma nounroll
      for (int i = 0; i < min(tokens - first, FRAGMENT_TOKENS); ++i) {
        write_result(&out, first_token + first + i, row, parked[i][strip][get_local_id(0)]);
      }
    }
  }
#else
  local Partials partials;
  const int share = ceil_div(windows, SUB_GROUPS);
  multiply_windows(a, &b, first_panel, last_panel, decoder, sub_group * share,
                   min((sub_group + 1) * share, windows), sums);
  write_split_sums(&out, &b, partials, sums, factor, first_token, 0, tokens, first_panel);
#endif
}
