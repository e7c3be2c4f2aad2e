"""Runs clang-tidy once on each source: tidy.py BUILD_FOLDER JOBS SOURCE...

The build's own commands do not serve as they are. Clang cannot read nvcc's flags, a file that is
compiled for twenty formats would be checked twenty times, and Arm's files are in no x86 build.
Sources that the build compiles together are also checked together, in under half the time.
"""

import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ARM_SOURCE = re.compile("neon|dotprod|i8mm")
ARM_FLAGS = (
    "--target=aarch64-conda-linux-gnu",
    "--gcc-toolchain=.venv/arm",
    "--sysroot=.venv/arm/aarch64-conda-linux-gnu/sysroot",
)


def read_commands(build: Path) -> dict[Path, list[str]]:
    """The first command of each source."""
    entries = json.loads((build / "compile_commands.json").read_text())
    return {Path(entry["file"]): shlex.split(entry["command"]) for entry in reversed(entries)}


def find_bundles(commands: dict[Path, list[str]]) -> dict[Path, Path]:
    """For each source in a unity file, that file."""
    return {
        Path(source): bundle
        for bundle in commands
        if bundle.parent.name == "Unity"
        for source in re.findall('#include "(.+)"', bundle.read_text())
    }


def portable_flags(command: list[str]) -> list[str]:
    """Definitions, include folders and the language's version."""
    joined = shlex.split(re.sub(r"-isystem[ =]", "-isystem", shlex.join(command)))
    return [flag for flag in joined if flag.startswith(("-D", "-U", "-I", "-isystem", "-std="))]


def flags_for(source: Path, commands: dict[Path, list[str]]) -> list[str]:
    """A source that this build leaves out gets the flags of its nearest neighbour."""
    nearest = max(
        (known for known in commands if known.suffix == source.suffix),
        key=lambda known: (known == source, len(set(known.parents) & set(source.parents))),
    )
    command = commands[nearest]
    if source.suffix == ".cu":
        # The device's pass sees the host's code too.
        toolkit = Path(command[0]).resolve().parents[1]
        return [
            *portable_flags(command),
            *("-xcuda", f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl", "-nocudalib"),
            *("--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-Wno-unknown-cuda-version"),
            *("-Xclang", "-target-sdk-version=13.0"),
        ]
    if ARM_SOURCE.search(source.name):
        return [*portable_flags(command), *ARM_FLAGS]
    return [*portable_flags(command), *(["-fopenmp"] if "-fopenmp" in command else [])]


def main() -> int:
    build, jobs, *names = sys.argv[1:]
    commands = read_commands(Path(build))
    bundles = find_bundles(commands)
    sources = [Path(name).resolve() for name in names]
    units = dict.fromkeys(bundles.get(source, source) for source in sources)
    # A bundled source's neighbours look for its flags under its own name.
    commands |= {source: commands[bundle] for source, bundle in bundles.items()}

    def is_clean(unit: Path) -> bool:
        flags = flags_for(unit, commands)
        result = subprocess.run(
            ["clang-tidy-22", "--quiet", unit, "--", *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        if result.returncode != 0:
            print(result.stdout, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(int(jobs)) as pool:
        return 0 if all(list(pool.map(is_clean, units))) else 1


if __name__ == "__main__":
    sys.exit(main())
