#pragma once

// How a block of a grouped main loop finds its work. Items are numbered through the members, and
// each warp adds up their counts for itself, so a grid needs only a bound on the total.

#include <cstddef>
#include <cstdint>

#include "backend/cuda/group_arguments.hpp"
#include "backend/cuda/kernels/epilogue.cuh"

namespace nybble::cuda {

/// The sum of `value` over this lane and those before it.
NYBBLE_DEVICE int running_total(int value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

struct ItemPlace {
  int member;  ///< -1 past the last item.
  int index;   ///< Among the member's items.
};

/// Called by whole warps, with numbers that do not fall.
class ItemFinder {
 public:
  /// Starts at member `first`, which follows `before` items.
  NYBBLE_DEVICE explicit ItemFinder(int first = 0, int before = 0)
      : first_(first), before_(before) {}

  template <class CountOf>
  NYBBLE_DEVICE ItemPlace find(int number, int members, CountOf count_of) {
    constexpr int kEach = 4;  // So that one trip to memory serves 128 members.
#pragma unroll 1
    for (; first_ < members; first_ += kEach * kLanes) {
      const int own = first_ + (kEach * lane_index());
      int counts[kEach];
      int sum = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        counts[i] = count_of(min(own + i, members - 1));
        if (own + i >= members) counts[i] = 0;
        sum += counts[i];
      }
      const int end = before_ + running_total(sum);
      if (const unsigned beyond = __ballot_sync(kAllLanes, end > number); beyond != 0) {
        ItemPlace place{own, number - (end - sum)};
#pragma unroll
        for (int i = 0; i < kEach - 1; ++i) {
          if (place.member == own + i && place.index >= counts[i])
            place = {place.member + 1, place.index - counts[i]};
        }
        const int lane = __ffs(static_cast<int>(beyond)) - 1;
        return {__shfl_sync(kAllLanes, place.member, lane),
                __shfl_sync(kAllLanes, place.index, lane)};
      }
      before_ = __shfl_sync(kAllLanes, end, kLanes - 1);
    }
    return {-1, 0};
  }

 private:
  int first_;   ///< The member at which the search goes on.
  int before_;  ///< The items of the members before that.
};

template <class T>
NYBBLE_DEVICE void advance(T*& pointer, std::int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  pointer = reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + bytes);
}

/// Called by a whole warp.
template <class T>
NYBBLE_DEVICE void copy_words(T& to, const T& from) {
  using Word = std::uint64_t;
  static_assert(alignof(T) == sizeof(Word));
#pragma unroll
  for (unsigned first = 0; first < sizeof(T) / sizeof(Word); first += kLanes) {
    if (const unsigned i = first + lane_index(); i < sizeof(T) / sizeof(Word))
      reinterpret_cast<Word*>(&to)[i] = reinterpret_cast<const Word*>(&from)[i];
  }
}

/// Works out a `GroupItem`. Items that share weights are numbered one after another, so that they
/// meet in L2.
class ItemDescriber {
 public:
  NYBBLE_DEVICE ItemDescriber(const GroupArguments& group, ItemPlace place)
      : group_(group), member_(place.member) {
    const std::int32_t* offsets = group.experts.offsets;
    const int begin = is_task() ? 0 : offsets[member_];
    const int end = is_task() ? static_cast<int>(task().a.matrix.rows) : offsets[member_ + 1];
    const auto token_tiles = ceil_div<unsigned>(end - begin, group.item.tokens);
    row_tile_ = static_cast<int>(place.index / token_tiles);
    first_ = begin + (static_cast<int>(place.index % token_tiles) * group.item.tokens);
    tokens_ = min(group.item.tokens, end - first_);
  }

  /// Called by the whole block.
  NYBBLE_DEVICE void write(GroupItem& item) const {
    const Operands& member = is_task() ? task() : group_.first;
    const MatrixView& a = member.a.matrix;
    // The last warp is the least likely to have tokens to look up.
    if (thread_index() >= block_threads() - kLanes) {
      copy_words(static_cast<Operands&>(item), member);
      __syncwarp();
      if (lane_index() == 0) narrow_down(item);
    }
#pragma unroll 1
    for (int token = thread_index(); token < tokens_; token += block_threads()) {
      item.token_rows[token] =
          static_cast<const std::byte*>(a.data) + (row_of(token) * a.stride * size_of(a.dtype));
    }
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE bool is_task() const { return group_.tasks != nullptr; }
  [[nodiscard]] NYBBLE_DEVICE const Operands& task() const { return group_.tasks[member_].loop; }

  [[nodiscard]] NYBBLE_DEVICE int row_of(int token) const {
    const Experts& experts = group_.experts;
    if (experts.slots == nullptr) return first_ + token;
    return static_cast<int>(static_cast<unsigned>(experts.slots[first_ + token]) / experts.top_k);
  }

  /// From the operands of the task, or of the first expert. With tasks, the experts' strides are 0.
  NYBBLE_DEVICE void narrow_down(GroupItem& item) const {
    const std::int64_t distance = member_ * group_.experts.weight_stride;
    Weights& b = item.b;
    [&](auto*&... arrays) { (advance(arrays, distance), ...); }(b.codes, b.records, b.row_ranges,
                                                                b.unit_table, b.nested_table,
                                                                b.nested_offset, b.nested_scales);
    if (item.a.permutation != nullptr) advance(item.a.permutation, distance);

    Output& out = item.out;
    Epilogue& epilogue = out.epilogue;
    advance(epilogue.bias.data, member_ * group_.experts.bias_stride);
    advance(epilogue.c.data, first_ * epilogue.c.stride * size_of(epilogue.c.dtype));
    advance(out.d.data, first_ * out.d.stride * size_of(out.d.dtype));
    out.d.rows =
        out.device_rows != nullptr ? min(tokens_, max(*out.device_rows, first_) - first_) : tokens_;
    out.device_rows = nullptr;

    item.depths = Partition(b.tiles, group_.tiling.k_teams);
    item.member = member_;
    item.row_tile = row_tile_;
    item.tokens = tokens_;
    item.a_is_usable = item.a.permutation == nullptr && rows_aligned(item.a.matrix, 16);
  }

  const GroupArguments& group_;
  int member_;
  int row_tile_;
  int first_;  ///< Token of the member's, or position.
  int tokens_;
};

/// All of a grouped kernel: calls `work` with each of the block's items, in all of its threads.
template <class Work>
NYBBLE_DEVICE void for_each_item(const GroupArguments& group, std::byte* shared, Work work) {
  const auto count_of = [&](int member) {
    if (group.tasks != nullptr) return group.items[member];
    const std::int32_t* offsets = group.experts.offsets + member;
    return static_cast<int>(ceil_div<unsigned>(offsets[1] - offsets[0], group.item.tokens)) *
           group.experts.row_tiles;
  };
  GroupItem& item = *array_at<GroupItem>(shared, group.item_at);
  touch(group);
  await_previous_kernel();
  release_next_kernel();
#pragma unroll 1
  for (unsigned number = blockIdx.x; number < static_cast<unsigned>(group.most_items);
       number += gridDim.x) {
    const bool follows = number != blockIdx.x;
    ItemFinder finder(follows ? item.member : 0, follows ? item.earlier_items : 0);
    const ItemPlace place = finder.find(static_cast<int>(number), group.members, count_of);
    if (place.member < 0) return;
    const ItemDescriber describer(group, place);
    if (follows) __syncthreads();  // The last item is done with shared memory.
    describer.write(item);
    if (thread_index() == 0) item.earlier_items = static_cast<int>(number) - place.index;
    __syncthreads();
    work(item);
  }
}

/// One of `warps` copies its part of a tile of the item's 16-bit tokens to a stage. Half a warp
/// takes a token, in pieces of 16 bytes, which go to `place_of(token, piece)`.
template <class PlaceOf>
NYBBLE_DEVICE void copy_tokens(const GroupItem& item, int tile, std::byte* stage, int warp,
                               int warps, PlaceOf place_of) {
  constexpr int kPieceCols = 8;
  const int piece = lane_index() % 16;
  const int col = (tile * kTile.cols) + (piece * kPieceCols);
  const int first = (2 * warp) + (lane_index() / 16);
  const int tokens = item.tokens;
  if (item.a_is_usable) {
    const int bytes = 2 * max(min(item.a.stored_cols - col, kPieceCols), 0);
    const std::int64_t at = bytes > 0 ? std::int64_t{2} * col : 0;
#pragma unroll 1
    for (int token = first; token < tokens; token += 2 * warps)
      copy_up_to_16_async(shared_address(stage) + place_of(token, piece),
                          item.token_rows[token] + at, bytes);
    return;
  }
#pragma unroll 1
  for (int i = 0; i < kPieceCols; i += 2) {
    const int even = item.a.column(col + i);
    const int odd = item.a.column(col + i + 1);
#pragma unroll 1
    for (int token = first; token < tokens; token += 2 * warps) {
      const auto* row = array_at<std::uint16_t>(item.token_rows[token], 0);
      *array_at<std::uint32_t>(stage, place_of(token, piece) + (2 * i)) =
          (even >= 0 ? row[even] : 0U) | ((odd >= 0 ? row[odd] : 0U) << 16);
    }
  }
}

}  // namespace nybble::cuda
