#pragma once

#include <cstdint>

namespace nybble::test {

/// How often this program has called `operator new`, on any thread. A `Buffer` calls it too.
std::int64_t allocation_count();

}  // namespace nybble::test
