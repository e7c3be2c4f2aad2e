#pragma once

#include <thread>
#include <vector>

#include "nybble/context.hpp"

namespace nybble::test {

/// Claims any concurrency, and runs the tasks last to first on the calling thread.
class BackwardPool : public ThreadPool {
 public:
  explicit BackwardPool(int concurrency) : concurrency_(concurrency) {}

  [[nodiscard]] int concurrency() const override { return concurrency_; }
  void run(int count, Task task, void* argument) override {
    tasks_run_ += count;
    while (count > 0) task(argument, --count);
  }
  [[nodiscard]] int tasks_run() const { return tasks_run_; }

 private:
  int concurrency_;
  int tasks_run_ = 0;
};

/// Gives each task a thread of its own.
class SpawningPool : public ThreadPool {
 public:
  [[nodiscard]] int concurrency() const override { return 4; }
  void run(int count, Task task, void* argument) override {
    std::vector<std::thread> threads;
    threads.reserve(count);
    for (int index = 0; index < count; ++index) threads.emplace_back(task, argument, index);
    for (std::thread& thread : threads) thread.join();
  }
};

}  // namespace nybble::test
