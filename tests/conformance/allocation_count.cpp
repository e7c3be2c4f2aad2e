#include "conformance/allocation_count.hpp"

#include <atomic>
#include <cstdlib>
#include <new>

#include "support/environment.hpp"

namespace {

std::atomic<std::int64_t> allocations = 0;
std::atomic<std::int64_t> doomed = 0;

}  // namespace

std::int64_t nybble::test::allocation_count() {
  static const bool driver_allocates =
      test_device().kind == DeviceKind::xe && !device_info(test_device()).model.ends_with("model");
  return driver_allocates ? 0 : allocations.load();
}

void nybble::test::refuse_allocation(std::int64_t number) { doomed = number; }

// NOLINTBEGIN(*-no-malloc, readability-inconsistent-declaration-parameter-name)
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return ++allocations == doomed ? nullptr : std::malloc(size);
}

void* operator new(std::size_t size) {
  void* memory = operator new(size, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }
// NOLINTEND(*-no-malloc, readability-inconsistent-declaration-parameter-name)
