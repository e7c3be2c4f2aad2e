#pragma once

// The values of the small float codes, from e2m1 on, as tables.

#include <array>
#include <cstdint>

#include "nybble/format.hpp"

namespace nybble::cpu {

using CodeValues = std::array<float, 256>;

/// The first 128 values, which bf16 holds exactly, split into their bytes.
struct Bf16Bytes {
  std::array<std::uint8_t, 128> low;
  std::array<std::uint8_t, 128> high;
};

const CodeValues& code_values(Code code);
const Bf16Bytes& bf16_bytes(Code code);

}  // namespace nybble::cpu
