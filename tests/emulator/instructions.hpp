#pragma once

// The instructions that take more than a line, as the PTX manual describes them.

#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace nybble::emulator {

/// Between pointers and addresses in the block's shared memory. Both fault outside it, and the
/// second also if the address is not a multiple of `alignment`.
std::uint32_t shared_address(const void* pointer);
std::span<std::byte> shared_bytes(std::uint32_t address, std::size_t size, std::size_t alignment);

/// Lets a kernel that started early reach the device's memory.
void await_previous_kernel();

/// `cp.async` of `size` bytes, of which `read` come from memory and the rest are zeros.
void copy_async(std::uint32_t to, const void* from, int size, int read);

/// The value that lane `source` gives.
std::uint64_t shuffle(unsigned mask, std::uint64_t value, int source);
/// The lanes that give the same value as this one.
unsigned match(unsigned mask, std::uint64_t value);
unsigned ballot(unsigned mask, bool vote);

/// `prmt` in its default mode.
std::uint32_t permute(std::uint32_t low, std::uint32_t high, std::uint32_t selector);

/// `ldmatrix.m8n8.x4.b16`
uint4 load_matrices(std::uint32_t row_address);

enum class Half : std::uint8_t { f16, bf16 };

/// `mma.m16n8k16.row.col`, with four sums, four registers of A and two of B.
void mma(Half type, float* sums, const std::uint32_t* a, uint2 b);

}  // namespace nybble::emulator
