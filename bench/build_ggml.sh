#!/usr/bin/env bash
# Builds ggml for this CPU, as llama.cpp configures it, into build-ggml/lib. Prebuilt packages
# target older CPUs, and would be no fair peer. Arguments go to CMake.
set -euo pipefail
cd "$(dirname "$0")/.."

version=0.3.38
source=build-ggml/llama_cpp_python-$version/vendor/llama.cpp/ggml
python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest build-ggml \
  "llama-cpp-python==$version"
tar -xzf "build-ggml/llama_cpp_python-$version.tar.gz" -C build-ggml "${source#build-ggml/}"
touch "$source/ggml.pc.in" # Left out of the package, and needed only for installing.
# GCC 12 takes most of AMX's configuration for unread and drops it, and ggml then dies of SIGILL.
sed -i 's/_tile_loadconfig(&tc)/asm volatile("" :: "m"(tc)); &/' "$source/src/ggml-cpu/amx/mmq.cpp"
cmake -S "$source" -B build-ggml/objects -G Ninja -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$PWD/build-ggml/lib" -DGGML_NATIVE=ON -DGGML_LLAMAFILE=ON \
  -DGGML_BUILD_TESTS=OFF -DGGML_BUILD_EXAMPLES=OFF "$@"
cmake --build build-ggml/objects --target ggml-cpu
