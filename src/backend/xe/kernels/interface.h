// What the host and the kernels agree on, in the language that C++ and OpenCL C have in common.
// "Tokens" are the rows of A and D, and "rows" those of B.

#ifndef NYBBLE_XE_INTERFACE_H
#define NYBBLE_XE_INTERFACE_H

// NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size)

// A program is this source with one of each of these defined as ENGINE, LOOP, SCHEME and TYPE.
#define ENGINE_FMA 0
#define ENGINE_DPAS8 1
#define ENGINE_DPAS16 2

#define LOOP_ONE_ROW 0
#define LOOP_FEW_ROWS 1
#define LOOP_MANY_ROWS 2
#define LOOP_PLAIN 3
#define LOOP_NONE 4  // The small kernels around a product.

#define SCHEME_INT4 0
#define SCHEME_INT8 1
#define SCHEME_TABLE 2
#define SCHEME_TABLE_G16 3

#define TYPE_F32 0
#define TYPE_F16 1
#define TYPE_BF16 2

#define PANEL_ROWS 16
#define TILE_COLS 32
#define STEP_COLS 16  // What one `dpas` sums over.

// A sub-group multiplies a block of tokens by some panels.
#define LANES_OF(engine) ((engine) == ENGINE_DPAS8 ? 8 : 16)
#define BLOCK_TOKENS_OF(engine, loop)                              \
  ((loop) == LOOP_ONE_ROW     ? 1                                  \
   : (loop) == LOOP_MANY_ROWS ? ((engine) == ENGINE_FMA ? 16 : 64) \
                              : ((engine) == ENGINE_FMA ? 8 : 16))
#define PANELS_OF(engine, loop) ((loop) == LOOP_MANY_ROWS && (engine) == ENGINE_DPAS16 ? 2 : 1)

// A work-group's sub-groups split K, or for many rows take neighbouring blocks and panels, whose
// operands they then share through the L1 cache.
#define SUB_GROUPS 8
#define GROUP_BLOCKS_OF(loop) ((loop) == LOOP_MANY_ROWS ? 2 : 1)
#define GROUP_COLUMNS_OF(loop) ((loop) == LOOP_MANY_ROWS ? SUB_GROUPS / 2 : 1)

// Loops load ahead without looking where their operands end, so this much must follow the codes
// and records of a packed matrix, and staged activations.
#define WEIGHTS_SLACK 1024
#define STAGING_SLACK 4096

#define STEP_ITEMS 128     // The size of the small kernels' work-groups.
#define STAGING_COLS 2048  // What one of them stages of a token.

#ifdef __cplusplus
#include <cstdint>
namespace nybble::xe::device {
using Long = std::int64_t;
#else
typedef long Long;
#endif

// The API's enumerations and constants; arguments.cpp asserts that they are equal.
enum {
  CODE_INTEGER,
  CODE_NF4,
  CODE_IQ4,
  CODE_TABLE,
  CODE_E2M1,
  CODE_E2M3,
  CODE_E3M2,
  CODE_E4M3,
  CODE_E5M2
};
enum {
  SCALE_F32,
  SCALE_F16,
  SCALE_BF16,
  SCALE_E4M3,
  SCALE_E8M0,
  SCALE_BLOCK_INT8,
  SCALE_BLOCK_UINT4,
  SCALE_NESTED
};
enum { OFFSET_NONE, OFFSET_ZERO_POINT, OFFSET_FLOAT_ZERO, OFFSET_BIAS, OFFSET_BLOCK_MIN };
enum { FACTOR_NONE, FACTOR_MULTIPLIES, FACTOR_DIVIDES };
enum {
  ACTIVATION_NONE,
  ACTIVATION_RELU,
  ACTIVATION_GELU,
  ACTIVATION_GELU_TANH,
  ACTIVATION_SILU,
  ACTIVATION_CLAMPED_SWIGLU
};
enum { CODE_TABLE_SIZE = 16, NESTED_TABLE_SIZE = 256, NESTED_RUN = 256 };

/// A packed matrix's format, and its `RecordShape`. All zero for a B that is not packed.
typedef struct {
  int code;
  int bits;
  int group;
  int scale;
  int offset;
  int row_factor;
  int scale_bytes;  ///< For one row, as is `offset_bits`.
  int offset_bits;
  int record_bytes;
  int header_bytes;
  int block_shift;
} Encoding;

/// A packed matrix's `PackedLayout`.
typedef struct {
  Long records;
  Long panel_record_bytes;
  Long code_table;
  Long nested_table;
  Long nested_offset;
  Long nested_scales;
  Long row_factors;
  Long permutation;  ///< 0 if there is none.
  int stored_cols;
  int tiles;
  int group_steps;
  int groups;  ///< Without padding, as nested scales count them.
} Layout;

/// A row-major matrix: a `MatrixView`, or a `ScaledView` if it has `bits`.
typedef struct {
  Long stride;
  int rows;
  int cols;
  int type;
  int code;
  int bits;
  int group;
  int scale;
  int scale_rows;
  int swizzled;
  int global_divides;
  float global_value;
} View;

/// An `Epilogue`, and the shape of D before gating.
typedef struct {
  Long c_stride;
  Long d_stride;
  int tokens;
  int rows;
  int c_type;
  int bias_type;
  int d_type;
  int activation;
  int gated;
  float alpha;
  float beta;
  float limit;
} Output;

/// What becomes of A on its way to a main loop.
typedef struct {
  int type;
  int block_tokens;
  int top_k;  ///< Of the slots that gather the tokens, if any do.
  int norm_type;
  float epsilon;
  float weight_offset;
} Staging;

/// How far apart experts are, and their biases.
typedef struct {
  Long stride;
  Long bias_stride;
  Long count;
} Experts;

/// The largest member of a `DeviceGroup` that is not skipped.
typedef struct {
  int m;
  int n;
  int k;
} Limits;

/// A `GroupMember`.
typedef struct {
  int m;
  int n;
  int k;
  int permuted_cols;
  float alpha;
  float beta;
  Long a;
  Long b;
  Long c;
  Long bias;
  Long d;
  Long a_scales;
  Long b_scales;
  Long d_scales;
  Long a_stride;
  Long b_stride;
  Long c_stride;
  Long d_stride;
} Member;

#ifdef __cplusplus
}  // namespace nybble::xe::device
#endif

// NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size)

#endif
