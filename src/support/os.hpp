#pragma once

// All that depends on the operating system.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

namespace nybble::os {

/// Zeroed memory, aligned to `Buffer::kAlignment`, on huge pages where it is large.
std::shared_ptr<void> allocate(std::size_t size);

/// A regular file's bytes, mapped for as long as a copy of this lives.
struct Mapping {
  std::span<const std::uint8_t> bytes;
  std::shared_ptr<const void> owner;
};
Mapping map_file(const std::filesystem::path& path);

/// Lets the system drop these mapped bytes from memory. They stay readable.
void release_pages(std::span<const std::uint8_t> mapped);

/// Returns once a file's contents would survive a loss of power.
void flush_to_disk(const std::filesystem::path& path);

/// Where programs keep this user's caches, or empty if there is no such place.
std::filesystem::path cache_folder();

/// The system's OpenCL loader, which then stays loaded, or null if there is none.
void* load_opencl();
/// A function of a loaded library, or null.
void* find_function(void* library, const char* name);

/// True in a process that was forked after the library was loaded.
bool is_forked_child();

/// Asks the system to let this process use AMX's tile registers.
bool enable_amx();

/// True on an Arm CPU with the int8 dot product.
bool has_arm_dotprod();
bool has_arm_i8mm();

}  // namespace nybble::os
