#include "support/parallel.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "support/fail.hpp"
#include "support/os.hpp"

namespace nybble {
namespace {

constexpr int kMaxThreads = 1024;

std::atomic<int> requested_threads = 0;

}  // namespace

void set_num_threads(int count) {
  require(count >= 0 && count <= kMaxThreads, "the thread count is ", count, "; expected 1 to ",
          kMaxThreads, ", or 0 for the default");
  requested_threads = count;
}

int num_threads() {
  const int requested = requested_threads;
  return requested != 0 ? requested : omp_get_max_threads();
}

int concurrency(const Context& context) {
  return context.pool != nullptr ? std::max(context.pool->concurrency(), 1) : num_threads();
}

void run_tasks(const Context& context, int count, ThreadPool::Task task, void* argument) {
  if (count > 1 && context.pool != nullptr) {
    context.pool->run(count, task, argument);
    return;
  }
  // OpenMP's threads do not survive a fork, and the child would wait for them for ever.
  if (count <= 1 || os::is_forked_child()) {
    for (int index = 0; index < count; ++index) task(argument, index);
    return;
  }
  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel for num_threads(num_threads()) schedule(static, 1)
  for (int index = 0; index < count; ++index) task(argument, index);
}

}  // namespace nybble
