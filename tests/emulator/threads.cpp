#include "emulator/threads.hpp"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <csetjmp>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <print>
#include <utility>
#include <vector>

#include "emulator/memory.hpp"

namespace nybble::emulator {
namespace {

constexpr std::size_t kStackBytes = 64 << 10;
constexpr int kBarriers = 16;
constexpr std::size_t kCopiesOfAStage = 8192;

struct Copy {
  std::span<std::byte> to;
  std::span<const std::byte> from;
  int group;

  void land() const { std::fill(std::ranges::copy(from, to.begin()).out, to.end(), std::byte{0}); }
};

struct Thread {
  std::jmp_buf context;
  Thread* next = nullptr;  ///< In the one queue that it is in.
  uint3 index{};
  int rank = 0;  ///< In the block.
  unsigned mask = 0;
  WarpOperation operation = nullptr;
  void* operands = nullptr;
  int votes = 0;
  int open_group = 0;
  std::vector<Copy> copies;
  FencedPages stack{kStackBytes};
};

class Queue {
 public:
  [[nodiscard]] bool empty() const { return first_ == nullptr; }
  Thread& pop() { return *std::exchange(first_, first_->next); }
  void push_front(Thread& thread) {
    if (empty()) last_ = &thread;
    thread.next = std::exchange(first_, &thread);
  }
  void push_back(Thread& thread) {
    (empty() ? first_ : last_->next) = &thread;
    last_ = &thread;
    thread.next = nullptr;
  }

 private:
  Thread* first_ = nullptr;
  Thread* last_ = nullptr;
};

struct Warp {
  unsigned alive = 0;
  unsigned waiting = 0;
};

struct Barrier {
  int expected = 0;
  int arrived = 0;
  int votes = 0;
  Queue waiting;
};

struct Phases {
  std::uint32_t address = 0;
  int arrivals = 0;
  int missing_arrivals = 0;
  int missing_bytes = 0;
  int parity = 0;
  std::vector<Copy> copies;
  Queue waiting;

  void start(int next_parity) {
    missing_arrivals = arrivals;
    missing_bytes = 0;
    parity = next_parity;
    copies.clear();
    waiting = {};
  }
};

struct Block {
  int alive = 0;
  std::array<Warp, 32> warps{};
  std::array<Barrier, kBarriers> barriers{};
  std::size_t mbarriers = 0;
  std::span<std::byte> shared;
};

// The runtime lets one launch in at a time.
const Kernel* running_kernel;
void* const* running_parameters;
bool backwards;
Block block;
std::array<Phases, 32> mbarriers;  // They keep their memory, as tests count allocations.
std::vector<std::unique_ptr<Thread>> pool;
Queue ready;
Thread* current;
std::jmp_buf launcher;

// swapcontext makes a system call, so it only starts fibers.
// NOLINTBEGIN(modernize-avoid-setjmp-longjmp)

/// Goes on with the first thread that is ready, or without one in the launcher.
[[noreturn]] void resume_next() {
  if (ready.empty()) _longjmp(launcher, 1);
  current = &ready.pop();
  threadIdx = current->index;
  _longjmp(current->context, 1);
}

void suspend() {
  if (_setjmp(current->context) == 0) resume_next();
}

void run_ready_threads() {
  if (_setjmp(launcher) == 0) resume_next();
}

// NOLINTEND(modernize-avoid-setjmp-longjmp)

/// Does what `asking` waits for, if all its lanes are there, and puts them first in the queue.
void try_warp_operation(const Thread& asking) {
  Warp& warp = block.warps[asking.rank / kWarpSize];
  const unsigned members = asking.mask & warp.alive;
  if ((warp.waiting & members) != members) return;
  const auto* lanes = &pool[asking.rank / kWarpSize * kWarpSize];
  std::array<void*, kWarpSize> operands{};
  for (unsigned rest = members; rest != 0; rest &= rest - 1) {
    const Thread& member = *lanes[std::countr_zero(rest)];
    if (member.mask != asking.mask) return;
    if (member.operation != asking.operation) fault("a warp's lanes are at different instructions");
    operands[std::countr_zero(rest)] = member.operands;
  }
  asking.operation(operands.data());
  warp.waiting &= ~members;
  for (int i = 0; i < kWarpSize; ++i) {
    const int member = backwards ? i : kWarpSize - 1 - i;
    if ((members >> member & 1) != 0) ready.push_front(*lanes[member]);
  }
}

void try_barrier(Barrier& barrier) {
  if (barrier.arrived < (barrier.expected == kEveryThread ? block.alive : barrier.expected)) return;
  while (!barrier.waiting.empty()) {
    Thread& thread = barrier.waiting.pop();
    thread.votes = barrier.votes;
    ready.push_back(thread);
  }
  barrier = {};
}

Barrier& count_arrival(int index, int threads) {
  if (index < 0 || index >= kBarriers || threads % kWarpSize != 0)
    fault("there is no barrier %d for %d threads", index, threads);
  Barrier& barrier = block.barriers[index];
  if (barrier.arrived++ != 0 && barrier.expected != threads)
    fault("barrier %d expects both %d and %d threads", index, barrier.expected, threads);
  barrier.expected = threads;
  return barrier;
}

Phases& phases_at(std::uint32_t barrier) {
  for (Phases& phases : std::span(mbarriers).first(block.mbarriers)) {
    if (phases.address == barrier) return phases;
  }
  fault("the mbarrier at %u was never initialized", barrier);
}

void try_phase(Phases& phases) {
  if (phases.missing_arrivals != 0 || phases.missing_bytes != 0) return;
  for (const Copy& copy : phases.copies) copy.land();
  while (!phases.waiting.empty()) ready.push_back(phases.waiting.pop());
  phases.start(phases.parity ^ 1);
}

/// Nobody waits for a thread that has exited.
void exit_thread() {
  --block.alive;
  try_barrier(block.barriers[0]);
  Warp& warp = block.warps[current->rank / kWarpSize];
  warp.alive &= ~(1U << lane());
  for (int i = 0; i < kWarpSize && warp.waiting != 0; ++i) {
    if ((warp.waiting >> i & 1) != 0) try_warp_operation(*pool[current->rank - lane() + i]);
  }
}

void fiber_main() {
  for (;;) {
    suspend();
    running_kernel->call(running_kernel->function, running_parameters);
    exit_thread();
  }
}

void add_fiber() {
  current = pool.emplace_back(std::make_unique<Thread>()).get();
  current->rank = static_cast<int>(pool.size()) - 1;
  ucontext_t start;
  getcontext(&start);
  // Stacks that all start alike within a page would share a few sets of the cache.
  const std::span stack = current->stack.last(kStackBytes);
  start.uc_stack = {stack.data(), 0, stack.size() - (pool.size() % kWarpSize * 128)};
  makecontext(&start, fiber_main, 0);
  if (_setjmp(launcher) == 0) setcontext(&start);  // NOLINT(modernize-avoid-setjmp-longjmp)
}

std::uint64_t volume(dim3 size) { return std::uint64_t{size.x} * size.y * size.z; }

uint3 position(std::uint64_t rank, dim3 size) {
  return {static_cast<unsigned>(rank % size.x), static_cast<unsigned>(rank / size.x % size.y),
          static_cast<unsigned>(rank / size.x / size.y)};
}

void run_block(std::span<std::byte> shared) {
  const int count = static_cast<int>(volume(blockDim));
  block = {.alive = count, .shared = shared};
  std::ranges::fill(shared, kPoison);
  for (int i = 0; i < count; ++i) {
    Thread& thread = *pool[backwards ? count - 1 - i : i];
    thread.copies.clear();
    block.warps[thread.rank / kWarpSize].alive |= 1U << (thread.rank % kWarpSize);
    ready.push_back(thread);
  }
  run_ready_threads();
  if (block.alive != 0) fault("deadlock: %d threads wait for each other", block.alive);
}

}  // namespace

void run_grid(const Grid& grid, const Kernel& kernel, void* const* parameters) {
  static const FencedPages kShared(256 << 10);
  while (pool.size() < volume(grid.threads)) add_fiber();
  running_kernel = &kernel;
  running_parameters = parameters;
  backwards = !backwards;
  gridDim = grid.blocks;
  blockDim = grid.threads;
  for (std::size_t i = 0; i < volume(blockDim); ++i) pool[i]->index = position(i, blockDim);
  const std::uint64_t count = volume(gridDim);
  for (std::uint64_t i = 0; i < count; ++i) {
    blockIdx = position(backwards ? count - 1 - i : i, gridDim);
    run_block(kShared.last(grid.shared_bytes, 16));
  }
}

void fault(const char* format, ...) {  // NOLINT(modernize-avoid-variadic-functions)
  std::print(stderr, "Fault in block ({}, {}, {}), thread {}: ", blockIdx.x, blockIdx.y, blockIdx.z,
             threadIdx.x);
  std::va_list values;
  va_start(values, format);
  std::vfprintf(stderr, format, values);
  va_end(values);
  std::fputc('\n', stderr);
  std::abort();
}

int lane() { return current->rank % kWarpSize; }
std::span<std::byte> shared_memory() { return block.shared; }

void join_warp(unsigned mask, WarpOperation operation, void* operands) {
  if ((mask >> lane() & 1) == 0) fault("the mask %08x leaves out the lane itself", mask);
  current->mask = mask;
  current->operation = operation;
  current->operands = operands;
  block.warps[current->rank / kWarpSize].waiting |= 1U << lane();
  try_warp_operation(*current);
  suspend();
}

void arrive_at_barrier(int barrier, int threads) { try_barrier(count_arrival(barrier, threads)); }

int wait_at_barrier(int barrier, int threads, bool vote) {
  Barrier& state = count_arrival(barrier, threads);
  state.votes += vote ? 1 : 0;
  state.waiting.push_back(*current);
  try_barrier(state);
  suspend();
  return current->votes;
}

void yield() {
  ready.push_back(*current);
  suspend();
}

void start_copy(std::span<std::byte> to, std::span<const std::byte> from) {
  std::ranges::fill(to, kPoison);
  current->copies.push_back({to, from, current->open_group});
}

void commit_copies() { ++current->open_group; }

void finish_copies(int pending_groups) {
  std::vector<Copy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current->open_group - pending_groups; ++copy)
    copy->land();
  copies.erase(copies.begin(), copy);
}

void initialize_phases(std::uint32_t barrier, int arrivals) {
  if (barrier % 8 != 0) fault("misaligned mbarrier at %u", barrier);
  Phases& phases = mbarriers.at(block.mbarriers++);
  phases.address = barrier;
  phases.arrivals = arrivals;
  phases.copies.reserve(kCopiesOfAStage);
  phases.start(0);
}

void arrive_in_phase(std::uint32_t barrier, int expected_bytes) {
  Phases& phases = phases_at(barrier);
  if (phases.missing_arrivals-- == 0) fault("the mbarrier at %u gets too many arrivals", barrier);
  phases.missing_bytes += expected_bytes;
  try_phase(phases);
}

void leave_copies_to_phase(std::uint32_t barrier, int bytes) {
  Phases& phases = phases_at(barrier);
  phases.copies.insert(phases.copies.end(), current->copies.begin(), current->copies.end());
  current->copies.clear();
  phases.missing_bytes -= bytes;
  try_phase(phases);
}

void await_phase(std::uint32_t barrier, int parity) {
  for (Phases& phases = phases_at(barrier); phases.parity == parity; suspend())
    phases.waiting.push_back(*current);
}

}  // namespace nybble::emulator
