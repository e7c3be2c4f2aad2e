#pragma once

#include "backend/cuda/kernels/decoder.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

namespace nybble::cuda {

/// Names activations in shared memory as rows of 128 swizzled bytes, in blocks of eight rows.
/// Adding n to it moves them by 16 n bytes.
NYBBLE_DEVICE std::uint64_t describe_activations(std::uint32_t address) {
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  constexpr std::uint64_t kBlockPitch = std::uint64_t{8 * 128 / 16} << 32;
  return kSwizzle128 | kBlockPitch | ((address & 0x3FFFF) / 16);
}

/// A tile's activations in shared memory.
struct TileActivations {
  std::uint32_t address;
  int line_pitch;  ///< From a token's first line to its second.
  int height;      ///< The tokens to multiply, as `KernelShape::height_for` gives them.
};

/// Calls `body` with a height as a compile-time constant.
template <int kLowest, int kHighest, class Body>
NYBBLE_DEVICE void with_height(int height, Body body) {
  if constexpr (kLowest < kHighest) {
    if (height != kHighest) return with_height<kLowest, kHighest - kHeightStep>(height, body);
  }
  body(std::integral_constant<int, kHighest>{});
}

/// Queues a strip's wgmmas for one tile in batches, decoding each while the one before it runs.
/// `on_earlier_done` is called once all wgmmas of earlier tiles have finished.
template <DType kType, KernelShape kShape, class Decoder, int kSums, class Callback>
NYBBLE_DEVICE void multiply_with_wgmma(Decoder& decoder, const std::byte* codes, int strip,
                                       TileActivations activations, float (&sums)[kSums],
                                       Callback on_earlier_done) {
  constexpr int kBatch = kShape.tokens == 32 ? 2 : 4;  // In steps.
  constexpr int kSteps = kShape.uses_fp8() ? 2 : 1;  // Of one wgmma, which reads 32 bytes a token.
  // With 128 tokens there are registers for one batch only; other teams fill the gap.
  constexpr int kPending = kShape.tokens == 128 ? 0 : 1;
  const typename Decoder::Codes runs[] = {{codes, strip, 0}, {codes, strip, 1}};
  unrolled<kTileSteps / kBatch>([&](auto batch) {
    constexpr int kFirst = decltype(batch)::value * kBatch;
    const auto& run = runs[kFirst / kRunSteps];
    Fragment weights[kBatch / kSteps];
    unrolled<kBatch / kSteps>([&](auto i) {
      constexpr int kStep = kFirst + (decltype(i)::value * kSteps);
      weights[i] = decoder.template fragment<kStep>(run);
      if constexpr (kSteps == 2)
        weights[i] =
            narrow_to_fp8<Decoder::kFp8>(weights[i], decoder.template fragment<kStep + 1>(run));
    });
    constexpr int kByte = kFirst / kSteps * 32;
    const std::uint64_t first =
        describe_activations(activations.address + (kByte / kLineBytes * activations.line_pitch)) +
        (kByte % kLineBytes / 16);
    with_height<kShape.lowest_height(), kShape.tokens>(
        activations.height, [&]([[maybe_unused]] auto height) {
          wgmma_begin();
#pragma unroll
          for (int i = 0; i < kBatch / kSteps; ++i) {
            if constexpr (kSteps == 2) {
              wgmma_fp8<Decoder::kFp8>(sums, weights[i], first + (2 * i));
            } else {
              wgmma<kType, decltype(height)::value>(sums, weights[i], first + (2 * i));
            }
          }
          wgmma_commit();
        });
    if constexpr (kFirst == 0 && kPending == 0) on_earlier_done();
    wgmma_await<kPending>();
    if constexpr (kFirst == 0 && kPending != 0) on_earlier_done();
  });
}

}  // namespace nybble::cuda
