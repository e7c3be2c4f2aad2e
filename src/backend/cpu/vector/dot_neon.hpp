#pragma once

// int8 products by `sdot`, whose operands are both signed.

namespace nybble::cpu::NYBBLE_PATH {

inline constexpr TileLimits kDecodedDots = kDecodedTile;
inline constexpr TileLimits kFusedDots = {.rows = 4, .accumulators = 12};

template <bool kFullBytes>
class SignedDot {
 public:
  static constexpr int kShift = kFullBytes ? 128 : 0;
  static constexpr int kChunks = 1;
  static constexpr bool kWidens = false;

  SignedDot() = default;
  explicit SignedDot(I32 start) : total_(start) {}

  void add(U32 codes, I32 activations, int /*quad*/) {
    if constexpr (kFullBytes) codes ^= 0x80808080U;
    total_ = vdotq_s32(total_, as<int8x16_t>(codes), as<int8x16_t>(activations));
  }
  [[nodiscard]] I32 total() const { return total_; }

 private:
  I32 total_;
};

template <int kBits, int kMostChunks>
using Dot = SignedDot<kBits == 8>;

}  // namespace nybble::cpu::NYBBLE_PATH
