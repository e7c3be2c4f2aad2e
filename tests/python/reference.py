"""Inputs, and the float64 product that results are held against."""

import numpy as np

BOUNDS = {"float32": 1e-5, "float16": 6e-4, "bfloat16": 4e-3}


def gaussian(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def as_float64(array):
    return array.detach().double().cpu().numpy() if hasattr(array, "cpu") else array.astype(float)


def product(x, q):
    return as_float64(x) @ as_float64(q.dequantize()).T


def assert_close(y, expected, bound=BOUNDS["float32"]):
    assert tuple(y.shape) == expected.shape
    assert np.linalg.norm(as_float64(y) - expected) <= bound * np.linalg.norm(expected)
