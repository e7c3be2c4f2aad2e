#!/usr/bin/env bash
# Installs what this machine lacks for the named jobs: build, cuda, xe, test, blackwell, emulation,
# windows, clang, lint, python, ci.
# System packages come from apt. What the system has too old, or not at all, comes from PyPI or
# conda-forge and goes into .venv, which the Makefile puts on the PATH. With nothing lacking it uses
# neither the network nor root.
set -euo pipefail
cd "$(dirname "$0")/.."

die() {
  echo "nybble: $*" >&2
  exit 1
}

has() { command -v "$1" > /dev/null; }

has_header() { echo "#include <$1>" | "${CXX:-g++}" -x c++ -E - &> /dev/null; }

# at_least WANTED COMMAND...: whether the first version number that the command prints is that new.
at_least() {
  local found
  found=$("${@:2}" 2> /dev/null | grep -oE '[0-9]+\.[0-9]+' | sed -n 1p) || return 1
  printf '%s\n' "$1" "$found" | sort -VC
}

apt_updated=false
apt_as_root() {
  local sudo=()
  has apt-get || die "install these, then try again: ${*:2}"
  if ((EUID != 0)); then
    has sudo || die "as root, run: apt-get install ${*:2}"
    sudo=(sudo)
  fi
  # One unreachable source should not stop us: the installation says if something is missing.
  $apt_updated || "${sudo[@]}" apt-get update -qq || true
  apt_updated=true
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends "$@" \
    > /dev/null
}

apt_install() {
  (($# > 0)) || return 0
  echo "nybble: installing $*"
  apt_as_root install "$@"
}

pip_install() {
  if [[ ! -x .venv/bin/pip ]]; then
    python3 -c 'import ensurepip' 2> /dev/null || apt_install python3-venv ca-certificates
    python3 -m venv .venv
  fi
  echo "nybble: installing into .venv: $*"
  .venv/bin/pip install --quiet --disable-pip-version-check "$@"
  hash -r
}

# conda_install FOLDER PACKAGE...
conda_install() {
  [[ ! -e .venv/$1/installed ]] || return 0
  has micromamba || die "install micromamba, which fetches these from conda-forge: ${*:2}"
  echo "nybble: installing into .venv/$1: ${*:2}"
  micromamba create -q -y -p "$PWD/.venv/$1" -c conda-forge "${@:2}"
  touch ".venv/$1/installed"
}

install_arm_compiler() { conda_install arm gxx_impl_linux-aarch64=15; }

set_up_build() {
  local packages=()
  has "${CXX:-g++}" || packages+=(g++)
  has ninja || packages+=(ninja-build)
  has cmake || packages+=(cmake)
  has_header nlohmann/json.hpp || packages+=(nlohmann-json3-dev)
  has_header CLI/CLI.hpp || packages+=(libcli11-dev)
  apt_install "${packages[@]}"
  at_least 4.4 cmake --version || pip_install 'cmake>=4.4'
}

set_up_test() {
  has_header gmock/gmock.h || apt_install libgtest-dev libgmock-dev
  has python3 || apt_install python3
}

# For building and testing the Python package.
set_up_python() {
  has_header "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ||
    apt_install python3-dev
  if ! python3 -c 'import ml_dtypes, pytest' 2> /dev/null ||
    ! at_least 3.1 python3 -m nanobind --version; then
    pip_install 'nanobind>=3.1,<4' numpy ml_dtypes pytest
  fi
}

set_up_cuda() {
  # An nvcc refuses a GCC that is newer than itself.
  local nvcc=("${CUDACXX:-nvcc}" ${CUDAHOSTCXX:+-ccbin "$CUDAHOSTCXX"})
  if at_least 13.0 "${nvcc[@]}" --version && "${nvcc[@]}" -x cu -E /dev/null &> /dev/null; then
    return
  fi
  if has nvidia-smi && ! at_least 580.0 nvidia-smi --query-gpu=driver_version --format=csv; then
    die "there is a GPU but its driver is older than the 580 that CUDA 13 needs." \
      "Update the driver, or build without: make CUDA=OFF"
  fi
  pip_install 'cuda-toolkit[cccl,crt,cublas,cudart,nvcc,nvtx,nvvm]==13.5.1'
  # NVIDIA's wheels lack the two names under which nvcc and CMake look for the runtime.
  ln -sfnr .venv/lib/python3*/site-packages/nvidia/cu13 .venv/cuda
  ln -sfn lib .venv/cuda/lib64
  ln -sf libcudart.so.13 .venv/cuda/lib/libcudart.so
}

set_up_xe() { has_header CL/cl_ext.h || apt_install opencl-c-headers; }

# CUTLASS's headers, which are an oracle for tests, and the tools that list machine code.
set_up_blackwell() {
  [[ -d .venv/blackwell ]] || pip_install --target .venv/blackwell --no-deps --no-compile \
    nvidia-cutlass==4.2.0.0 nvidia-cuda-cuobjdump==13.5.76 nvidia-cuda-nvdisasm==13.5.76
}

set_up_lint() {
  local packages=()
  has git || packages+=(git)
  has shellcheck || packages+=(shellcheck)
  apt_install "${packages[@]}"
  install_arm_compiler # Arm's kernels are checked against Arm's headers.
  if ! has clang-tidy-22 || ! has clang-format-22; then
    if ! apt_install clang-format-22 clang-tidy-22 libomp-22-dev; then
      pip_install 'clang-format==22.*' 'clang-tidy==22.*'
      ln -sf clang-format .venv/bin/clang-format-22
      ln -sf clang-tidy .venv/bin/clang-tidy-22
    fi
  fi
  [[ -x .venv/bin/ruff && -x .venv/bin/mypy ]] || pip_install 'ruff==0.17.9' 'mypy==2.5.*' numpy
}

set_up_emulation() {
  has qemu-aarch64 || apt_install qemu-user
  install_arm_compiler
  [[ -d /usr/src/googletest ]] || apt_install googletest
}

set_up_windows() {
  conda_install windows gxx_impl_win-64=15
  conda_install windows-runtime --platform win-64 --no-deps libwinpthread
  has wine || apt_install wine wine64
  [[ -d /usr/src/googletest ]] || apt_install googletest
}

set_up_clang() {
  if ! has clang++-22 || [[ ! -d $(clang++-22 -print-resource-dir)/lib ]] ||
    ! CXX=clang++-22 has_header omp.h; then
    apt_install clang-22 libclang-rt-22-dev libomp-22-dev
  fi
}

set_up_ci() { has ccache || apt_install ccache; }

# `python` must come last: an earlier job may create the .venv that it then has to fill.
for job in "$@"; do "set_up_$job"; done
