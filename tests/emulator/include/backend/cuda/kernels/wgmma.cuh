#pragma once

// Stands in for the kernels' header of this name, which says what each function does. It has no
// fp8.

#include <cstdint>

#include "backend/cuda/kernels/ptx.cuh"
#include "emulator/wgmma.hpp"

namespace nybble::cuda {

inline void publish_to_wgmma() {}
inline void wgmma_begin() {}
inline void wgmma_commit() { emulator::commit_wgmmas(); }
template <int kPending>
void wgmma_await() {
  emulator::finish_wgmmas(kPending);
}

template <int kCount>
void pin(float (& /*sums*/)[kCount]) {}

template <DType kType, int kTokens, int kSums>
void wgmma(float (&sums)[kSums], const Fragment& weights, std::uint64_t activations) {
  emulator::start_wgmma(kType == DType::f16 ? emulator::Half::f16 : emulator::Half::bf16,
                        std::span(sums, kTokens / 2), weights.regs, activations);
}

template <Code kFp8>
Fragment narrow_to_fp8(const Fragment& first, const Fragment& second);
template <Code kFp8>
void wgmma_fp8(float* sums, const Fragment& weights, std::uint64_t activations);

}  // namespace nybble::cuda
