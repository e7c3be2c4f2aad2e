#include "support/os.hpp"

#include <cstdlib>

#ifndef _WIN32
#include <pthread.h>
#include <sys/mman.h>
#endif

#if defined(__linux__) && defined(__x86_64__)
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "nybble/device.hpp"
#include "support/fail.hpp"

namespace nybble::os {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

bool forked = false;

#ifndef _WIN32
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });
#endif

}  // namespace

std::shared_ptr<void> allocate(std::size_t size) {
  const bool huge = size >= kHugePage;
  const std::size_t alignment = huge ? kHugePage : Buffer::kAlignment;
  std::size_t space = size + alignment;
  // calloc leaves fresh pages untouched, so the threads that fill them also fault them in.
  void* start = space > size ? std::calloc(space, 1) : nullptr;
  if (start == nullptr) {
    fail(ErrorKind::out_of_memory, "cannot allocate ", size, " bytes of host memory");
  }
  std::shared_ptr<void> block(start, std::free);
  std::align(alignment, size, start, space);
#ifdef MADV_HUGEPAGE
  if (huge) madvise(start, size, MADV_HUGEPAGE);
#endif
  return {block, start};
}

bool is_forked_child() { return forked; }

bool enable_amx() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_arm_dotprod() {
#if defined(__linux__) && defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__APPLE__) && defined(__aarch64__)
  return true;
#else
  return false;
#endif
}

}  // namespace nybble::os
