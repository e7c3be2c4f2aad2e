#pragma once

// A kernel's threads, as fibers on the calling thread. Blocks run one after another. A warp runs
// for as long as it can, and every other launch takes blocks and threads backwards, so that a
// missing barrier gives a wrong result.

#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <span>

// NOLINTBEGIN(readability-identifier-naming)
inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;
// NOLINTEND(readability-identifier-naming)

namespace nybble::emulator {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

/// A kernel of any signature.
struct Kernel {
  void (*function)();
  void (*call)(void (*function)(), void* const* parameters);
  std::span<const std::size_t> parameter_sizes;
};

/// Returns the address by which the runtime will know the kernel.
const void* register_kernel(const Kernel& kernel);

struct Grid {
  dim3 blocks;
  dim3 threads;
  std::size_t shared_bytes;
};

void run_grid(const Grid& grid, const Kernel& kernel, void* const* parameters);

/// Ends the program, naming the block and the thread.
[[noreturn, gnu::format(printf, 1, 2)]] void fault(const char* format, ...);

// The rest is for the thread that is running.

int lane();
std::span<std::byte> shared_memory();

/// What a warp does together. It gets each lane's operands, or null for a lane that takes no part.
using WarpOperation = void (*)(void* const* lanes);
void join_warp(unsigned mask, WarpOperation operation, void* operands);

/// The same, with types: `kOperation` takes an `Operands* const*`.
template <auto kOperation, class Operands>
void join_warp(unsigned mask, Operands& operands) {
  join_warp(
      mask, [](void* const* lanes) { kOperation(reinterpret_cast<Operands* const*>(lanes)); },
      &operands);
}

inline constexpr int kEveryThread = 0;  ///< Of the block, that has not exited.
void arrive_at_barrier(int barrier, int threads);
/// Returns how many of the threads gave a true `vote`.
int wait_at_barrier(int barrier, int threads, bool vote = false);

/// Lets the block's other threads run.
void yield();

/// `cp.async`: the target holds poison from now until the thread waits for the copy's group.
void start_copy(std::span<std::byte> to, std::span<const std::byte> from);
void commit_copies();
void finish_copies(int pending_groups);

// An `mbarrier` at a shared address. A phase ends with its last arrival and its last expected byte.
void initialize_phases(std::uint32_t barrier, int arrivals);
void arrive_in_phase(std::uint32_t barrier, int expected_bytes);
/// The thread's copies so far land when the phase ends, and count as so many of its `bytes`.
void leave_copies_to_phase(std::uint32_t barrier, int bytes);
void await_phase(std::uint32_t barrier, int parity);

}  // namespace nybble::emulator
