"""The Python package on an Xe device."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import nybble


@pytest.fixture(scope="module")
def q():
    if not any(device.name == "xe:0" for device in nybble.devices()):
        (pytest.fail if os.environ.get("NYBBLE_REQUIRE_XE") else pytest.skip)("no Xe device")
    return nybble.random_matrix("int4-g32", (96, 256))


def test_arrays_are_copied_there_and_back(q):
    x = np.random.default_rng(0).standard_normal((2, 3, 256)).astype(np.float16)
    bias = np.arange(96, dtype=np.float32) / 96
    p = nybble.pack(q, "xe")
    y = nybble.matmul(nybble.copy_to(x, "xe"), p, nybble.copy_to(bias, "xe"))
    expected = x.astype(np.float64) @ q.dequantize().T + bias
    error = np.linalg.norm(nybble.copy_to(y, "cpu") - expected) / np.linalg.norm(expected)
    assert error < 6e-4


def test_a_host_array_is_refused(q):
    with pytest.raises(nybble.Error, match="x is on cpu; expected xe:0"):
        nybble.matmul(np.ones((1, 256), np.float16), nybble.pack(q, "xe"))


def test_the_page_multiplies(q):
    page = (Path(__file__).parents[2] / "docs" / "xe.md").read_text("utf-8")
    names = {"nybble": nybble, "q": q, "x": np.ones((1, 256), np.float32)}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert np.allclose(names["y"], q.dequantize().sum(1), atol=1e-3)
