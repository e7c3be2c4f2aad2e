#pragma once

// int8 products by `vpmaddubsw`, which sums pairs into 16 bits and saturates.

namespace nybble::cpu::NYBBLE_PATH {

// A `Dot` takes two registers.
inline constexpr TileLimits kDecodedDots = {.rows = 4, .accumulators = 8};
inline constexpr TileLimits kFusedDots = {.rows = 4, .accumulators = 5};

/// Widens after every `kQuads` quads, the most that 16 bits hold.
template <int kQuads>
class PairDot {
 public:
  /// Even one pair of full bytes overflows, so those are made signed and give A their sign.
  static constexpr int kShift = kQuads == 1 ? 128 : 0;
  static constexpr int kChunks = ceil_div(kQuads, kChunkQuads);
  static constexpr bool kWidens = true;

  PairDot() = default;
  explicit PairDot(I32 start) : total_(start), pairs_{} {}

  void add(U32 codes, I32 activations, int quad) {
    auto left = as<__m256i>(codes);
    auto right = as<__m256i>(activations);
    if constexpr (kShift != 0) {
      const auto centred = as<__m256i>(codes ^ 0x80808080U);
      left = _mm256_abs_epi8(centred);
      right = _mm256_sign_epi8(right, centred);
    }
    I16 pairs = as<I16>(_mm256_maddubs_epi16(left, right));
    if (quad % kQuads != 0) pairs += pairs_;
    // Or the compiler reorders the additions, and keeps more products alive than it has registers.
    asm("" : "+x"(pairs));
    pairs_ = pairs;
    if (quad % kQuads == kQuads - 1) {
      total_ += as<I32>(_mm256_madd_epi16(as<__m256i>(pairs), _mm256_set1_epi16(1)));
    }
  }
  [[nodiscard]] I32 total() const { return total_; }

 private:
  I32 total_;
  I16 pairs_;
};

/// Narrower codes than 4 bits mostly come in groups of 16, and get no longer runs.
template <int kBits, int kMostChunks>
using Dot = PairDot<std::clamp(128 >> kBits, 1, (kBits == 4 ? kMostChunks : 1) * kChunkQuads)>;

}  // namespace nybble::cpu::NYBBLE_PATH
