#!/usr/bin/env bash
# Runs the CPU's tests under ASan and UBSan, and those with threads under TSan.
# `make test-sanitizers` installs the tools and calls this.
#   sanitize.sh JOBS CMAKE_ARGUMENT...
set -euo pipefail
cd "$(dirname "$0")/.."
jobs=$1
options=("${@:2}" -DNYBBLE_BUILD_CLI=OFF -DCMAKE_CXX_FLAGS_DEBUG=-g1)

# LLVM's OpenMP leaks when a team that it keeps for reuse has to grow, so it keeps none.
export KMP_HOT_TEAMS_MAX_LEVEL=0
symbolizer=$(command -v addr2line)
export {A,T}SAN_OPTIONS=external_symbolizer_path="$symbolizer"

# check PRESET TESTS PROGRAM...
check() {
  local folder=build-quick-$1
  cmake --preset "$1" -B "$folder" --log-level=WARNING "${options[@]}" > /dev/null
  cmake --build "$folder" -j "$jobs" --target "${@:3}"
  ctest --test-dir "$folder" --output-on-failure --no-tests=error -j "$jobs" -R "^($2)$"
}

check sanitize 'api|checkpoint|.*cpu.(generic|choice)|format|layout|threads' \
  {api,checkpoint,conformance,cpu,format,layout,threads}_test

# Archer tells TSan of OpenMP's barriers. Only accesses within the system's libraries go unchecked.
OMP_TOOL_LIBRARIES=$(clang++-22 -print-file-name=libarcher.so)
TSAN_OPTIONS+=:ignore_noninstrumented_modules=1
export OMP_TOOL_LIBRARIES GTEST_FILTER='*Threads*:*Pool*:Concurrency.*:Groups.*-*Forked*'
check sanitize-threads 'conformance.cpu.generic|threads' {conformance,threads}_test
