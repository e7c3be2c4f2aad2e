#pragma once

// Brings codes and scales, packed or as the caller holds them, into a `ScaledOperand`'s staged
// form.

#include <cstdint>

#include "backend/cuda/kernels/packing.cuh"
#include "backend/cuda/scaled_operand.hpp"

namespace nybble::cuda {

/// Short codes become e4m3 with their exponents' bits unchanged, so subnormals stay exact. That
/// divides their values by this.
NYBBLE_DEVICE float widening_loss(Code from, Code to) {
  return static_cast<float>(1 << (fields_of(to).bias() - fields_of(from).bias()));
}

template <int kBits>
NYBBLE_DEVICE CodeStep<8> widened(const CodeStep<kBits>& codes, Code code) {
  constexpr std::uint32_t kSign = 1U << (kBits - 1);
  const int shift = fields_of(Code::e4m3).mantissa - fields_of(code).mantissa;
  CodeStep<8> bytes;
#pragma unroll
  for (int col = 0; col < kStepCols; ++col) {
    const std::uint32_t bits = codes.from(col);
    bytes.set(col, ((bits & kSign) << (8 - kBits)) | ((bits & (kSign - 1)) << shift));
  }
  return bytes;
}

/// The inverse of `write_runs`.
template <int kBits>
NYBBLE_DEVICE void read_runs(const std::byte* tile, int first_run, RunCodes<kBits>& codes) {
  constexpr FragmentMap kMap{kBits == 4 ? Code::e2m1 : Code::e4m3, kBits};
  using Rest = std::conditional_t<kBits == 8, uint4, uint2>;
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    std::uint32_t words[kBits];
    const auto low = read<uint4>(tile + (4 * kMap.word_of(first_run + lane, 0)));
    memcpy(words, &low, sizeof low);
    if constexpr (kBits > 4) {
      const auto rest = read<Rest>(tile + (4 * kMap.word_of(first_run + lane, 4)));
      memcpy(&words[4], &rest, sizeof rest);
    }
    unrolled<kRunSlots / 2>([&](auto index) {
      constexpr int kRow = decltype(index)::value % 2;
      constexpr int kCol = decltype(index)::value / 2 * 8;
      std::uint32_t pair = 0;
      unrolled<kBits>([&](auto bit) {
        constexpr BitMove kMove =
            move_for(kMap, FragmentMap::slot_of(kRow, kCol).slot, decltype(bit)::value, {0});
        constexpr int kLeft = kMove.left_shift > 0 ? kMove.left_shift : 0;
        pair |= (words[kMove.word] << kLeft >> (kLeft - kMove.left_shift)) & (kMove.mask * 0x10001);
      });
      CodeStep<kBits>& step = codes[kRow][kCol / kStepCols];
      step.set((kCol % kStepCols) + (2 * lane), pair & 0xFFFF);
      step.set((kCol % kStepCols) + (2 * lane) + 1, pair >> 16);
    });
  }
}

template <int kBits>
NYBBLE_DEVICE void store_staged(const CodeStep<kBits>& codes, const ScaledOperand& operand,
                                std::int64_t row, int step) {
  const MutableScaledView to = operand.staged();
  std::byte* start = static_cast<std::byte*>(to.codes) + (row * to.stride);
  if constexpr (kBits == 8) {
    array_at<uint4>(start, 0)[step] = bits_as<uint4>(codes);
  } else if (kBits == 4 && to.format.bits == 4) {
    array_at<uint2>(start, 0)[step] = {codes.words[0], codes.words[1]};
  } else {
    array_at<uint4>(start, 0)[step] = bits_as<uint4>(widened(codes, operand.given.format.code));
  }
}

/// A thread takes a step.
template <int kBits>
NYBBLE_DEVICE void restage_codes(const ScaledOperand& operand) {
  const std::int64_t steps = operand.staged().cols / kStepCols;
#pragma unroll 1
  for (std::int64_t i = grid_thread(); i < operand.given.rows * steps; i += grid_threads()) {
    const int step = static_cast<int>(i % steps);
    store_staged(CodeStep<kBits>::load(operand.given, i / steps, step), operand, i / steps, step);
  }
}

/// A thread takes the two rows and four steps that four lanes' runs hold.
template <int kBits>
NYBBLE_DEVICE void restage_packed_codes(const ScaledOperand& operand, const PackedLayout& layout) {
  const ScaledView& from = operand.given;
  const std::int64_t runs = layout.tiles * kStripRuns;
#pragma unroll 1
  for (std::int64_t i = grid_thread(); i < ceil_div(from.rows, 2) * runs; i += grid_threads()) {
    const int row = 2 * static_cast<int>(i / runs);
    const int step = static_cast<int>(i % runs) * kRunSteps;
    RunCodes<kBits> codes;
    read_runs(static_cast<const std::byte*>(from.codes) +
                  layout.tile_at(row / kTile.rows, step / kTileSteps),
              FragmentMap::slot_of(row % kTile.rows, step % kTileSteps * kStepCols).run, codes);
#pragma unroll
    for (int j = 0; j < 2 * kRunSteps; ++j) {
      const int odd = j / kRunSteps;
      if (row + odd < from.rows)
        store_staged(codes[odd][j % kRunSteps], operand, row + odd, step + (j % kRunSteps));
    }
  }
}

/// A thread takes the four scales that the swizzle keeps together.
NYBBLE_DEVICE void restage_scales(const ScaledOperand& operand, const PackedLayout& layout) {
  const ScaledView& from = operand.given;
  const MutableScaledView to = operand.staged();
  const auto* bytes = static_cast<const std::uint8_t*>(from.scales);
  const std::int64_t groups = from.groups();
  const std::int64_t rows = round_up(from.rows, kScaledItem.rows);
  const auto index_of = [&](std::int64_t row, std::int64_t group) {
    if (!operand.packed) return from.scale_index(row, group);
    return (row / kTile.rows * layout.panel_record_bytes) + layout.record.record_at(group) +
           (row % kTile.rows);
  };
#pragma unroll 1
  for (std::int64_t i = grid_thread(); i < to.scale_count() / 4; i += grid_threads()) {
    const std::int64_t row = i % rows;
    const std::int64_t first = i / rows * 4;
    std::uint32_t word = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (row < from.rows && first + j < groups)
        word |= std::uint32_t{bytes[index_of(row, first + j)]} << (8 * j);
    }
    static_cast<std::uint32_t*>(to.scales)[to.scale_index(row, first) / 4] = word;
  }
}

NYBBLE_DEVICE void restage(const ScaledOperand& operand) {
  const ScaledView& from = operand.given;
  if (from.rows == 0) return;
  const PackedLayout layout({from.format, from.rows, from.cols}, kTile);
  if (operand.staged_scales != nullptr) restage_scales(operand, layout);
  if (operand.staged_codes == nullptr) return;
  with_bits(from.format.bits, [&](auto bits) {
    if (operand.packed) return restage_packed_codes<decltype(bits)::value>(operand, layout);
    restage_codes<decltype(bits)::value>(operand);
  });
}

}  // namespace nybble::cuda
