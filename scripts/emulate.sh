#!/usr/bin/env bash
# Runs the CPU's tests under QEMU, as old x86-64 processors and cross-compiled for Arm. Each must
# choose the path that it can run, and meet no instruction that it lacks. `make test-emulated`
# installs the tools and calls this.
#   emulate.sh FOLDER JOBS    FOLDER holds a build for x86-64, with its tests
set -euo pipefail
cd "$(dirname "$0")/.."
native=$1
jobs=$2

# Only the kernels are optimized, which is enough to test them and compiles soonest.
cmake -S . -B build-arm -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DFETCHCONTENT_SOURCE_DIR_GTEST=/usr/src/googletest \
  -DNYBBLE_CUDA=OFF -DNYBBLE_XE=OFF -DNYBBLE_BUILD_CLI=OFF -DNYBBLE_WERROR=ON > /dev/null
cmake --build build-arm -j "$jobs" --target cpu_test

x86="$native/bin/cpu_test"
arm='-L /usr/aarch64-linux-gnu build-arm/bin/cpu_test'
export OMP_NUM_THREADS=1 GTEST_BRIEF=1 GTEST_FILTER='-Large.*'
xargs -L 1 -P "$jobs" env << END
NYBBLE_TEST_DEFAULT_PATH=avx2 qemu-x86_64 -cpu Haswell,check=off $x86
NYBBLE_TEST_DEFAULT_PATH=generic qemu-x86_64 -cpu qemu64,-sse3 $x86
NYBBLE_TEST_DEFAULT_PATH=neon qemu-aarch64 -cpu cortex-a53 $arm
NYBBLE_TEST_DEFAULT_PATH=dotprod qemu-aarch64 -cpu neoverse-n1 $arm
NYBBLE_TEST_DEFAULT_PATH=i8mm qemu-aarch64 -cpu max,pauth=off,sve=off $arm
END
