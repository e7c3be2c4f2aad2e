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

  NYBBLE_DEVICE ItemPlace find(int number, const GroupArguments& group) {
    return find(number, number < group.most_items ? group.members : 0, [&](int member) {
      if (group.tasks != nullptr) return group.items[member];
      const std::int32_t* offsets = group.experts.offsets + member;
      return group.token_tiles(offsets[1] - offsets[0]) * group.experts.row_tiles;
    });
  }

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
    const unsigned token_tiles = group.token_tiles(end - begin);
    // Nearly equal tiles, since the bulk loop takes less time for a lower one.
    const int height =
        min(static_cast<int>(round_up(ceil_div<unsigned>(end - begin, token_tiles), kHeightStep)),
            group.item.tokens);
    row_tile_ = static_cast<int>(place.index / token_tiles);
    first_ = begin + (static_cast<int>(place.index % token_tiles) * height);
    tokens_ = min(height, end - first_);
    is_sole_reader_ = token_tiles == 1;
  }

  /// The member's tokens, or the positions, that the item has.
  [[nodiscard]] NYBBLE_DEVICE Range tokens() const { return {first_, tokens_}; }
  [[nodiscard]] NYBBLE_DEVICE const Operands& member() const {
    return is_task() ? task() : group_.first;
  }

  /// A warp writes all but the tokens' rows.
  NYBBLE_DEVICE void describe(GroupItem& item) const {
    copy_words(static_cast<Operands&>(item), member());
    __syncwarp();
    if (lane_index() == 0) narrow_down(item);
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE bool is_task() const { return group_.tasks != nullptr; }
  [[nodiscard]] NYBBLE_DEVICE const Operands& task() const { return group_.tasks[member_].loop; }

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

    item.member = member_;
    item.row_tile = row_tile_;
    item.first = first_;
    item.tokens = tokens_;
    item.is_sole_reader = is_sole_reader_;
    item.a_is_usable = item.a.permutation == nullptr && rows_aligned(item.a.matrix, 16);
  }

  const GroupArguments& group_;
  int member_;
  int row_tile_;
  int first_;  ///< Token of the member's, or position.
  int tokens_;
  bool is_sole_reader_;
};

/// One of `threads` finds its share of the rows of A that an item's `tokens` stand for.
NYBBLE_DEVICE void look_up_tokens(const Experts& experts, const MatrixView& a, Range tokens,
                                  GroupItem& item, int thread, int threads) {
#pragma unroll 1
  for (int token = thread; token < tokens.size; token += threads) {
    unsigned row = tokens.begin + token;
    if (experts.slots != nullptr) row = static_cast<unsigned>(experts.slots[row]) / experts.top_k;
    item.token_rows[token] =
        static_cast<const std::byte*>(a.data) + (row * a.stride * size_of(a.dtype));
  }
}

/// Asks L2 for the start of the experts' order, which is the first thing that a block reads.
NYBBLE_DEVICE void prefetch_routing(const GroupArguments& group) {
  const Experts& experts = group.experts;
  const int index = thread_index() * 32;
  if (experts.offsets != nullptr && index <= group.members) prefetch_line(experts.offsets + index);
  if (experts.slots != nullptr && index < group.first.out.d.rows)
    prefetch_line(experts.slots + index);
}

/// All of a grouped kernel without producers: calls `work` with each of the block's items, in all
/// of its threads.
template <class Work>
NYBBLE_DEVICE void for_each_item(const GroupArguments& group, std::byte* shared, Work work) {
  GroupItem& item = *array_at<GroupItem>(shared, group.item_at);
  touch(group);
  await_previous_kernel();
  release_next_kernel();
#pragma unroll 1
  for (unsigned number = blockIdx.x; number < static_cast<unsigned>(group.most_items);
       number += gridDim.x) {
    const bool follows = number != blockIdx.x;
    ItemFinder finder(follows ? item.member : 0, follows ? item.earlier_items : 0);
    const ItemPlace place = finder.find(static_cast<int>(number), group);
    if (place.member < 0) return;
    const ItemDescriber describer(group, place);
    if (follows) __syncthreads();  // The last item is done with shared memory.
    // The last warp is the least likely to have tokens to look up.
    if (thread_index() >= block_threads() - kLanes) {
      describer.describe(item);
      if (lane_index() == 0) {
        item.depths = Partition(item.b.tiles, group.tiling.k_teams);
        item.earlier_items = static_cast<int>(number) - place.index;
      }
    }
    look_up_tokens(group.experts, describer.member().a.matrix, describer.tokens(), item,
                   thread_index(), block_threads());
    __syncthreads();
    work(item);
  }
}

/// One of `warps` copies its part of an item's 16-bit tokens. Eight lanes take a token's tile,
/// which is two lines of eight pieces of 16 bytes.
class TokenCopier {
 public:
  NYBBLE_DEVICE TokenCopier(const GroupItem& item, int warp, int warps)
      : item_(item),
        first_((4 * warp) + (lane_index() / kLinePieces)),
        stride_(4 * warps),
        tokens_(item.tokens),
        is_asynchronous_(item.a_is_usable) {}

  /// True if it uses cp.async, and else it uses ordinary stores.
  [[nodiscard]] NYBBLE_DEVICE bool is_asynchronous() const { return is_asynchronous_; }

  /// Pieces go to `place_of(token, line, piece)` in the stage.
  template <class PlaceOf>
  NYBBLE_DEVICE void copy(int tile, std::byte* stage, PlaceOf place_of) const {
    const int piece = lane_index() % kLinePieces;
    const int col = (tile * kTile.cols) + (piece * kPieceCols);
    if (is_asynchronous_ && (tile + 1) * kTile.cols <= item_.a.stored_cols) {
      const std::byte* next = item_.token_rows[first_];
#pragma unroll 1
      for (int token = first_; token < tokens_; token += stride_) {
        const std::byte* from = next + (2U * col);
        next = item_.token_rows[min(token + stride_, tokens_ - 1)];
        copy_16_async(shared_address(stage) + place_of(token, 0, piece), from);
        copy_16_async(shared_address(stage) + place_of(token, 1, piece), from + kLineBytes);
      }
      return;
    }
#pragma unroll 1
    for (int token = first_; token < tokens_; token += stride_) {
#pragma unroll 1
      for (int line = 0; line < 2; ++line) {
        copy_piece(item_.token_rows[token], col + (line * kLinePieces * kPieceCols),
                   stage + place_of(token, line, piece));
      }
    }
  }

 private:
  static constexpr int kPieceCols = 8;
  static constexpr int kLinePieces = kLineBytes / 16;

  /// Of any A, and any tile.
  NYBBLE_DEVICE void copy_piece(const std::byte* row, int col, std::byte* to) const {
    if (is_asynchronous_) {
      const int bytes = 2 * max(min(item_.a.stored_cols - col, +kPieceCols), 0);
      return copy_up_to_16_async(shared_address(to), row + (bytes > 0 ? 2U * col : 0), bytes);
    }
#pragma unroll 2
    for (int i = 0; i < kPieceCols; ++i) {
      const int source = item_.a.column(col + i);
      array_at<std::uint16_t>(to, 0)[i] = source >= 0 ? array_at<std::uint16_t>(row, 0)[source] : 0;
    }
  }

  const GroupItem& item_;
  int first_;
  int stride_;
  int tokens_;
  bool is_asynchronous_;
};

}  // namespace nybble::cuda
