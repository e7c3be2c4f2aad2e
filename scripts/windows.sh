#!/usr/bin/env bash
# Cross-compiles the CPU library for Windows, and runs its tests under Wine. `make test-windows`
# installs the tools and calls this.
#   windows.sh JOBS
set -euo pipefail
cd "$(dirname "$0")/.."
jobs=$1
PATH=$PWD/.venv/windows/bin:$PATH

cmake -S . -B build-windows -G Ninja --log-level=WARNING --no-warn-unused-cli \
  --toolchain cmake/mingw-w64.cmake -DFETCHCONTENT_SOURCE_DIR_GTEST=/usr/src/googletest \
  -DNYBBLE_CUDA=OFF -DNYBBLE_XE=OFF -DNYBBLE_BUILD_CLI=OFF -DNYBBLE_WERROR=ON > /dev/null
cmake --build build-windows -j "$jobs"

cp -u .venv/windows/x86_64-w64-mingw32/lib/*.dll .venv/windows-runtime/Library/bin/*.dll \
  build-windows/bin
export WINEPREFIX=$PWD/build-windows/wine WINEDEBUG=-all
wine wineboot --init 2> /dev/null
ctest --test-dir build-windows --output-on-failure --no-tests=error -j "$jobs" --label-exclude gpu
