"""Looks for slow corners: times each operation for each format on seeded random shapes.

A case is held against its nearest ordinary one: int4-g128, or int8-g128 for wider codes, with N and
K multiples of 256 up to the usual size, or powers of two below that, and M a power of two. Where
the case has more bytes or more work, the ordinary time is scaled up to it. `shape` is the factor
that is left in the same format.
"""

import argparse
import functools
import importlib.util
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import nybble
from operations import Case, Operations
from sources import GGUF_BLOCKS, sources

PRODUCTS = ("matmul", "fast", "groups", "python", "torch", "experts")
OTHERS = ("quantize", "dequantize", "from_tensors", "pack", "load", "start")
FORMATS = (
    *(f"int{bits}-g128" for bits in (2, 3, 4, 5, 6, 8)),
    *("int4", "int4-g16", "int4-g32", "int4-g128-zp", "int8", "nf4", "nf4-dq", "table4", "nvfp4"),
    *("mxfp4", "mxfp6", "mxfp6-e2m3", "mxfp8", "mxfp8-e5m2", "fp8", "fp8-block", *GGUF_BLOCKS),
)
USUAL_WEIGHTS = 4096 * 4096
MOST_ROWS = 5120
SLOW = 1.5
RETRIES = 2


class Corner(NamedTuple):
    factor: float
    shape_factor: float
    operation: str
    case: Case
    microseconds: float

    def __str__(self) -> str:
        format, m, n, k = self.case
        return (
            f"{self.factor:6.2f} {self.shape_factor:6.2f}  {self.operation:12} {format:14} "
            f"{m:5} {n:6} {k:6} {self.microseconds:11.1f}"
        )


def draw_case(draw: random.Random, operation: str, format: str, largest: float) -> Case:
    """Most cases are small, since they are cheap and have the most ways to be odd."""
    weights = largest * USUAL_WEIGHTS * draw.random() ** 6
    aspect = 4 ** draw.uniform(-1, 1)
    n, k = (math.ceil(math.sqrt(weights) * factor) for factor in (aspect, 1 / aspect))
    if operation in ("from_tensors", "load"):  # Files hold whole words and whole blocks.
        n, k = 32 * math.ceil(n / 32), 256 * math.ceil(k / 256)
    most_rows = min(MOST_ROWS, 16 * largest * USUAL_WEIGHTS / (n * k))
    return Case(
        format, math.ceil(most_rows ** draw.random() - 0.5) if operation in PRODUCTS else 1, n, k
    )


def round_size(size: float) -> int:
    step = min(256, max(32, 1 << round(math.log2(size))))
    return step * max(1, round(size / step))


def ordinary_shape(case: Case) -> Case:
    shrink = min(1, math.sqrt(USUAL_WEIGHTS / (case.n * case.k)))
    n, k = round_size(case.n * shrink), round_size(case.k * shrink)
    return Case(case.format, 2 ** round(math.log2(case.m)), n, k)


@functools.cache
def bytes_of(operation: str, format: str) -> int:
    if operation == "from_tensors":
        q = nybble.from_tensors(format.split()[0], **sources(256, 256)[format]())
    else:
        q = nybble.random_matrix(format, (256, 256))
    return int(q.nbytes)


def measure(time: Callable[[Case], float], operation: str, case: Case) -> Corner:
    """What seems slow is timed again, as the least time is the one least disturbed."""
    narrow, wide = ("gptq", "int8") if operation == "from_tensors" else ("int4-g128", "int8-g128")
    size = bytes_of(operation, case.format)
    common = narrow if size < 1.5 * bytes_of(operation, narrow) else wide
    round_case = ordinary_shape(case)
    ordinary = round_case._replace(format=common)
    more_work = max(1, math.prod(case[1:]) / math.prod(ordinary[1:]))
    more_bytes = max(1, size / bytes_of(operation, common))

    least = dict.fromkeys((case, round_case, ordinary), math.inf)
    for _ in range(1 + RETRIES):
        least = {each: min(so_far, time(each)) for each, so_far in least.items()}
        shape_factor = least[case] / (least[round_case] * more_work)
        factor = least[case] / (least[ordinary] * more_work * more_bytes)
        if factor <= SLOW:
            break
    return Corner(factor, shape_factor, operation, case, least[case])


def formats_for(operation: str, wanted: list[str] | None) -> list[str]:
    if operation == "from_tensors":
        return [name for name in sources(0, 0) if not wanted or name.split()[0] in wanted]
    return wanted or list(FORMATS)


def parse_arguments() -> argparse.Namespace:
    def names(text: str) -> list[str]:
        return text.split(",")

    has_torch = importlib.util.find_spec("torch") is not None
    operations = [name for name in (*PRODUCTS, *OTHERS) if has_torch or name != "torch"]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--nybble", type=Path, default=Path(__file__).parents[1] / "build/bin/nybble"
    )
    parser.add_argument("--device", default=nybble.best_device())
    parser.add_argument("--operations", type=names, default=operations, help=", ".join(operations))
    parser.add_argument("--formats", type=names, help="or conventions; default: all")
    parser.add_argument("--shapes", type=int, default=3, help="for each operation and format")
    parser.add_argument("--largest", type=float, default=10, help="in matrices of 4096x4096")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not set(arguments.operations) <= set(operations):
        parser.error(f"--operations here are {', '.join(operations)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    operations = Operations(arguments.nybble, arguments.device)
    headings = (
        f"factor  shape  {'operation':12} {'format':14} {'M':>5} {'N':>6} {'K':>6} {'us':>11}"
    )
    print(headings)
    corners = []
    for operation in arguments.operations:
        for format in formats_for(operation, arguments.formats):
            draw = random.Random(f"{arguments.seed} {operation} {format}")
            for _ in range(arguments.shapes):
                case = draw_case(draw, operation, format, arguments.largest)
                try:
                    corners.append(measure(getattr(operations, operation), operation, case))
                    print(corners[-1], flush=True)
                except nybble.Error as error:
                    print(f"{'refused':>13}  {operation:12} {format:14} {error}")

    slow = sorted((corner for corner in corners if corner.factor > SLOW), reverse=True)
    print(
        f"\n{len(slow)} of {len(corners)} cases take over {SLOW} times their ordinary one's time."
    )
    if slow:
        print(headings, *slow, sep="\n")


if __name__ == "__main__":
    main()
