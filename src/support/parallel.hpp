#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

#include "nybble/context.hpp"
#include "support/arithmetic.hpp"

namespace nybble {

/// The most tasks that the context runs at once.
int concurrency(const Context& context);

/// `ThreadPool::run` on the context's pool, or on OpenMP. A single task runs on this thread.
void run_tasks(const Context& context, int count, ThreadPool::Task task, void* argument);

/// Calls `body(worker)` for each worker in [0, count). It must not throw, nor wait for another.
template <class Body>
void run_workers(const Context& context, int count, Body body) {
  run_tasks(
      context, count, [](void* argument, int worker) { (*static_cast<Body*>(argument))(worker); },
      &body);
}

/// Calls `body(begin, end)` on pieces of [0, count), each `grain` long but the last. Workers take
/// the next piece as they finish, and the first exception is rethrown here.
template <class Body>
void parallel_for(const Context& context, std::int64_t count, std::int64_t grain,
                  const Body& body) {
  std::atomic<std::int64_t> next = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;
  const auto workers = std::min<std::int64_t>(concurrency(context), ceil_div(count, grain));
  run_workers(context, static_cast<int>(workers), [&](int /*worker*/) {
    try {
      for (auto begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain)) {
        body(begin, std::min(begin + grain, count));
      }
    } catch (...) {
      next = count;
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

/// Calls `body(row)` for each row, in pieces that are worth a thread's while.
template <class Body>
void parallel_rows(const Context& context, std::int64_t rows, std::int64_t cols, const Body& body) {
  constexpr std::int64_t kElementsPerPiece = 1 << 16;
  const std::int64_t grain = ceil_div(kElementsPerPiece, std::max<std::int64_t>(cols, 1));
  parallel_for(context, rows, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) body(row);
  });
}

}  // namespace nybble
