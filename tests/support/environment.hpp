#pragma once

#include <cstdlib>
#include <string>

#include "nybble/device.hpp"

namespace nybble::test {

/// The value of an environment variable, or `fallback` where it is unset or empty.
inline std::string setting(const char* name, const char* fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

/// The device under test.
inline Device test_device() { return Device::parse(setting("NYBBLE_TEST_DEVICE", "cpu")); }

}  // namespace nybble::test
