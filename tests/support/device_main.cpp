#include <gtest/gtest.h>

#include <iostream>

#include "nybble/error.hpp"
#include "support/environment.hpp"

int main(int argc, char** argv) {
  using nybble::test::setting;
  using nybble::test::test_device;
  constexpr int kSkipped = 77;  // As CMakeLists.txt tells ctest.

  testing::InitGoogleTest(&argc, argv);
  try {
    const nybble::DeviceInfo info = nybble::device_info(test_device());
    std::cout << "Testing " << info.device.name() << ", " << info.model << ", path " << info.path
              << '\n';
  } catch (const nybble::Error& error) {
    const nybble::DeviceKind kind = test_device().kind;
    const char* demand =
        kind == nybble::DeviceKind::xe ? "NYBBLE_REQUIRE_XE" : "NYBBLE_REQUIRE_GPU";
    const bool skip = error.kind() == nybble::ErrorKind::no_device &&
                      (kind == nybble::DeviceKind::cpu || setting(demand).empty());
    std::cout << (skip ? "Skipped: " : "Failed: ") << error.what() << '\n';
    return skip ? kSkipped : 1;
  }
  return RUN_ALL_TESTS();
}
