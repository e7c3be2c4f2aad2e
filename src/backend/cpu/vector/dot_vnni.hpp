#pragma once

// int8 products by `vpdpbusd`, at either vector width.

namespace nybble::cpu::NYBBLE_PATH {

// With 32 registers, as many more hold the tile's sums.
inline constexpr TileLimits kDecodedDots = {.rows = 6, .accumulators = 12};
inline constexpr TileLimits kFusedDots = {.rows = kFusedTile.rows, .accumulators = kLanes};

class VnniDot {
 public:
  static constexpr int kShift = 0;
  static constexpr int kChunks = 1;
  static constexpr bool kWidens = false;

  VnniDot() = default;
  explicit VnniDot(I32 start) : total_(as<F32>(start)) {}

  // With the intrinsic, GCC copies every sum to another register and back.
  void add(U32 codes, I32 activations, int /*quad*/) {
    F32 total = total_;
#if NYBBLE_LANES == 16
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(activations));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(codes), "x"(activations));
#endif
    total_ = total;
  }
  [[nodiscard]] I32 total() const { return as<I32>(total_); }

 private:
  F32 total_;  ///< The type that it ends as, or GCC keeps a copy in each.
};

template <int kBits, int kMostChunks>
using Dot = VnniDot;

}  // namespace nybble::cpu::NYBBLE_PATH
