#!/usr/bin/env bash
# Checks every source file, with warnings as errors. `make lint` installs the tools and calls this.
#   lint.sh JOBS       run every check
#   lint.sh --format   reformat in place
set -euo pipefail
cd "$(dirname "$0")/.."

# each PATTERN... -- COMMAND...: runs xargs with the command on the project's files that match.
each() {
  local patterns=()
  while [[ $1 != -- ]]; do
    patterns+=("$1")
    shift
  done
  git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}" | xargs -0 -r "${@:2}"
}

native=('*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh')
if [[ $1 == --format ]]; then
  each "${native[@]}" -- clang-format-22 -i
  ruff format --quiet
  exit
fi
jobs=$1
status=0
check() {
  echo "lint: $1"
  "${@:2}" || status=1
}

check clang-format each "${native[@]}" -- clang-format-22 --dry-run --Werror
check shellcheck each '*.sh' .ci/run -- shellcheck
check 'ruff format' ruff format --quiet --check
check 'ruff check' ruff check --quiet
check mypy mypy --no-error-summary

cmake -S . -B build-lint -G Ninja --log-level=WARNING -DNYBBLE_CUDA=ON \
  -DCMAKE_CUDA_ARCHITECTURES=90a -DCMAKE_BUILD_TYPE=Debug \
  -DNYBBLE_BUILD_PYTHON=ON "-DPython_EXECUTABLE=$PWD/.venv/bin/python" > /dev/null
tidy=(-n 1 -P "$jobs" clang-tidy-22 --quiet)
check 'clang-tidy, C and C++' each '*.c' '*.cpp' -- "${tidy[@]}" -p build-lint

# Clang cannot read nvcc's flags, so CUDA gets its own. The device side's pass sees host code too.
cuda=$(dirname "$(dirname "$(realpath "$(command -v nvcc)")")")
printf '%s\n' -xcuda -std=c++20 "--cuda-path=$cuda" --cuda-device-only --cuda-gpu-arch=sm_90a \
  -nocudalib -Xclang -target-sdk-version=13.0 -Wno-unknown-cuda-version \
  "-isystem$cuda/include/cccl" "-I$PWD/"{include,src,build-lint/src,cli,tests} \
  > build-lint/CMakeFiles/compile_flags.txt
check 'clang-tidy, CUDA' each '*.cu' -- "${tidy[@]}" -p build-lint/CMakeFiles

exit "$status"
