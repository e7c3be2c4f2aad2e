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

native=('*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh' '*.cl')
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
check 'mypy, the package' mypy --no-error-summary
# The peers are not installed here.
check 'mypy, the tools' mypy --no-error-summary --ignore-missing-imports bench scripts

cmake -S . -B build-lint -G Ninja --log-level=WARNING -DNYBBLE_CUDA=ON -DNYBBLE_XE=ON \
  -DCMAKE_CUDA_ARCHITECTURES=90a -DCMAKE_BUILD_TYPE=Debug -DNYBBLE_ONNXRUNTIME=ON \
  -DNYBBLE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(command -v python3)" > /dev/null
check clang-tidy each '*.c' '*.cpp' '*.cu' -- python3 scripts/tidy.py build-lint "$jobs"

exit "$status"
