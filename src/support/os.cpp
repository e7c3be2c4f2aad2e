#include "support/os.hpp"

#include <cerrno>
#include <cstdlib>
#include <system_error>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#if defined(__linux__) && defined(__x86_64__)
#include <sys/syscall.h>
#elif defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "nybble/device.hpp"
#include "support/fail.hpp"

namespace nybble::os {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

bool forked = false;

#ifdef _WIN32

std::error_code last_error() { return {static_cast<int>(GetLastError()), std::system_category()}; }

std::shared_ptr<void> open_file(const std::filesystem::path& path, DWORD access) {
  return {CreateFileW(path.c_str(), access, FILE_SHARE_READ, nullptr, OPEN_EXISTING, 0, nullptr),
          CloseHandle};
}

std::shared_ptr<const void> map(const std::filesystem::path& path, std::size_t size) {
  const std::shared_ptr<void> section(CreateFileMappingW(open_file(path, GENERIC_READ).get(),
                                                         nullptr, PAGE_READONLY, 0, 0, nullptr),
                                      CloseHandle);
  return {MapViewOfFile(section.get(), FILE_MAP_READ, 0, 0, size), UnmapViewOfFile};
}

bool flush(const std::filesystem::path& path) {
  return FlushFileBuffers(open_file(path, GENERIC_WRITE).get()) != 0;
}

#else

[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

std::error_code last_error() { return {errno, std::generic_category()}; }

std::shared_ptr<const void> map(const std::filesystem::path& path, std::size_t size) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return nullptr;
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  if (start == MAP_FAILED) return nullptr;
  return {start, [size](void* mapped) { munmap(mapped, size); }};
}

bool flush(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const bool flushed = fsync(file) == 0;
  close(file);
  return flushed;
}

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

Mapping map_file(const std::filesystem::path& path) {
  std::error_code error;
  const std::size_t size = std::filesystem::file_size(path, error);
  if (!error && size == 0) return {};
  const std::shared_ptr<const void> owner = error ? nullptr : map(path, size);
  if (owner == nullptr) {
    fail(ErrorKind::bad_file, path.string(),
         ": cannot be read: ", (error ? error : last_error()).message());
  }
  return {{static_cast<const std::uint8_t*>(owner.get()), size}, owner};
}

void release_pages([[maybe_unused]] std::span<const std::uint8_t> mapped) {
#ifndef _WIN32
  void* start = const_cast<std::uint8_t*>(mapped.data());
  std::size_t size = mapped.size();
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  if (std::align(page, page, start, size) != nullptr) madvise(start, size, MADV_DONTNEED);
#endif
}

void flush_to_disk(const std::filesystem::path& path) {
  if (!flush(path)) {
    fail(ErrorKind::bad_file, path.string(), ": cannot be written: ", last_error().message());
  }
}

std::filesystem::path cache_folder() {
  const auto named = [](const char* variable) -> std::filesystem::path {
    const char* value = std::getenv(variable);
    return value != nullptr ? value : "";
  };
#ifdef _WIN32
  return named("LOCALAPPDATA");
#else
  if (named("XDG_CACHE_HOME").is_absolute()) return named("XDG_CACHE_HOME");
  return named("HOME").empty() ? "" : named("HOME") / ".cache";
#endif
}

#ifdef _WIN32
void* load_opencl() { return LoadLibraryExW(L"OpenCL.dll", nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32); }

void* find_function(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}
#else
void* load_opencl() { return dlopen("libOpenCL.so.1", RTLD_NOW | RTLD_LOCAL); }

void* find_function(void* library, const char* name) { return dlsym(library, name); }
#endif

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

bool has_arm_i8mm() {
#if defined(__linux__) && defined(__aarch64__)
  return has_arm_dotprod() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
#else
  return false;
#endif
}

}  // namespace nybble::os
