#pragma once

// All that depends on the operating system.

#include <cstddef>
#include <memory>

namespace nybble::os {

/// Zeroed memory, aligned to `Buffer::kAlignment`, on huge pages where it is large.
std::shared_ptr<void> allocate(std::size_t size);

/// True in a process that was forked after the library was loaded.
bool is_forked_child();

/// Asks the system to let this process use AMX's tile registers.
bool enable_amx();

/// True on an Arm CPU with the int8 dot product.
bool has_arm_dotprod();

}  // namespace nybble::os
