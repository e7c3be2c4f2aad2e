#pragma once

// What the host hands to the kernels of groups and experts.

#include <array>
#include <cstdint>

#include "backend/cuda/task.hpp"

namespace nybble::cuda {

/// Members that are the experts of an `ExpertProblem`.
struct Experts {
  const std::int32_t* offsets;
  const std::int32_t* slots;  ///< Null unless A is gathered.
  int top_k;
  int row_tiles;
  std::int64_t weight_stride;  ///< In bytes, as the next.
  std::int64_t bias_stride;
};

/// For a main loop that takes a group: a table of tasks, or else experts.
struct GroupArguments {
  /// Of the first expert, with all of A and D.
  Operands first;
  const Task* tasks;
  const int* items;  ///< How many each task has.
  Experts experts;
  int members;
  int most_items;
  ItemShape item;
  Tiling tiling;
  int item_at;  ///< Of the `GroupItem` or the `Handover`, in shared memory.
  /// If set, a count from 0 by which the bulk loop's blocks take items as they come free.
  int* tickets;

  [[nodiscard]] constexpr int token_tiles(int tokens) const {
    return static_cast<int>(ceil_div<unsigned>(tokens, item.tokens));
  }
};

/// An item, as a product of its own: `out` has only its tokens of D. A block keeps it in shared
/// memory, where it takes no more registers than a kernel's parameters do.
struct alignas(16) GroupItem : Operands {
  static constexpr int kMostTokens = 128;

  Partition depths;
  int member;
  int earlier_items;  ///< Those of the members before it.
  int row_tile;
  int first;  ///< Token of the member's, or position.
  int tokens;
  bool is_sole_reader;  ///< Of its weights.
  bool a_is_usable;     ///< Its rows are aligned, and in the order of B's columns.
  std::array<const std::byte*, kMostTokens> token_rows;
};

/// What the bulk loop's producer and consumers share, beside the stages.
struct Handover {
  static constexpr int kItems = 2;
  static constexpr int kMostRows = 256;

  struct Item : GroupItem {
    alignas(16) std::array<RowRange, kMostRows> ranges;
  };

  std::array<Item, kItems> items;
  std::array<std::uint64_t, std::size_t{2} * kMaxTmaStages> stage_barriers;
  std::array<std::uint64_t, std::size_t{2} * kItems> item_barriers;
};

/// The shared memory in which a grouped loop keeps its items.
constexpr int item_bytes(Loop loop) {
  return loop == Loop::bulk ? sizeof(Handover) : sizeof(GroupItem);
}

/// Members on their way from the host, as a kernel's parameters.
struct Upload {
  static constexpr int kCapacity = 16;

  std::array<Member, kCapacity> members;
};

/// For the kernel that fills a table of tasks.
struct Tabulating {
  Pattern pattern;
  Route route;
  ItemShape item;
  int count;
  Task* tasks;
  int* items;
  int* tickets;  ///< Is cleared.
  /// If set, gets the items of members that are too small for tensor cores, in place of `items`.
  int* plain_items = nullptr;

  // Those of a `DeviceGroup`. The one member of the upload then holds what these have in common.
  const GroupMember* device_members = nullptr;
  int max_m = 0;
  int max_n = 0;
  int max_k = 0;
  std::int64_t scratch_stride = 0;
};
static_assert(kLanes * sizeof(Task) <= 48 * 1024, "a warp makes its tasks in shared memory");
static_assert(sizeof(Tabulating) + sizeof(Upload) <= 4096, "more is slower to launch");

struct Combining {
  static constexpr int kVectorCols = 8;

  MatrixView outputs;
  MatrixView weights;
  MutableMatrixView y;
  const std::int32_t* positions;
  int top_k;
  int thread_cols;  ///< `kVectorCols` if rows are whole aligned vectors of 16-bit floats, else 1.
};

inline constexpr int kPlainGroupBlocks = 2;  ///< On a multiprocessor.
inline constexpr int kMaxSortingThreads = 1024;

}  // namespace nybble::cuda
