#pragma once

// Shards and fused projections. Nothing is requantized: every weight keeps its exact value.

#include <cstdint>
#include <span>

#include "nybble/context.hpp"
#include "nybble/export.h"
#include "nybble/quantized_matrix.hpp"

namespace nybble {

/// Rows [begin, end): a shard along N.
NYBBLE_API QuantizedMatrix slice_rows(const QuantizedMatrix& matrix, std::int64_t begin,
                                      std::int64_t end, const Context& context = {});

/// Columns [begin, end): a shard along K. A cut may fall anywhere, in act-order weights too.
NYBBLE_API QuantizedMatrix slice_cols(const QuantizedMatrix& matrix, std::int64_t begin,
                                      std::int64_t end, const Context& context = {});

/// Rows [row_begin, row_end) and columns [col_begin, col_end) of a weight.
struct Shard {
  std::int64_t row_begin = 0;
  std::int64_t row_end = 0;
  std::int64_t col_begin = 0;
  std::int64_t col_end = 0;
};

/// Both cuts. A shard that is the whole matrix shares its values.
NYBBLE_API QuantizedMatrix slice(const QuantizedMatrix& matrix, const Shard& shard,
                                 const Context& context = {});

/// The parts one below the other. They need the same K and the same kind and width of codes;
/// groups, scales, zero points, global scales and act-orders may differ.
NYBBLE_API QuantizedMatrix concatenate(std::span<const QuantizedMatrix> parts,
                                       const Context& context = {});

/// The rows of two matrices of one shape in turn, as `Epilogue::gated` takes them.
NYBBLE_API QuantizedMatrix interleave(const QuantizedMatrix& gate, const QuantizedMatrix& up,
                                      const Context& context = {});

}  // namespace nybble
