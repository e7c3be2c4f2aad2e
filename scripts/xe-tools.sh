#!/usr/bin/env bash
# Puts what `make test-xe` needs into .venv/xe, unless it is there.
#   runtime        Intel's OpenCL runtime for CPUs, under Intel's own licence
#   bin/ocloc      Intel's offline compiler, new enough to know Battlemage
#   bin/simulate   runs a program on Intel's GPU driver, with a device that executes nothing
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.venv/xe

die() {
  echo "nybble: $*" >&2
  exit 1
}

install_runtime() {
  [[ ! -e $tools/runtime/etc/OpenCL/vendors/intel-ocl-cpu.icd ]] || return 0
  # The runtime shows no device under a libstdc++ as old as Debian 12's.
  local packages=(intel-opencl-rt=2026.2 libstdcxx)
  command -v micromamba > /dev/null ||
    die "install micromamba, or make a conda environment in $tools/runtime" \
      "with these packages of conda-forge: ${packages[*]}"
  echo "nybble: installing into .venv/xe: ${packages[*]}"
  micromamba create -q -y -p "$tools/runtime" -c conda-forge "${packages[@]}"
}

# unpack MIRROR PACKAGE...: Debian 14's packages and all that they need, the C library included.
# They are not installed, and apt keeps its state in a folder of its own.
unpack() {
  local work
  echo "nybble: installing into .venv/xe: ${*:2}"
  work=$(mktemp -d)
  chmod 755 "$work"
  mkdir -p "$work"/{lists,archives}/partial "$tools/debian"
  touch "$work/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $1 forky main" \
    > "$work/sources.list"
  local apt=(apt-get -qq -o Dir::Etc::sourcelist="$work/sources.list" -o Dir::Etc::sourceparts=-
    -o Dir::State="$work" -o Dir::State::status="$work/status" -o Dir::Cache="$work")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends "${@:2}"
  for package in "$work"/archives/*.deb; do dpkg-deb -x "$package" "$tools/debian"; done
  rm -r "$work"
}

# launcher NAME: makes a script of its input, in which `launch` starts a program among those packages.
launcher() {
  rm -f "$tools/bin/$1"
  cat << 'END' > "$tools/bin/$1"
#!/bin/sh
usr=$(dirname "$0")/../debian/usr
lib=$usr/lib/x86_64-linux-gnu
launch() { exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$@"; }
END
  cat >> "$tools/bin/$1"
  chmod +x "$tools/bin/$1"
}

install_from_debian() {
  unpack "$1" intel-ocloc libigc2-tools intel-opencl-icd ocl-icd-libopencl1 libgomp1
  launcher simulate << 'END'
# simulate DEVICE PROGRAM ARGUMENT...
export OCL_ICD_VENDORS="$lib/intel-opencl/libigdrcl.so" NEO_CACHE_PERSISTENT=0 NEOReadDebugKeys=1
export SetCommandStreamReceiver=2 UseAubStream=0 EnableNullHardware=1 EnableTimestampWaitForQueues=0
export HardwareInfoOverride=2x4x8 ProductFamilyOverride="$1"
shift
launch "$@"
END
  launcher ocloc << 'END'
launch "$usr"/bin/ocloc-* "$@"
END
}

install_compiler() {
  [[ ! -x $tools/bin/ocloc ]] || return 0
  mkdir -p "$tools/bin"
  local mirror
  # shellcheck disable=SC2016 # The field is apt's.
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Component: main' \
    2> /dev/null | grep -E -m 1 '/debian(.list)?/$') || true
  if [[ -n $mirror ]]; then
    install_from_debian "$mirror"
  elif ocloc ids bmg-g21 &> /dev/null; then
    ln -sf "$(command -v ocloc)" "$tools/bin/ocloc"
  else
    die "install an ocloc that knows Battlemage"
  fi
}

[[ $HOSTTYPE == x86_64 ]] || die "Intel's tools run only on x86-64"
install_runtime
install_compiler
