#pragma once

// Hopper's instructions: barriers in shared memory, tensor copies, clusters and wgmma.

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
  NYBBLE_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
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

/// Copies the map's box at (x, y, z) into shared memory, with zeros for what lies outside.
NYBBLE_DEVICE void copy_box(std::uint32_t to, const TensorMap& map, int x, int y, int z,
                            Barrier done, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address), "l"(policy)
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
      "{ .reg .b32 to, done;\n"
      "mapa.shared::cluster.u32 to, %1, %0;\n"
      "mapa.shared::cluster.u32 done, %2, %0;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3,%4,%5,%6}, "
      "[done]; }" ::"r"(rank),
      "r"(address), "r"(done.address), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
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

NYBBLE_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NYBBLE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
NYBBLE_DEVICE void wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of the sums across the wait that makes them valid.
template <int kCount>
NYBBLE_DEVICE void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// clang-format off
#define NYBBLE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define NYBBLE_SUMS_8(i) NYBBLE_SUMS_4(i), NYBBLE_SUMS_4((i) + 4)
#define NYBBLE_SUMS_16(i) NYBBLE_SUMS_8(i), NYBBLE_SUMS_8((i) + 8)
#define NYBBLE_SUMS_32(i) NYBBLE_SUMS_16(i), NYBBLE_SUMS_16((i) + 16)
#define NYBBLE_SUMS_64(i) NYBBLE_SUMS_32(i), NYBBLE_SUMS_32((i) + 32)
#define NYBBLE_SUMS_128(i) NYBBLE_SUMS_64(i), NYBBLE_SUMS_64((i) + 64)
#define NYBBLE_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define NYBBLE_NAMES_32 NYBBLE_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NYBBLE_NAMES_64 NYBBLE_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                                        ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NYBBLE_NAMES_128 NYBBLE_NAMES_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define NYBBLE_WGMMA_AS(type, tokens, count, inputs)                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." type "." type               \
               " {" NYBBLE_NAMES_##count "}, " inputs ", 1, 1, 1, 0;"                             \
               : NYBBLE_SUMS_##count(0)                                                           \
               : "r"(weights.regs[0]), "r"(weights.regs[1]), "r"(weights.regs[2]),                \
                 "r"(weights.regs[3]), "l"(activations))
#define NYBBLE_WGMMA(tokens, count, inputs)                                                       \
  if constexpr (kSums == (count) && kType == DType::f16) NYBBLE_WGMMA_AS("f16", tokens, count, inputs); \
  if constexpr (kSums == (count) && kType == DType::bf16) NYBBLE_WGMMA_AS("bf16", tokens, count, inputs)
// clang-format on

/// Names activations in shared memory as rows of 128 swizzled bytes, in blocks of eight rows.
/// Adding n to it moves them by 16 n bytes.
NYBBLE_DEVICE std::uint64_t describe_activations(std::uint32_t address) {
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  constexpr std::uint64_t kBlockPitch = std::uint64_t{8 * 128 / 16} << 32;
  return kSwizzle128 | kBlockPitch | ((address & 0x3FFFF) / 16);
}

/// Starts sums[64 rows, 2 * kSums tokens] += weights * activations, for a warpgroup.
template <DType kType, int kSums>
NYBBLE_DEVICE void wgmma(float (&sums)[kSums], const Fragment& weights, std::uint64_t activations) {
  NYBBLE_WGMMA(32, 16, "{%16,%17,%18,%19}, %20");
  NYBBLE_WGMMA(64, 32, "{%32,%33,%34,%35}, %36");
  NYBBLE_WGMMA(128, 64, "{%64,%65,%66,%67}, %68");
}

/// Rounds two steps of f16 weights to one fp8 operand. In each step a lane's columns 2t, 2t+1, 2t+8
/// and 2t+9 land where the instruction expects 4t to 4t+3; the activations are reordered to match.
NYBBLE_DEVICE Fragment narrow_to_fp8(const Fragment& first, const Fragment& second) {
  const auto narrow = [](std::uint32_t low, std::uint32_t high) {
    std::uint32_t result = 0;
    asm("{ .reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 low, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 high, %2;\n"
        "mov.b32 %0, {low, high}; }"
        : "=r"(result)
        : "r"(low), "r"(high));
    return result;
  };
  return {{narrow(first.regs[0], first.regs[2]), narrow(first.regs[1], first.regs[3]),
           narrow(second.regs[0], second.regs[2]), narrow(second.regs[1], second.regs[3])}};
}

/// `wgmma` for two steps in fp8.
NYBBLE_DEVICE void wgmma_fp8(float (&sums)[kFp8Tokens / 2], const Fragment& weights,
                             std::uint64_t activations) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 {" NYBBLE_NAMES_128
               "}, {%128,%129,%130,%131}, %132, 1, 1, 1;"
               : NYBBLE_SUMS_128(0)
               : "r"(weights.regs[0]), "r"(weights.regs[1]), "r"(weights.regs[2]),
                 "r"(weights.regs[3]), "l"(activations));
}

}  // namespace nybble::cuda
