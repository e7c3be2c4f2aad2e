#pragma once

// Between one code a byte and the canonical stream of `bits`-wide codes, low bits first.

#include <cstdint>
#include <span>

namespace nybble {

/// Sixteen codes in bytes, as a vector that every processor has.
using WordPair [[gnu::vector_size(16)]] = std::uint64_t;

/// `codes` holds a multiple of 8, each below 2^bits; `stream` has room for them.
void compress_codes(std::span<const std::uint8_t> codes, int bits, std::span<std::uint8_t> stream);

/// The inverse: fills all of `codes`, a multiple of 8.
void expand_codes(std::span<const std::uint8_t> stream, int bits, std::span<std::uint8_t> codes);

/// Zeroes all of `stream` after its first `used_bits`.
void clear_padding(std::span<std::uint8_t> stream, std::int64_t used_bits);

}  // namespace nybble
