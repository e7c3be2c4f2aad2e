#pragma once

// Hopper's warpgroup products. tests/emulator holds a second body for those in 16 bits.

#include <cstdint>

#include "backend/cuda/arguments.hpp"
#include "backend/cuda/kernels/ptx.cuh"

namespace nybble::cuda {

/// Lets wgmmas after the next barrier see what this thread has put in shared memory.
NYBBLE_DEVICE void publish_to_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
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
