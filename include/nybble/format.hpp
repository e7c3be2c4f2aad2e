#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "nybble/export.h"

namespace nybble {

// Every format is a case of one formula, with g = k / group:
//
//     W[n, permutation[k]] = r[n] * (S[n,g] * (V(q[n,k]) - Z[n,g]) + B[n,g])

/// V: the value of a code q.
enum class Code : std::uint8_t {
  integer,  ///< q itself, unsigned.
  nf4,      ///< An entry of the matrix's table, which holds NormalFloat's values.
  iq4,      ///< An entry of the matrix's table, which holds integers in [-127, 127].
  table,    ///< An entry of any other table of 16.
  e2m1,
  e2m3,
  e3m2,
  e4m3,
  e5m2,
};

/// S: how a group's scale is stored.
enum class Scale : std::uint8_t {
  f32,
  f16,
  bf16,
  e4m3,
  e8m0,
  block_int8,   ///< A signed byte, times the f16 scale of its block of `kBlockCols` columns.
  block_uint4,  ///< The same with the byte's low nibble; the high one is u of `block_min`.
  nested,       ///< table[byte] * d + o, each run of `kNestedRun` groups sharing a d.
};

/// Z and B. Only integer codes have them.
enum class Offset : std::uint8_t {
  none,        ///< Z = 2^(bits-1) for integer codes, otherwise 0.
  zero_point,  ///< Z is an integer in [0, 2^bits).
  float_zero,  ///< Z is a float of the scale's type.
  bias,        ///< B is a float of the scale's type.
  block_min,   ///< B = -u * m: an unsigned byte u, and the f16 m of its block.
};

inline constexpr int kBlockCols = 256;
inline constexpr int kNestedRun = 256;  ///< Counted over the flattened matrix.
inline constexpr int kCodeTableSize = 16;
inline constexpr int kNestedTableSize = 256;

struct NYBBLE_API Format {
  Code code = Code::integer;
  int bits = 4;
  int group = 0;  ///< Columns that share a scale: a multiple of 16, or 0 for the whole row.
  Scale scale = Scale::bf16;
  Offset offset = Offset::none;
  int scale_rows = 1;  ///< Rows whose scales are equal. Each row still stores its own.
  bool ggml = false;   ///< Named, and rounded by `quantize`, as ggml does.

  /// Reads a name such as "int4-g128-zp", "nvfp4" or "Q4_K"; docs/formats.md lists them.
  static Format parse(std::string_view name);
  /// A name that `parse` reads back to this format.
  [[nodiscard]] std::string name() const;
  /// Throws unless the fields fit together.
  void validate() const;

  [[nodiscard]] constexpr bool has_code_table() const {
    return code == Code::nf4 || code == Code::iq4 || code == Code::table;
  }
  [[nodiscard]] constexpr bool has_blocks() const {
    return scale == Scale::block_int8 || scale == Scale::block_uint4;
  }
  [[nodiscard]] constexpr int scale_bytes() const {
    if (scale == Scale::f32) return 4;
    return scale == Scale::f16 || scale == Scale::bf16 ? 2 : 1;
  }
  /// What a group's offset takes in a `QuantizedMatrix`.
  [[nodiscard]] constexpr int offset_bytes() const {
    if (offset == Offset::none || scale == Scale::block_uint4) return 0;
    return offset == Offset::float_zero || offset == Offset::bias ? scale_bytes() : 1;
  }
  bool operator==(const Format&) const = default;
};

/// r: a float for each row, which carries global scales.
enum class RowFactor : std::uint8_t { none, multiplies, divides };

/// The largest N and K.
inline constexpr std::int64_t kMaxDimension = std::int64_t{1} << 30;

/// All there is to know about a quantized matrix but its values.
struct NYBBLE_API MatrixSpec {
  Format format;
  std::int64_t rows = 0;  ///< N
  std::int64_t cols = 0;  ///< K
  RowFactor row_factor = RowFactor::none;
  /// The length of the permutation, or 0 for none. Above `cols` where groups needed padding.
  std::int64_t permuted_cols = 0;

  /// Throws unless the fields fit together.
  void validate() const;

  [[nodiscard]] constexpr std::int64_t stored_cols() const {
    return permuted_cols != 0 ? permuted_cols : cols;
  }
  [[nodiscard]] constexpr std::int64_t group_cols() const {
    return format.group != 0 ? format.group : stored_cols();
  }
  /// Groups in a row. The last may be short.
  [[nodiscard]] constexpr std::int64_t groups() const {
    return (stored_cols() + group_cols() - 1) / group_cols();
  }
  /// Blocks in a row. The last may be short.
  [[nodiscard]] constexpr std::int64_t blocks() const {
    return format.has_blocks() ? (stored_cols() + kBlockCols - 1) / kBlockCols : 0;
  }
  /// Bytes from one row of codes to the next: rows are padded to 32 codes.
  [[nodiscard]] constexpr std::int64_t code_stride() const {
    return (stored_cols() + 31) / 32 * 4 * format.bits;
  }
  bool operator==(const MatrixSpec&) const = default;
};

}  // namespace nybble
