#pragma once

// Stands in for the kernels' header of this name, which says what each function does. It has no
// tensor copies and no clusters.

#include <cstdint>

#include "backend/cuda/arguments.hpp"
#include "backend/cuda/kernels/ptx.cuh"

namespace nybble::cuda {

struct Barrier {
  std::uint32_t address;

  void initialize(int arrivals) const { emulator::initialize_phases(address, arrivals); }
  void arrive() const { arrive_expecting(0); }
  void arrive_expecting(int bytes) const { emulator::arrive_in_phase(address, bytes); }
  void arrive_after_copies() const {
    emulator::leave_copies_to_phase(address, 0);
    arrive();
  }
  void await(int parity) const { emulator::await_phase(address, parity); }
};

inline void publish_barriers() {}
inline bool elect_one() { return lane_index() == 0; }
inline std::uint64_t cache_policy(bool /*read_once*/) { return 0; }

inline void copy_bulk(std::uint32_t to, const void* from, int bytes, Barrier done,
                      std::uint64_t /*policy*/) {
  if (bytes <= 0 || bytes % 16 != 0) emulator::fault("a bulk copy cannot take %d bytes", bytes);
  for (int at = 0; at < bytes; at += 16)
    copy_16_async(to + at, static_cast<const char*>(from) + at);
  emulator::leave_copies_to_phase(done.address, bytes);
}

template <int kRegisters>
void grow_registers() {}
template <int kRegisters>
void shrink_registers() {}

}  // namespace nybble::cuda
