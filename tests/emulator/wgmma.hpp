#pragma once

// `wgmma.m64nNk16` with A in registers, as the PTX manual describes it. Each warp has 16 rows of
// its own, so warps need not meet. The instruction reads its operands and writes its sums only when
// a thread waits for it, which is the latest that the hardware may.

#include <cstdint>
#include <span>

#include "emulator/instructions.hpp"

namespace nybble::emulator {

/// `b` is a descriptor of a K-major matrix in shared memory, with the 128-byte swizzle.
void start_wgmma(Half type, std::span<float> sums, std::span<const std::uint32_t, 4> a,
                 std::uint64_t b);
void commit_wgmmas();
void finish_wgmmas(int pending_groups);

}  // namespace nybble::emulator
