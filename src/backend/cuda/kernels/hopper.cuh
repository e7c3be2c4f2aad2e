#pragma once

// Hopper's instructions: barriers in shared memory, tensor copies and clusters. tests/emulator
// holds a second body for those that the bulk loop uses.

#include <cstdint>

#include "backend/cuda/arguments.hpp"
#include "backend/cuda/kernels/ptx.cuh"

namespace nybble::cuda {

/// An mbarrier. Its phases alternate in parity, starting with 0.
struct Barrier {
  std::uint32_t address;

  NYBBLE_DEVICE void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }
  NYBBLE_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  /// For one whose address is from `address_in_block`.
  NYBBLE_DEVICE void arrive_in_cluster() const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }
  NYBBLE_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  /// Arrives once the thread's `cp.async`s so far are complete.
  NYBBLE_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  NYBBLE_DEVICE void await(int parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// The same place in the shared memory of the cluster's block `rank`.
NYBBLE_DEVICE std::uint32_t address_in_block(int rank, std::uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

NYBBLE_DEVICE const std::byte* shared_pointer(std::uint32_t address) {
  return static_cast<const std::byte*>(__cvta_shared_to_generic(address));
}

/// Makes new barriers visible to the copy engine.
NYBBLE_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// True in one lane. Unlike a test of the lane's index, this lets the compiler issue copies
/// without a loop over the lanes.
NYBBLE_DEVICE bool elect_one() {
  int elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected != 0;
}

NYBBLE_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// How L2 treats what a copy reads. Weights that are read once should not evict what is reused.
NYBBLE_DEVICE std::uint64_t cache_policy(bool read_once) {
  std::uint64_t policy = 0;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

/// Copies a multiple of 16 bytes into shared memory.
NYBBLE_DEVICE void copy_bulk(std::uint32_t to, const void* from, int bytes, Barrier done,
                             std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(done.address), "l"(policy)
      : "memory");
}

/// Copies the map's box at (x, y, z) into shared memory, with zeros for what lies outside.
NYBBLE_DEVICE void copy_box(std::uint32_t to, const TensorMap& map, int x, int y, int z,
                            Barrier done, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address), "l"(policy)
      : "memory");
}

/// The same with one read of L2 for all blocks of the cluster whose bit is set. Each counts the
/// bytes on its own barrier.
NYBBLE_DEVICE void multicast_box(std::uint32_t to, const TensorMap& map, int x, int y, int z,
                                 Barrier done, std::uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address), "h"(blocks)
      : "memory");
}

NYBBLE_DEVICE void prefetch_box(const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z));
}

/// A barrier of the cluster's threads that have not exited. It orders no memory: one that does
/// waits for every store of the multiprocessor to reach L2.
NYBBLE_DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
NYBBLE_DEVICE void cluster_await() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Stores into the shared memory of the cluster's block `rank`, and counts the bytes on its
/// barrier.
NYBBLE_DEVICE void send_to_block(int rank, std::uint32_t address, float4 values, Barrier done) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2,%3,%4,%5}, "
      "[%1];" ::"r"(address_in_block(rank, address)),
      "r"(address_in_block(rank, done.address)), "f"(values.x), "f"(values.y), "f"(values.z),
      "f"(values.w)
      : "memory");
}

template <int kRegisters>
NYBBLE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
NYBBLE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace nybble::cuda
