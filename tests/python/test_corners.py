"""The benchmark that looks for slow corners."""

import subprocess
import sys
from pathlib import Path

import pytest

import nybble

BENCH = Path(__file__).parents[2] / "bench"
COMMAND = Path(nybble.__file__).parents[2] / "bin" / "nybble"


@pytest.fixture
def corners(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return __import__("corners")


def test_it_tells_a_slow_format_from_a_slow_shape(corners):
    def time(case):
        return (
            case.m * case.n * case.k * (2 if case.format == "nf4" else 1) * (3 if case.k % 2 else 1)
        )

    for format, k, factors in (
        ("int4", 4096, (1, 1)),
        ("nf4", 1024, (2, 1)),
        ("int4", 1025, (3, 3)),
    ):
        corner = corners.measure(time, "matmul", corners.Case(format, 9, 40960, k))
        assert (corner.factor, corner.shape_factor) == pytest.approx(factors, rel=0.1)


@pytest.mark.skipif(not COMMAND.exists(), reason="needs the command of a build tree")
def test_its_operations_run():
    operations = "groups,python,experts,quantize,dequantize,from_tensors,pack,load,start"
    flags = [
        f"--nybble={COMMAND}",
        "--device=cpu",
        "--formats=nvfp4",
        "--shapes=1",
        "--largest=.01",
    ]
    command = [sys.executable, BENCH / "corners.py", f"--operations={operations}", *flags]
    assert " of 9 cases " in subprocess.check_output(command, text=True)
