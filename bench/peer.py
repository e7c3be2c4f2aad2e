"""What the peers have in common: the case that they are given, and how they are timed."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

ROTATION_BYTES = 256 << 20
CHECKED_ROWS = 64  # Of the weight.


@dataclass(frozen=True)
class Case:
    """One point of `nybble bench`: [m,k] times [n,k] in the format `b`."""

    b: str
    precision: str
    m: int
    n: int
    k: int
    threads: int

    def weight(self) -> "Case":
        """The same for all cases that can share their weights."""
        return replace(self, precision="", m=0)

    def int_format(self) -> tuple[int, int] | None:
        """Bits and group size, if the format is symmetric integers in whole groups."""
        match = re.fullmatch(r"int([48])-g(\d+)", "int4-g32" if self.b == "q4_0" else self.b)
        if not match or self.k % int(match[2]):
            return None
        return int(match[1]), int(match[2])

    def cpu_copies(self, weight_bytes: int) -> int:
        """A peer's graph multiplies by every copy, which for many rows would take seconds.

        So there it gets fewer. They may then stay in cache, which can only favour the peer.
        """
        most_operations = 20e9
        affordable = int(most_operations / (2 * self.m * self.n * self.k))
        return max(1, min(ROTATION_BYTES // weight_bytes + 1, affordable))

    def activations(self) -> Floats:
        return np.random.default_rng(0).standard_normal((self.m, self.k), np.float32)


@dataclass(frozen=True)
class Contender:
    """A peer that is ready to be timed on one case."""

    sample: Callable[[], float]  # Microseconds a call.
    detail: str = ""


def random_int_weight(case: Case, seed: int) -> tuple[NDArray[np.uint8], Floats, Floats]:
    """Codes with the low nibble first, their [n, groups] scales, and the first rows decoded."""
    bits, group = case.int_format() or (0, 0)
    draw = np.random.default_rng(seed)
    codes = np.frombuffer(draw.bytes(case.n * case.k * bits // 8), np.uint8).reshape(case.n, -1)
    # Multiples of 2^-14 with eight bits, which f16 and bf16 both hold.
    scales = (draw.integers(64, 256, (case.n, case.k // group)) / 16384).astype(np.float32)
    first = codes[:CHECKED_ROWS]
    if bits == 4:
        first = np.stack([first & 15, first >> 4], axis=-1).reshape(-1, case.k)
    decoded = (first.astype(np.float32) - 2 ** (bits - 1)) * scales[:CHECKED_ROWS].repeat(group, 1)
    return codes, scales, decoded


def verify(y: Floats, x: Floats, first_rows: Floats, bound: float = 0.03) -> None:
    """Guards against timing a peer that was set up wrongly."""
    expected = x.astype(np.float64) @ first_rows.T
    error = np.linalg.norm(y[:, : len(first_rows)] - expected) / np.linalg.norm(expected)
    if not error <= bound:
        raise ArithmeticError(f"the peer's result is off by {error:.1e}; expected at most {bound}")


def cpu_contender(run: Callable[[], object], calls: int, detail: str = "") -> Contender:
    """Times `run`, which makes `calls` products, so that Python's own cost is spread thin."""

    def seconds() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return Contender(lambda: sorted(seconds() for _ in range(3))[1] * 1e6 / calls, detail)
