#pragma once

#include <cstdint>
#include <thread>

namespace nybble::test {

/// How often this program has called `operator new`, on any thread. A `Buffer` calls it too.
/// So does Intel's GPU driver, for each command: Xe's calls are counted only on the CPU's runtime.
std::int64_t allocation_count();
/// Makes the call of `operator new` that takes the count to `number` fail.
void refuse_allocation(std::int64_t number);

/// What `call` allocates on a new thread, which has no scratch memory left from an earlier call.
template <class Call>
std::int64_t allocations_of(const Call& call) {
  std::int64_t count = 0;
  std::thread([&] {
    const std::int64_t before = allocation_count();
    call();
    count = allocation_count() - before;
  }).join();
  return count;
}

}  // namespace nybble::test
