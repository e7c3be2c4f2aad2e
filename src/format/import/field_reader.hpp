#pragma once

// Reads `Fields` in host memory into the canonical form, a band of rows at a time.

#include <cstdint>

#include "format/fields.hpp"
#include "support/grid.hpp"

namespace nybble {

/// The most rows that are read at once. Bands start at its multiples.
inline constexpr std::int64_t kBandRows = 128;

/// Writes rows `first_row` and on as streams, from `first_byte`, which begins a run of 32 fields.
/// Takes lines that are rows, and AWQ's.
void read_streams(const Fields& from, std::int64_t first_row, std::int64_t first_byte,
                  Grid<std::uint8_t> to);

/// Writes whole rows, with a byte for each field that is narrower.
void read_elements(const Fields& from, std::int64_t first_row, Grid<std::uint8_t> to);

}  // namespace nybble
