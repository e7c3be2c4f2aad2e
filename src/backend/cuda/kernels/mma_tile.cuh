#pragma once

#include "backend/cuda/kernels/decoder.cuh"
#include "backend/cuda/kernels/epilogue.cuh"

namespace nybble::cuda {

/// Multiplies a tile's steps, two at a time.
template <DType kType, int kStrips>
struct StepsOfMma {
  template <int kStep, class Decoder, int kSums, class ActivationsAt>
  NYBBLE_DEVICE void multiply_two(Decoder (&strips)[kStrips], const Decoder::Codes (&runs)[kStrips],
                                  float (&sums)[kStrips][kSums], ActivationsAt activations_at) {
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
  }
};

/// Every product of a bare code and a part of an f32 is exact. Tensor cores cut their sums rather
/// than round them, so each group starts anew.
template <int kStrips>
struct StepsOfMma<DType::f32, kStrips> {
  float group_sums[kStrips + 1][4] = {};  ///< The last are those of the activations alone.

  template <int kStep, class Decoder, int kSums, class ActivationsAt>
  NYBBLE_DEVICE void multiply_two(Decoder (&strips)[kStrips], const Decoder::Codes (&runs)[kStrips],
                                  float (&sums)[kStrips][kSums], ActivationsAt activations_at) {
    constexpr std::uint32_t kOnes = 0x3F803F80;
    uint4 parts[kF32Parts];
#pragma unroll
    for (int i = 0; i < kF32Parts; ++i)
      parts[i] = load_matrices(activations_at(0, (i * kTileSteps) + kStep));
    unrolled<2>([&](auto second) {
      constexpr int kSecond = decltype(second)::value;
      const auto add = [&](float* to, const Fragment& weights) {
#pragma unroll
        for (const uint4 x : parts)
          mma<DType::bf16>(to, weights, kSecond == 0 ? x.x : x.z, kSecond == 0 ? x.y : x.w);
      };
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
        add(group_sums[i], strips[i].template fragment<kStep + kSecond>(runs[i]));
      if constexpr (Decoder::kBiased) add(group_sums[kStrips], {{kOnes, kOnes, kOnes, kOnes}});
      if constexpr ((kStep + kSecond + 1) % Decoder::kGroupSteps == 0) {
#pragma unroll
        for (int i = 0; i < kStrips; ++i)
          strips[i].scale_group(group_sums[i], group_sums[kStrips], sums[i]);
        *this = {};
      }
    });
  }
};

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
  StepsOfMma<kType, kStrips> steps;
  unrolled<kStripRuns>([&](auto run) {
    constexpr int kRun = decltype(run)::value;
    typename Decoder::Codes runs[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) runs[strip] = {codes, strip, kRun};
    unrolled<kRunSteps / 2>([&](auto pair) {
      constexpr int kStep = (kRun * kRunSteps) + (2 * decltype(pair)::value);
      steps.template multiply_two<kStep>(strips, runs, sums, activations_at);
    });
  });
}

/// The warps of a row team add up their sums in shared `memory`, and share the writing:
/// `write(strip, octet, totals)` gets some units of one of the team's strips. `sync` is a barrier
/// for all who use that memory.
template <KernelShape kShape, class Decoder, int kStrips, int kSums, class Sync, class Write>
NYBBLE_DEVICE void join_k_teams(const Decoder (&strips)[kStrips],
                                const float (&sums)[kStrips][kSums], float4* memory, int row_team,
                                int k_team, int k_teams, Sync sync, Write write) {
  constexpr int kOctets = kSums / 4;
  constexpr int kUnits = kStrips * kOctets;
  constexpr int kAtOnce = kShape.units_at_once();
  float4* units = memory + (row_team * kUnits * k_teams * kLanes);
  sync();
#pragma unroll
  for (int unit = 0; unit < kUnits; ++unit) {
    units[(((unit * k_teams) + k_team) * kLanes) + lane_index()] = unit_of(
        sums[unit / kOctets], unit % kOctets, Decoder::kSumScale, strips[unit / kOctets].factors());
  }
  sync();
#pragma unroll 1
  for (int unit = k_team * kAtOnce; unit < kUnits; unit += k_teams * kAtOnce) {
    float4 totals[kAtOnce];
    add_up(units + (unit * k_teams * kLanes), k_teams, totals);
    write(unit / kOctets, unit % kOctets, totals);
  }
}

}  // namespace nybble::cuda
