"""Times other libraries on the points of `nybble bench`, and adds them to its JSON."""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from peer import Case, Contender

Record = dict[str, Any]
Prepare = Callable[[Case], Contender | None]

CPU_PEERS = ("python", "ggml", "onnxruntime", "openvino")
GPU_PEERS = ("torch", "humming")
POINT_FLAGS = ("--formats", "--models", "--shapes", "--m", "--precision")
CPU_SAMPLES = 3  # In each round.
GPU_SAMPLES = 7


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--nybble", default=Path(__file__).parents[1] / "build/bin/nybble")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--peers", type=lambda text: text.split(","), help="default: all installed")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each gets on the CPU")
    parser.add_argument("--threads", type=int, default=0, help="default: one for each CPU")
    for flag in POINT_FLAGS:
        parser.add_argument(flag, help="as for nybble bench")
    arguments = parser.parse_args()
    known = CPU_PEERS if arguments.device == "cpu" else GPU_PEERS
    arguments.peers = arguments.peers or known
    if not set(arguments.peers) <= set(known):
        parser.error(f"--peers on {arguments.device} are {', '.join(known)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def load_peers(names: list[str]) -> dict[str, Prepare]:
    peers = {}
    for name in names:
        try:
            peers[name] = importlib.import_module(f"peer_{name}").prepare
        except ImportError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    return peers


def run_nybble(arguments: argparse.Namespace, *flags: str) -> Record:
    setting = (f"--device={arguments.device}", f"--threads={arguments.threads}", "--json")
    command = [str(arguments.nybble), "bench", *setting, *flags]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} ended with status {result.returncode}")
    report: Record = json.loads(result.stdout)
    return report


def take_turns(
    arguments: argparse.Namespace, case: Case, contenders: dict[str, Contender]
) -> tuple[Record, dict[str, list[float]]]:
    """A CPU's bandwidth drifts, so nybble, with its ceilings, and the peers run in turn."""
    flags = [f"--formats={case.b}", f"--shapes={case.n}x{case.k}", f"--m={case.m}"]
    ours = []
    theirs: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(arguments.rounds):
        report = run_nybble(arguments, *flags, f"--precision={case.precision}", "--iterations=5")
        ours.append(report["points"][0])
        for _ in range(CPU_SAMPLES):
            for name, contender in contenders.items():
                theirs[name].append(contender.sample())
    return sorted(ours, key=lambda point: point["us"])[len(ours) // 2], theirs


def print_point(point: Record) -> None:
    peers = "".join(
        f"  {name} {peer['us']:.1f} ({peer['us'] / point['us']:.2f}x)"
        for name, peer in point["peers"].items()
    )
    print(
        "{b} {precision} N={n} K={k} M={m}:  nybble {us:.1f}  limit {limit_us:.1f}".format(**point)
        + peers,
        flush=True,
    )


def main() -> None:
    arguments = parse_arguments()
    on_cpu = arguments.device == "cpu"
    peers = load_peers(arguments.peers)
    flags = [f"{flag}={value}" for flag in POINT_FLAGS if (value := vars(arguments)[flag[2:]])]
    report = run_nybble(arguments, *flags, *(["--iterations=0"] if on_cpu else []))
    del report["layers"]  # The plot sums the points itself, with the peers.

    print("Microseconds a call, and in brackets nybble's speed over the peer's.")
    for point in report["points"]:
        case = Case(**{field.name: (report | point)[field.name] for field in fields(Case)})
        contenders = {name: ready for name, prepare in peers.items() if (ready := prepare(case))}
        if on_cpu:
            ours, samples = take_turns(arguments, case, contenders)
            point |= ours | {"model": point["model"]}
        else:
            samples = {
                name: [contender.sample() for _ in range(GPU_SAMPLES)]
                for name, contender in contenders.items()
            }
        point["peers"] = {
            name: {"us": statistics.median(samples[name]), "detail": contender.detail}
            for name, contender in contenders.items()
        }
        print_point(point)
    arguments.output.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
