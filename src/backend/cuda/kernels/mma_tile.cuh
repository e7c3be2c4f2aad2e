#pragma once

#include "backend/cuda/kernels/decoder.cuh"

namespace nybble::cuda {

/// A warp multiplies one tile of each of its panels with mma.sync. The panels' codes lie one after
/// another, and their records `window_bytes` apart. `activations_at(octet, step)` gives the lane's
/// address for an ldmatrix of eight tokens by two steps.
template <DType kType, class Decoder, int kStrips, int kSums, class ActivationsAt>
NYBBLE_DEVICE void multiply_with_mma(Decoder (&strips)[kStrips], Window window, int window_bytes,
                                     int tile, const std::byte* codes,
                                     float (&sums)[kStrips][kSums], ActivationsAt activations_at) {
  strips[0].with_kinds([&](auto known) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      strips[strip].begin_tile(
          {window.start + (strip / kTileStrips * window_bytes), window.first_tile}, tile, known);
    }
  });
  unrolled<kStripRuns>([&](auto run) {
    constexpr int kRun = decltype(run)::value;
    typename Decoder::Codes runs[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) runs[strip] = {codes, strip, kRun};
    unrolled<kRunSteps / 2>([&](auto pair) {
      constexpr int kStep = (kRun * kRunSteps) + (2 * decltype(pair)::value);
      Fragment first[kStrips];
      Fragment second[kStrips];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        first[strip] = strips[strip].template fragment<kStep>(runs[strip]);
        second[strip] = strips[strip].template fragment<kStep + 1>(runs[strip]);
      }
#pragma unroll
      for (int octet = 0; octet < kSums / 4; ++octet) {
        const uint4 x = load_matrices(activations_at(octet, kStep));
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          mma<kType>(&sums[strip][4 * octet], first[strip], x.x, x.y);
          mma<kType>(&sums[strip][4 * octet], second[strip], x.z, x.w);
        }
      }
    });
  });
}

}  // namespace nybble::cuda
