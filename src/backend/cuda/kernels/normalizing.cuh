#pragma once

// With few tokens a block of the tma loop applies an RMSNorm itself, while its first weights are on
// their way. It then holds its share of A for good, and the ring carries none.

#include "backend/cuda/kernels/tma_ring.cuh"

namespace nybble::cuda {

/// Works in pieces of 16 bytes. Each token has an equal share of the warps.
template <DType kType>
class Normalizer {
 public:
  NYBBLE_DEVICE Normalizer(const Arguments& args, int warp, int warps)
      : args_(args),
        warp_(warp),
        warps_(warps),
        token_warps_(warps / args.a.tokens),
        token_(warp / token_warps_),
        rank_(((warp - (token_ * token_warps_)) * kLanes) + lane_index()),
        pieces_(static_cast<int>(args.a.row_bytes / 16)) {}

  /// May run while the previous kernel does.
  NYBBLE_DEVICE void prefetch() const {
    for (int piece = 8 * thread_index(); piece < pieces_; piece += 8 * warps_ * kLanes)
      prefetch_line(weights() + piece);
  }

  /// Called by all consumers. Leaves the activations of the stages in `depth` one after another.
  NYBBLE_DEVICE void run(Range depth, std::byte* to, float* partial_sums) const {
    const bool works = token_ < args_.a.tokens;
    if (works) {
      const float sum = sum_of_squares();
      if (lane_index() == 0) partial_sums[warp_] = sum;
    }
    sync_threads(kConsumerBarrier, warps_ * kLanes);
    if (works) {
      float sum = 0;
      for (int i = 0; i < token_warps_; ++i) sum += partial_sums[(token_ * token_warps_) + i];
      write(depth, rsqrtf((sum / static_cast<float>(8 * pieces_)) + args_.norm.epsilon), to);
    }
    sync_threads(kConsumerBarrier, warps_ * kLanes);
  }

 private:
  struct alignas(16) Piece {
    std::uint32_t pairs[4];
  };
  static constexpr int kAtOnce = 4;  // Loads that are in flight together.

  [[nodiscard]] NYBBLE_DEVICE int threads() const { return token_warps_ * kLanes; }
  [[nodiscard]] NYBBLE_DEVICE const Piece* row() const {
    return reinterpret_cast<const Piece*>(args_.a.data + (token_ * args_.a.pitch));
  }
  [[nodiscard]] NYBBLE_DEVICE const Piece* weights() const {
    return static_cast<const Piece*>(args_.norm.weight.data);
  }
  /// Zeros follow the last column.
  NYBBLE_DEVICE void load(const Piece* from, int first, Piece (&to)[kAtOnce]) const {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      to[i] = {};
      if (const int piece = first + (i * threads()); piece < pieces_) to[i] = from[piece];
    }
  }

  [[nodiscard]] NYBBLE_DEVICE float sum_of_squares() const {
    float2 sums = {};
#pragma unroll 1
    for (int first = rank_; first < pieces_; first += kAtOnce * threads()) {
      Piece values[kAtOnce];
      load(row(), first, values);
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) {
        const float2 pair = widen_pair(kType, values[i / 4].pairs[i % 4]);
        sums = {fmaf(pair.x, pair.x, sums.x), fmaf(pair.y, pair.y, sums.y)};
      }
    }
    float sum = sums.x + sums.y;
    for (int other = 1; other < kLanes; other *= 2) sum += __shfl_xor_sync(kAllLanes, sum, other);
    return sum;
  }

  NYBBLE_DEVICE void write(Range depth, float gain, std::byte* to) const {
    constexpr int kLinePieces = kLineBytes / 16;
    const Tiling& tiling = args_.tiling;
    const int stage_pieces = tiling.k_teams * kTile.cols / 8;
    const int start = depth.begin * stage_pieces;
    const int count = depth.size * stage_pieces;
    const float offset = args_.norm.weight_offset;
#pragma unroll 1
    for (int first = rank_; first < count; first += kAtOnce * threads()) {
      Piece values[kAtOnce];
      Piece factors[kAtOnce];
      load(row(), start + first, values);
      load(weights(), start + first, factors);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int piece = first + (i * threads());
        if (piece >= count) break;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float2 factor = widen_pair(kType, factors[i].pairs[j]);
          values[i].pairs[j] = round_pair(kType, widen_pair(kType, values[i].pairs[j]) * gain *
                                                     float2{factor.x + offset, factor.y + offset});
        }
        const int stage = tiling.normalized.stage_of.divide(piece);
        const int line = ((piece - (stage * stage_pieces)) / kLinePieces * args_.a.tokens) + token_;
        *reinterpret_cast<Piece*>(to + (stage * tiling.normalized.stage_bytes) +
                                  swizzled_at(line, piece % kLinePieces)) = values[i];
      }
    }
  }

  const Arguments& args_;
  int warp_;
  int warps_;
  int token_warps_;
  int token_;
  int rank_;  ///< Among the token's threads.
  int pieces_;
};

}  // namespace nybble::cuda
