#pragma once

// Packs block-scaled codes and scales on the device, as `pack` does but by whole words. A warp
// takes the two rows that share lanes, and each of its lanes four steps of them at a time.

#include <limits>

#include "backend/cuda/kernels/steps.cuh"

namespace nybble::cuda {

template <int kBits>
using RunCodes = CodeStep<kBits>[2][kRunSteps];

/// Writes the runs of the four lanes that hold these codes, by `Run::gather`'s moves in reverse.
template <int kBits>
NYBBLE_DEVICE void write_runs(RunCodes<kBits>& codes, std::byte* tile, int first_run) {
  // Small floats of one width all have one order.
  constexpr FragmentMap kMap{kBits == 4 ? Code::e2m1 : Code::e4m3, kBits};
#pragma unroll 1
  for (int run = first_run; run < first_run + 4; ++run) {
    std::uint32_t words[kBits] = {};
    unrolled<kRunSlots / 2>([&](auto index) {
      constexpr int kRow = decltype(index)::value % 2;
      constexpr int kCol = decltype(index)::value / 2 * 8;
      const CodeStep<kBits>& step = codes[kRow][kCol / kStepCols];
      const std::uint32_t pair =
          __byte_perm(step.from(kCol % kStepCols), step.from((kCol % kStepCols) + 1), 0x5410);
      unrolled<kBits>([&](auto bit) {
        constexpr BitMove kMove =
            move_for(kMap, FragmentMap::slot_of(kRow, kCol).slot, decltype(bit)::value, {0});
        constexpr int kRight = kMove.left_shift > 0 ? kMove.left_shift : 0;
        words[kMove.word] |= (pair & (kMove.mask * 0x10001)) >> kRight
                                                                    << (kRight - kMove.left_shift);
      });
    });
    *array_at<uint4>(tile, 4 * kMap.word_of(run, 0)) = {words[0], words[1], words[2], words[3]};
    if constexpr (kBits == 6)
      *array_at<uint2>(tile, 4 * kMap.word_of(run, 4)) = {words[4], words[5]};
    if constexpr (kBits == 8)
      *array_at<uint4>(tile, 4 * kMap.word_of(run, 4)) = {words[4], words[5], words[6], words[7]};
#pragma unroll
    for (int i = 0; i < 2 * kRunSteps; ++i) codes[i % 2][i / 2].drop_pair();
  }
}

/// What a step's scale counts for in its row's gain: infinity if a weight is not finite.
template <int kBits>
NYBBLE_DEVICE float size_of_scale(const CodeStep<kBits>& codes, float scale,
                                  const CodeReader& reader) {
  CodeStep<kBits> magnitudes;
#pragma unroll
  for (int col = 0; col < kStepCols; ++col) magnitudes.set(col, (1U << (kBits - 1)) - 1);
  bool finite = fabsf(scale) <= std::numeric_limits<float>::max();
  bool zero = true;
#pragma unroll
  for (int i = 0; i < CodeStep<kBits>::kWords; ++i) {
    zero &= (codes.words[i] & magnitudes.words[i]) == 0;
    finite &= kBits != 8 || reader.are_finite(codes.words[i]);
  }
  if (!finite) return std::numeric_limits<float>::infinity();
  return fabsf(scale) * (zero ? static_cast<float>(kZeroGroupWeight) : 1);
}

/// Returns the largest `size_of_scale` that this lane saw in each row.
template <int kBits>
NYBBLE_DEVICE float2 pack_codes(const Packing& args, const PackedLayout& layout, int row) {
  const ScaledView& from = args.from;
  const CodeReader reader(from.format.code);
  const int steps = ceil_div(static_cast<int>(from.cols), kStepCols);
  float largest[2] = {};
#pragma unroll 1
  for (int run = lane_index(); run < layout.tiles * kStripRuns; run += kLanes) {
    RunCodes<kBits> codes;
#pragma unroll
    for (int i = 0; i < 2 * kRunSteps; ++i) {
      const int odd = i / kRunSteps;
      const int step = (run * kRunSteps) + (i % kRunSteps);
      if (row + odd >= from.rows || step >= steps) continue;
      CodeStep<kBits>& loaded = codes[odd][i % kRunSteps];
      loaded = CodeStep<kBits>::load(from, row + odd, step);
      const float scale = ScaleRow(from, row + odd).at_step(step);
      largest[odd] = fmaxf(largest[odd], size_of_scale(loaded, scale, reader));
    }
    const int col = run % kStripRuns * kRunSteps * kStepCols;
    write_runs(codes, args.image + layout.tile_at(row / kTile.rows, run / kStripRuns),
               FragmentMap::slot_of(row % kTile.rows, col).run);
  }
  return {largest[0], largest[1]};
}

NYBBLE_DEVICE void pack_scales(const Packing& args, const PackedLayout& layout, int row) {
  const ScaledView& from = args.from;
  std::byte* records = args.image + layout.records_at(row / kTile.rows);
  for (int group = lane_index(); group < layout.groups; group += kLanes) {
    const bool stored = row < from.rows && group < from.groups();
    const std::uint32_t bits = stored ? ScaleRow(from, row).bits(group) : 0;
    std::byte* record = records + layout.record.record_at(std::int64_t{group});
    if (from.format.scale == Scale::f32) {
      array_at<std::uint32_t>(record, 0)[row % kTile.rows] = bits;
    } else {
      record[row % kTile.rows] = static_cast<std::byte>(bits);
    }
  }
}

NYBBLE_DEVICE RowRange range_of(const ScaledView& from, float largest) {
  if (largest > std::numeric_limits<float>::max())
    return {1, std::numeric_limits<float>::quiet_NaN()};
  const float gain = gain_for(largest, from.groups() == 1);
  const float global = from.global.read();
  return {gain, from.global.divides ? 1 / gain / global : global / gain};
}

NYBBLE_DEVICE void pack(const Packing& args) {
  const ScaledView& from = args.from;
  if (from.rows == 0) return;
  const ImageLayout image({from.format, from.rows, from.cols});
#pragma unroll 1
  for (int row = 2 * static_cast<int>(grid_thread() / kLanes); row < image.packed.padded_rows();
       row += 2 * static_cast<int>(grid_threads() / kLanes)) {
    float2 largest = {};
    with_bits(from.format.bits, [&](auto bits) {
      largest = pack_codes<decltype(bits)::value>(args, image.packed, row);
    });
#pragma unroll 1
    for (int odd = 0; odd < 2; ++odd) {
      pack_scales(args, image.packed, row + odd);
      const float size = join_team(odd != 0 ? largest.y : largest.x, kLanes,
                                   [](float a, float b) { return fmaxf(a, b); });
      if (lane_index() == 0) {
        array_at<RowRange>(args.image, image.row_ranges)[row + odd] =
            row + odd < from.rows ? range_of(from, size) : RowRange{};
      }
    }
  }
}

}  // namespace nybble::cuda
