#pragma once

// The API speaks of addresses, and a `cl_mem` has none. So each is given a range of addresses that
// no memory can have, and within which callers and the library may add offsets as usual.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "backend/xe/opencl.hpp"

namespace nybble::xe {

/// Keeps a reference to `memory` for as long as the result lives.
std::shared_ptr<void> give_address(cl_mem memory);

struct Place {
  cl_mem memory;
  std::int64_t offset;
};

/// Where an address from `give_address` points, or nothing for any other.
std::optional<Place> place_of(const void* address);

}  // namespace nybble::xe
