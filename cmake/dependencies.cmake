# Third-party libraries. `FetchContent_MakeAvailable(name)` takes the system's package if there is
# one, and otherwise downloads the release pinned here.

include(FetchContent)

FetchContent_Declare(nlohmann_json
  URL https://github.com/nlohmann/json/archive/v3.12.0.tar.gz
  URL_HASH SHA256=4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187
  FIND_PACKAGE_ARGS 3.10)

FetchContent_Declare(CLI11
  URL https://github.com/CLIUtils/CLI11/archive/v2.7.2.tar.gz
  URL_HASH SHA256=46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da
  FIND_PACKAGE_ARGS 2.1)

set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest
  URL https://github.com/google/googletest/archive/refs/tags/v1.18.0.tar.gz
  URL_HASH SHA256=6e3191c1455468b3fc35a417fb565c1c5071aee1b7e7f85e30cf48a98d37d8b5
  FIND_PACKAGE_ARGS CONFIG)
