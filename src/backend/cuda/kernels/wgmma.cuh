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
#define NYBBLE_EIGHT(i) "+f"(sums[i]),       "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), \
                        "+f"(sums[(i) + 4]), "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])
#define NYBBLE_SUMS_8 NYBBLE_EIGHT(0)
#define NYBBLE_SUMS_16 NYBBLE_SUMS_8, NYBBLE_EIGHT(8)
#define NYBBLE_SUMS_24 NYBBLE_SUMS_16, NYBBLE_EIGHT(16)
#define NYBBLE_SUMS_32 NYBBLE_SUMS_24, NYBBLE_EIGHT(24)
#define NYBBLE_SUMS_40 NYBBLE_SUMS_32, NYBBLE_EIGHT(32)
#define NYBBLE_SUMS_48 NYBBLE_SUMS_40, NYBBLE_EIGHT(40)
#define NYBBLE_SUMS_56 NYBBLE_SUMS_48, NYBBLE_EIGHT(48)
#define NYBBLE_SUMS_64 NYBBLE_SUMS_56, NYBBLE_EIGHT(56)
#define NYBBLE_SUMS_72 NYBBLE_SUMS_64, NYBBLE_EIGHT(64)
#define NYBBLE_SUMS_80 NYBBLE_SUMS_72, NYBBLE_EIGHT(72)
#define NYBBLE_SUMS_88 NYBBLE_SUMS_80, NYBBLE_EIGHT(80)
#define NYBBLE_SUMS_96 NYBBLE_SUMS_88, NYBBLE_EIGHT(88)
#define NYBBLE_SUMS_104 NYBBLE_SUMS_96, NYBBLE_EIGHT(96)
#define NYBBLE_SUMS_112 NYBBLE_SUMS_104, NYBBLE_EIGHT(104)
#define NYBBLE_SUMS_120 NYBBLE_SUMS_112, NYBBLE_EIGHT(112)
#define NYBBLE_SUMS_128 NYBBLE_SUMS_120, NYBBLE_EIGHT(120)
#define NYBBLE_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NYBBLE_NAMES_16 NYBBLE_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NYBBLE_NAMES_24 NYBBLE_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NYBBLE_NAMES_32 NYBBLE_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NYBBLE_NAMES_40 NYBBLE_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NYBBLE_NAMES_48 NYBBLE_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NYBBLE_NAMES_56 NYBBLE_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NYBBLE_NAMES_64 NYBBLE_NAMES_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NYBBLE_NAMES_72 NYBBLE_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NYBBLE_NAMES_80 NYBBLE_NAMES_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NYBBLE_NAMES_88 NYBBLE_NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NYBBLE_NAMES_96 NYBBLE_NAMES_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NYBBLE_NAMES_104 NYBBLE_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define NYBBLE_NAMES_112 NYBBLE_NAMES_104 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define NYBBLE_NAMES_120 NYBBLE_NAMES_112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define NYBBLE_NAMES_128 NYBBLE_NAMES_120 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define NYBBLE_WGMMA_AS(shape_and_types, count, inputs)                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" shape_and_types                                \
               " {" NYBBLE_NAMES_##count "}, " inputs ";"                                         \
               : NYBBLE_SUMS_##count                                                              \
               : "r"(weights.regs[0]), "r"(weights.regs[1]), "r"(weights.regs[2]),                \
                 "r"(weights.regs[3]), "l"(activations))
#define NYBBLE_WGMMA(tokens, count, inputs)                                                       \
  if constexpr (kTokens == (tokens) && kType == DType::f16)                                       \
    NYBBLE_WGMMA_AS(#tokens "k16.f32.f16.f16", count, inputs ", 1, 1, 1, 0");                     \
  if constexpr (kTokens == (tokens) && kType == DType::bf16)                                      \
    NYBBLE_WGMMA_AS(#tokens "k16.f32.bf16.bf16", count, inputs ", 1, 1, 1, 0")
// clang-format on

/// Starts sums[64 rows, kTokens] += weights * activations, for a warpgroup.
template <DType kType, int kTokens, int kSums>
NYBBLE_DEVICE void wgmma(float (&sums)[kSums], const Fragment& weights, std::uint64_t activations) {
  NYBBLE_WGMMA(32, 16, "{%16,%17,%18,%19}, %20");
  NYBBLE_WGMMA(48, 24, "{%24,%25,%26,%27}, %28");
  NYBBLE_WGMMA(64, 32, "{%32,%33,%34,%35}, %36");
  NYBBLE_WGMMA(80, 40, "{%40,%41,%42,%43}, %44");
  NYBBLE_WGMMA(96, 48, "{%48,%49,%50,%51}, %52");
  NYBBLE_WGMMA(112, 56, "{%56,%57,%58,%59}, %60");
  NYBBLE_WGMMA(128, 64, "{%64,%65,%66,%67}, %68");
  NYBBLE_WGMMA(144, 72, "{%72,%73,%74,%75}, %76");
  NYBBLE_WGMMA(160, 80, "{%80,%81,%82,%83}, %84");
  NYBBLE_WGMMA(176, 88, "{%88,%89,%90,%91}, %92");
  NYBBLE_WGMMA(192, 96, "{%96,%97,%98,%99}, %100");
}

/// Makes two steps of f16 weights one fp8 operand. In each step a lane's columns 2t, 2t+1, 2t+8 and
/// 2t+9 land where the instruction expects 4t to 4t+3; the activations are reordered to match.
template <Code kFp8>
NYBBLE_DEVICE Fragment narrow_to_fp8(const Fragment& first, const Fragment& second) {
  const auto narrow = [](std::uint32_t low, std::uint32_t high) {
    if constexpr (kFp8 == Code::e5m2) return __byte_perm(low, high, 0x7531);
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

/// `wgmma` for two steps of weights in `kFp8`, and activations in e4m3.
template <Code kFp8>
NYBBLE_DEVICE void wgmma_fp8(float (&sums)[kFp8Tokens / 2], const Fragment& weights,
                             std::uint64_t activations) {
  if constexpr (kFp8 == Code::e5m2) {
    NYBBLE_WGMMA_AS("256k32.f32.e5m2.e4m3", 128, "{%128,%129,%130,%131}, %132, 1, 1, 1");
  } else {
    NYBBLE_WGMMA_AS("256k32.f32.e4m3.e4m3", 128, "{%128,%129,%130,%131}, %132, 1, 1, 1");
  }
}

/// The same for 128 tokens and weights in e4m3. Without `kAdds`, the sums start from zero.
template <bool kAdds>
NYBBLE_DEVICE void wgmma_e4m3(float (&sums)[64], const Fragment& weights,
                              std::uint64_t activations) {
  if constexpr (kAdds) {
    NYBBLE_WGMMA_AS("128k32.f32.e4m3.e4m3", 64, "{%64,%65,%66,%67}, %68, 1, 1, 1");
  } else {
    NYBBLE_WGMMA_AS("128k32.f32.e4m3.e4m3", 64, "{%64,%65,%66,%67}, %68, 0, 1, 1");
  }
}

}  // namespace nybble::cuda
