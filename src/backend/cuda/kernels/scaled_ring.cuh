#pragma once

// The main loop of the block-scaled kernel. A block multiplies 128 tokens by 128 rows, from a ring
// of stages of 128 columns each. Tokens are the instruction's A.
//
// The warps are 2 by 4, and each has 4 by 4 fragments. A warp's fragments lie 32 rows apart, which
// the swizzle makes neighbours: one load brings the scales of all four.

#include <cstddef>
#include <cstdint>

#include "backend/cuda/kernels/scaled_mma.cuh"
#include "backend/cuda/scaled_operand.hpp"

namespace nybble::cuda {

inline constexpr int kScaledRows = kScaledItem.rows;
inline constexpr int kWarpFragments = 4;
inline constexpr int kFragmentSpacing = kScaledRows / kWarpFragments;
static_assert(kScaledItem.tokens == kScaledRows, "A and B are copied alike");

/// Within an item, or within the product.
struct Corner {
  int token;
  int row;
};

struct WarpSums {
  Corner corner;  ///< Of the first fragment.
  float4 fragments[kWarpFragments][kWarpFragments] = {};

  NYBBLE_DEVICE explicit WarpSums(int warp) : corner{warp / 4 * 16, warp % 4 * 8} {}
};

/// An operand's half of a stage: its rows of codes, and then their scales.
template <int kBits, int kGroup>
struct HalfStage {
  static constexpr int kRowBytes = kTile.cols * kBits / 8;
  static constexpr int kChunks = kRowBytes / 16;
  static constexpr int kScalesAt = kScaledRows * kRowBytes;
  static constexpr int kScaleBytes = kScaledRows * kTile.cols / kGroup;
  static constexpr int kBytes = kScalesAt + kScaleBytes;

  /// Chunks of 16 bytes change places, so that a column of eight rows lies in all banks.
  static NYBBLE_DEVICE int chunk_at(int row, int chunk) {
    return (row * kRowBytes) + ((chunk ^ (row % 8 * kChunks / 8)) * 16);
  }
};

/// A thread's part in copying an operand's tiles.
template <class Half>
class Feed {
 public:
  NYBBLE_DEVICE Feed(const ScaledOperand& operand, int first_row) {
    const ScaledView& given = operand.given;
    const MutableScaledView staged = operand.staged();
    const auto* codes = static_cast<const std::byte*>(staged.codes ? staged.codes : given.codes);
    const auto* scales =
        static_cast<const std::byte*>(staged.scales ? staged.scales : given.scales);
    const std::int64_t stride = staged.codes ? staged.stride : given.stride;
    // Past the last row it is repeated, and nobody reads those sums.
    const int last = static_cast<int>(given.rows) - 1 - first_row;
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      codes_[i] =
          codes + ((first_row + min(row() + (i * kRowsAtOnce), last)) * stride) + (chunk() * 16);
    scales_ = scales + (first_row / kScaledRows * (staged.cols / kTile.cols) * Half::kScaleBytes) +
              (thread_index() * 16);
  }

  /// Starts to copy the next tile.
  NYBBLE_DEVICE void fetch(std::uint32_t half) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      copy_16_async(half + Half::chunk_at(row(), chunk()) + (i * kRowsAtOnce * Half::kRowBytes),
                    codes_[i]);
      codes_[i] += Half::kRowBytes;
    }
    if (thread_index() * 16 < Half::kScaleBytes)
      copy_16_async(half + Half::kScalesAt + (thread_index() * 16), scales_);
    scales_ += Half::kScaleBytes;
  }

 private:
  static constexpr int kRowsAtOnce = kScaledThreads / Half::kChunks;
  static constexpr int kCopies = kScaledRows / kRowsAtOnce;

  static NYBBLE_DEVICE int row() { return thread_index() / Half::kChunks; }
  static NYBBLE_DEVICE int chunk() { return thread_index() % Half::kChunks; }

  const std::byte* codes_[kCopies];
  const std::byte* scales_;
};

template <ScaledInstruction kForm>
class ScaledRing {
  using Half = HalfStage<kForm.bits(), kForm.group()>;
  static constexpr int kStageBytes = 2 * Half::kBytes;
  static constexpr int kStages = kScaledSharedBytes / kStageBytes;
  static constexpr int kSteps = kTile.cols / kForm.depth();
  static constexpr int kStepScales = kForm.scales();
  static_assert(kStages >= 3 && kSteps % 2 == 0);

 public:
  NYBBLE_DEVICE ScaledRing(const ScaledOperands& operands, Corner item, const std::byte* shared)
      : a_(operands.a, item.token),
        b_(operands.b, item.row),
        shared_(shared),
        tiles_(static_cast<int>(ceil_div(operands.a.given.cols, kTile.cols))) {}

  /// Fragments are loaded a step before they are multiplied, so the ring turns before a tile's last
  /// step, whose products then hide the barrier and the next loads.
  NYBBLE_DEVICE void multiply(WarpSums& sums) {
#pragma unroll 1
    for (int tile = 0; tile < kStages; ++tile) fetch(tile, tile * kStageBytes);
    await_copies<kStages - 1>(kStages - 1);
    __syncthreads();

    int stage = 0;
    Fragments held[2];
    load<0>(stage, sums.corner, held[1], held[0]);
#pragma unroll 1
    for (int tile = 0; tile < tiles_; ++tile) {
      unrolled<kSteps>([&](auto step) {
        constexpr int kNext = (decltype(step)::value + 1) % kSteps;
        if constexpr (kNext == 0) {
          await_copies<kStages - 2>(kStages - 2);
          __syncthreads();
          fetch(tile + kStages, stage);
          stage = stage < (kStages - 1) * kStageBytes ? stage + kStageBytes : 0;
        }
        const Fragments& now = held[decltype(step)::value % 2];
        load<kNext>(stage, sums.corner, now, held[kNext % 2]);
        add_products(now, sums);
      });
    }
  }

 private:
  struct Fragments {
    ScaledFragment<4> a[kWarpFragments];
    ScaledFragment<2> b[kWarpFragments];
  };

  /// A group of copies is committed for every tile, also past the last, to keep the count simple.
  NYBBLE_DEVICE void fetch(int tile, int stage) {
    if (tile < tiles_) {
      a_.fetch(shared_address(shared_) + stage);
      b_.fetch(shared_address(shared_) + stage + Half::kBytes);
    }
    commit_copies();
  }

  template <int kStep>
  NYBBLE_DEVICE void load(int stage, Corner corner, const Fragments& before, Fragments& to) const {
    constexpr int kApart = kFragmentSpacing * Half::kRowBytes;
    const int lane = lane_index();
    const std::uint32_t start = shared_address(shared_) + stage;
    const std::uint32_t a =
        start + Half::chunk_at(corner.token + (lane % 16), (2 * kStep) + (lane / 16));
    const std::uint32_t b = start + Half::kBytes + (lane / 16 * kApart) +
                            Half::chunk_at(corner.row + (lane % 8), (2 * kStep) + (lane / 8 % 2));
    // Scales are in words of four, which may last for several steps.
    constexpr int kScale = kStep * kStepScales;
    const std::byte* scales = shared_ + stage + Half::kScalesAt + (kScale * kScaledRows);
    std::uint32_t a_scales[kWarpFragments];
    std::uint32_t b_scales[kWarpFragments];
    if constexpr (kScale % 4 == 0) {
      load_scales(scales, corner.token + (lane / 4) + (lane % 2 * 8), a_scales);
      load_scales(scales + Half::kBytes, corner.row + (lane / 4), b_scales);
    } else {
#pragma unroll
      for (int i = 0; i < kWarpFragments; ++i) {
        a_scales[i] = before.a[i].scales >> (8 * kStepScales);
        b_scales[i] = before.b[i].scales >> (8 * kStepScales);
      }
    }
#pragma unroll
    for (int i = 0; i < kWarpFragments; ++i) {
      const uint4 codes = load_matrices(a + (i * kApart));
      to.a[i] = {{codes.x, codes.y, codes.z, codes.w}, a_scales[i]};
    }
#pragma unroll
    for (int i = 0; i < kWarpFragments; i += 2) {
      const uint4 codes = load_matrices(b + (i * kApart));
      to.b[i] = {{codes.x, codes.y}, b_scales[i]};
      to.b[i + 1] = {{codes.z, codes.w}, b_scales[i + 1]};
    }
  }

  static NYBBLE_DEVICE void load_scales(const std::byte* swizzled, int row,
                                        std::uint32_t (&to)[kWarpFragments]) {
    const auto words = read<uint4>(swizzled + (row * 16));
    memcpy(to, &words, sizeof words);
  }

  static NYBBLE_DEVICE void add_products(const Fragments& from, WarpSums& sums) {
#pragma unroll
    for (int i = 0; i < kWarpFragments; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpFragments; ++j)
        sums.fragments[i][j] = scaled_mma<kForm>(sums.fragments[i][j], from.a[i], from.b[j]);
    }
  }

  Feed<Half> a_;
  Feed<Half> b_;
  const std::byte* shared_;
  int tiles_;
};

}  // namespace nybble::cuda
