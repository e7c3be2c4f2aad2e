// The kernels that run around a grouped main loop: one that lists a group's tasks, and those that
// sort tokens by expert and add up the experts' outputs.

#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/kernels/items.cuh"
#include "backend/cuda/kernels/steps.cuh"
#include "backend/problem.hpp"

namespace nybble::cuda {
namespace {

struct ItemCounts {
  int main = 0;
  int plain = 0;
};

NYBBLE_DEVICE ItemCounts make_task(Task& task, const Tabulating& args, const Upload& upload,
                                   int index) {
  const bool uploaded = args.device_members == nullptr;
  Member member = upload.members[uploaded ? index : 0];
  task = {};
  if (!uploaded) {
    await_previous_kernel();
    static_cast<GroupMember&>(member) = args.device_members[index];
    member.scratch += index * args.scratch_stride;
    if (!is_within(member, args.max_m, args.max_n, args.max_k) ||
        (args.pattern.gated && member.n % 2 != 0))
      return {};
  }
  fill_task(task, args.pattern, args.route, member);
  const auto count = [&](ItemShape shape) {
    return static_cast<int>(shape.count(member.m, member.n));
  };
  if (args.plain_items != nullptr && is_tiny(member.n, member.k))
    return {0, count({kPlainTokens, kStripRows})};
  return {count(args.item), 0};
}

/// A block is one warp, and each lane makes a member's task. It does so in shared memory, which it
/// may write while the previous kernel runs, and from which the warp can copy whole lines.
__global__ __launch_bounds__(kLanes) void tabulating_kernel(const __grid_constant__ Tabulating args,
                                                            const __grid_constant__ Upload upload) {
  NYBBLE_DYNAMIC_SHARED(shared, 16);
  Task* tasks = array_at<Task>(shared, 0);
  release_next_kernel();
  const int first = static_cast<int>(blockIdx.x) * kLanes;
  const int index = first + lane_index();
  ItemCounts items;
  if (index < args.count) items = make_task(tasks[lane_index()], args, upload, index);
  __syncwarp();
  await_previous_kernel();
#pragma unroll 4
  for (int i = 0; i < min(kLanes, args.count - first); ++i)
    copy_words(args.tasks[first + i], tasks[i]);
  if (index >= args.count) return;
  if (index == 0) *args.tickets = 0;
  args.items[index] = items.main;
  if (args.plain_items != nullptr) args.plain_items[index] = items.plain;
}

__global__ void clearing_kernel(int* const count) {
  release_next_kernel();
  await_previous_kernel();
  *count = 0;
}

/// A stable counting sort. Each block counts all slots for itself, and then places its own share of
/// them: so one launch does it, and no block waits for another. A slot's key is its expert, and
/// those without one come last.
class Sorter {
 public:
  /// `next` and `rest` have room for each key.
  NYBBLE_DEVICE Sorter(const Routing& routing, const ExpertOrder& order, int chunk, int* next,
                       int* rest)
      : routing_(routing),
        order_(order),
        experts_(static_cast<int>(order.experts)),
        size_(static_cast<int>(order.size())),
        begin_(static_cast<int>(blockIdx.x) * chunk),
        end_(begin_ + min(chunk, size_ - begin_)),
        next_(next),
        rest_(rest) {}

  NYBBLE_DEVICE void run() const {
    release_next_kernel();
    for (int key = thread_index(); key <= experts_; key += block_threads())
      next_[key] = rest_[key] = 0;
    if (thread_index() < size_) prefetch_line(id_address(thread_index()));
    __syncthreads();
    await_previous_kernel();
    count();
    __syncthreads();
    if (warp_index() == 0) add_offsets();
    __syncthreads();
#pragma unroll 1
    for (int first = begin_; first < end_; first += block_threads()) place(first);
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE const void* id_address(int slot) const {
    return static_cast<const std::int32_t*>(routing_.ids) +
           (routing_.id_type == ElementType::i64 ? 2 * slot : slot);
  }
  [[nodiscard]] NYBBLE_DEVICE int key_of(int slot) const {
    const int expert = expert_of(routing_, slot, experts_);
    return expert >= 0 ? expert : experts_;
  }

  /// Counts the slots of earlier blocks in `next_`, and the others in `rest_`.
  NYBBLE_DEVICE void count() const {
    constexpr int kAtOnce = 8;
#pragma unroll 1
    for (int first = thread_index(); first < size_; first += kAtOnce * block_threads()) {
      int keys[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        keys[i] = key_of(min(first + (i * block_threads()), size_ - 1));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int slot = first + (i * block_threads());
        if (slot < size_) atomicAdd(slot < begin_ ? &next_[keys[i]] : &rest_[keys[i]], 1);
      }
    }
  }

  /// One warp makes `next_` the position of the block's first slot with each key.
  NYBBLE_DEVICE void add_offsets() const {
    const int each = ceil_div(experts_ + 1, kLanes);
    const int first = lane_index() * each;
    const int end = min(first + each, experts_ + 1);
    int slots = 0;
    for (int key = first; key < end; ++key) slots += next_[key] + rest_[key];
    int offset = running_total(slots) - slots;
    for (int key = first; key < end; ++key) {
      const int earlier = next_[key];
      next_[key] = offset + earlier;
      if (blockIdx.x == 0) order_.offsets[key] = offset;
      offset += earlier + rest_[key];
    }
  }

  /// Places a slot for each thread.
  NYBBLE_DEVICE void place(int first) const {
    const int slot = first + thread_index();
    const int key = slot < end_ ? key_of(slot) : -1;
    const unsigned peers = __match_any_sync(kAllLanes, key);
    const int rank = __popc(peers & ((1U << lane_index()) - 1));
    // Warps take their positions one after another, and the first lane takes them for its peers.
    int start = 0;
    for (int turn = 0; turn * kLanes < min(block_threads(), end_ - first); ++turn) {
      if (turn == thread_index() / kLanes && rank == 0 && key >= 0) {
        start = next_[key];
        next_[key] = start + __popc(peers);
      }
      __syncthreads();
    }
    const int position = __shfl_sync(kAllLanes, start, __ffs(static_cast<int>(peers)) - 1) + rank;
    if (key < 0) return;
    order_.slots[position] = key < experts_ ? slot : -1;
    order_.positions[slot] = key < experts_ ? position : -1;
  }

  const Routing& routing_;
  const ExpertOrder& order_;
  int experts_;
  int size_;
  int begin_;
  int end_;
  int* next_;
  int* rest_;
};

__global__ __launch_bounds__(kMaxSortingThreads) void sorting_kernel(
    const __grid_constant__ Routing routing, const __grid_constant__ ExpertOrder order,
    const int chunk) {
  __shared__ int next[kMaxExperts + 1];
  __shared__ int rest[kMaxExperts + 1];
  Sorter(routing, order, chunk, next, rest).run();
}

/// Eight 16-bit floats in a row of a matrix, or any one float.
template <int kCols>
using Columns = std::conditional_t<kCols == 1, float, uint4>;

template <int kCols>
NYBBLE_DEVICE Columns<kCols> load_columns(const MatrixView& matrix, std::int64_t row,
                                          std::int64_t col) {
  const std::int64_t index = (row * matrix.stride) + col;
  if constexpr (kCols == 1) {
    return load_element(matrix.data, matrix.dtype, index);
  } else {
    return static_cast<const uint4*>(matrix.data)[index / kCols];
  }
}

/// Adds up `kCols` columns of a token's outputs.
template <int kCols>
NYBBLE_DEVICE void combine(const Combining& args, std::int64_t token, std::int64_t col) {
  constexpr int kAtOnce = 8;  // Loads, so that their latencies overlap.
  const MatrixView& outputs = args.outputs;
  float sums[kCols] = {};
#pragma unroll 1
  for (int first = 0; first < args.top_k; first += kAtOnce) {
    int positions[kAtOnce];
    float weights[kAtOnce];
    Columns<kCols> loaded[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      positions[i] = first + i < args.top_k ? args.positions[(token * args.top_k) + first + i] : -1;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (positions[i] >= 0) loaded[i] = load_columns<kCols>(outputs, positions[i], col);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      weights[i] = FloatRow(args.weights, token).at(min(first + i, args.top_k - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (positions[i] < 0) continue;
      float values[kCols];
      if constexpr (kCols == 1) {
        values[0] = loaded[i];
      } else {
        widen(loaded[i], outputs.dtype, values);
      }
#pragma unroll
      for (int j = 0; j < kCols; ++j) sums[j] = fmaf(weights[i], values[j], sums[j]);
    }
  }
  const std::int64_t index = (token * args.y.stride) + col;
  if constexpr (kCols == 1) {
    store_element(args.y.data, args.y.dtype, index, sums[0]);
  } else {
    static_cast<uint4*>(args.y.data)[index / kCols] = narrow(sums, args.y.dtype);
  }
}

__global__ __launch_bounds__(kElementwiseThreads) void combining_kernel(
    const __grid_constant__ Combining args) {
  release_next_kernel();
  if (thread_index() == 0) {
    prefetch_line(args.positions + (std::int64_t{blockIdx.y} * args.top_k));
    prefetch_line(FloatRow(args.weights, blockIdx.y).data);
  }
  touch(args);
  await_previous_kernel();
  const std::int64_t col = grid_thread() * args.thread_cols;
  if (col >= args.y.cols) return;
  for (std::int64_t token = blockIdx.y; token < args.y.rows; token += gridDim.y) {
    if (args.thread_cols == 1) {
      combine<1>(args, token, col);
    } else {
      combine<Combining::kVectorCols>(args, token, col);
    }
  }
}

}  // namespace

const void* tabulating_entry() { return entry_of(&tabulating_kernel); }
const void* clearing_entry() { return entry_of(&clearing_kernel); }
const void* sorting_entry() { return entry_of(&sorting_kernel); }
const void* combining_entry() { return entry_of(&combining_kernel); }

}  // namespace nybble::cuda
