#!/usr/bin/env bash
# Runs the CPU's tests under QEMU, as old x86-64 processors and cross-compiled for Arm. Each must
# choose the path that it can run, and meet no instruction that it lacks. `make test-emulated`
# installs the tools and calls this.
#   emulate.sh FOLDER JOBS    FOLDER holds a build for x86-64, with its tests
set -euo pipefail
cd "$(dirname "$0")/.."
native=$1
jobs=$2
target=aarch64-conda-linux-gnu
gcc=$PWD/.venv/arm/bin/$target-gcc

# Only the kernels are optimized, which is enough to test them and compiles soonest. The
# host's header-only libraries serve, but its C library must not hide Arm's.
cmake -S . -B build-arm -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_C_COMPILER="$gcc" -DCMAKE_CXX_COMPILER="${gcc%cc}++" \
  -DCMAKE_CXX_FLAGS='-idirafter /usr/include' \
  -DFETCHCONTENT_SOURCE_DIR_GTEST=/usr/src/googletest \
  -DNYBBLE_CUDA=OFF -DNYBBLE_XE=OFF -DNYBBLE_BUILD_CLI=OFF -DNYBBLE_WERROR=ON > /dev/null
cmake --build build-arm -j "$jobs" --target cpu_test

x86="$native/bin/cpu_test"
runtime=$(dirname "$("$gcc" -print-file-name=libgomp.so)")
arm="-L .venv/arm/$target/sysroot -E LD_LIBRARY_PATH=$runtime build-arm/bin/cpu_test"
export OMP_NUM_THREADS=1 GTEST_BRIEF=1 GTEST_FILTER='-Large.*'
xargs -L 1 -P "$jobs" env << END
NYBBLE_TEST_DEFAULT_PATH=avx2 qemu-x86_64 -cpu Haswell,check=off $x86
NYBBLE_TEST_DEFAULT_PATH=generic qemu-x86_64 -cpu qemu64,-sse3 $x86
NYBBLE_TEST_DEFAULT_PATH=neon qemu-aarch64 -cpu cortex-a53 $arm
NYBBLE_TEST_DEFAULT_PATH=dotprod qemu-aarch64 -cpu neoverse-n1 $arm
NYBBLE_TEST_DEFAULT_PATH=i8mm qemu-aarch64 -cpu max,pauth=off,sve=off $arm
END
