#pragma once

#include "backend/cuda/plan.hpp"

namespace nybble::cuda {

inline constexpr std::uint32_t kEveryScheme = (1U << kSchemes.size()) - 1;

/// An H100 SXM, as it reports itself.
inline constexpr Capabilities kH100 = {
    90, 132, 227 << 10, kEveryScheme, Loop::tma, {0, 132, 66, 39, 30, 22, 17, 15, 15}, true};
inline constexpr Capabilities kA100 = {80, 108, 163 << 10, kEveryScheme};
inline constexpr Capabilities kRtx3090 = {86, 82, 99 << 10, kEveryScheme};
inline constexpr Capabilities kRtx5090 = {120, 170, 99 << 10, kEveryScheme};
inline constexpr Capabilities kT4 = {75, 40, 64 << 10};

inline Capabilities h100_forced_to(int architecture) {
  if (architecture == 90) return kH100;
  return {architecture, kH100.multiprocessors, (architecture == 80 ? kA100 : kRtx3090).shared_bytes,
          kEveryScheme};
}

}  // namespace nybble::cuda
