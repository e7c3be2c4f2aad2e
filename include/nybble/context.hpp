#pragma once

#include "nybble/export.h"

namespace nybble {

/// The caller's threads, lent to nybble for the length of a call.
class NYBBLE_API ThreadPool {
 public:
  using Task = void (*)(void* argument, int index);

  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  virtual ~ThreadPool() = default;

  /// How many tasks can run at once. At least 1.
  [[nodiscard]] virtual int concurrency() const = 0;

  /// Calls `task(argument, i)` once for each i in [0, count) and returns when all have ended.
  /// Tasks neither throw nor wait for each other, so any order on any threads will do.
  virtual void run(int count, Task task, void* argument) = 0;
};

/// Where a call does its work.
struct Context {
  /// A `cudaStream_t`, or on Xe an in-order `cl_command_queue`. Null is the default one.
  void* stream = nullptr;
  ThreadPool* pool = nullptr;  ///< Null uses nybble's own OpenMP threads.
};

/// Sets the number of nybble's own threads. 0 restores the default: one for each CPU that the
/// process may run on, or `OMP_NUM_THREADS`.
NYBBLE_API void set_num_threads(int count);
NYBBLE_API int num_threads();

}  // namespace nybble
