#pragma once

// What the API needs of the Xe back end. It includes no OpenCL header.

#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backend/backend.hpp"

namespace nybble::xe {

/// The architectures that this build holds, and those of them that ocloc has compiled.
std::vector<std::string> built_architectures();
std::vector<std::string> precompiled_architectures();
bool has_tuned_kernels();

std::vector<int> usable_devices();
/// Throws `ErrorKind::no_device`, with the reason, if there is no such device.
const Backend& backend(int index);

/// An address that stands for a `cl_mem`, and its size.
std::pair<std::shared_ptr<void>, std::size_t> share_buffer(void* memory);

}  // namespace nybble::xe
