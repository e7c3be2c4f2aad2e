"""Every code of every small float, and rounding to them, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from checks import gaussian

import nybble

ELEMENTS = {
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxfp6": ml_dtypes.float6_e3m2fn,
    "mxfp6-e2m3": ml_dtypes.float6_e2m3fn,
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "mxfp8-e5m2": ml_dtypes.float8_e5m2,
}


def assert_same(q, exact):
    with np.errstate(over="ignore"):
        expected = exact.astype(np.float32)
    actual = q.dequantize()
    np.testing.assert_array_equal(actual, expected)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def every_code_at_every_scale(element, scale_type, group):
    """Row n has the scale code n. Returns the stored codes and scales, and the exact values."""
    bits = ml_dtypes.finfo(element).bits
    codes = np.tile((np.arange(256) % 2**bits).astype(np.uint8), (256, 1))
    scales = np.arange(256).astype(np.uint8)[:, None]
    with np.errstate(invalid="ignore"):
        exact = codes.view(element).astype(float) * scales.view(scale_type).astype(float)
    stored = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    return {"codes": stored, "scales": np.tile(scales, (1, 256 // group))}, exact


@pytest.mark.parametrize("name", ELEMENTS)
def test_mx_codes(name):
    parts, exact = every_code_at_every_scale(ELEMENTS[name], ml_dtypes.float8_e8m0fnu, 32)
    assert_same(nybble.from_tensors(name, **parts), exact)


def test_nvfp4_codes():
    parts, exact = every_code_at_every_scale(ELEMENTS["mxfp4"], ml_dtypes.float8_e4m3fn, 16)
    assert_same(nybble.from_tensors("nvfp4", **parts), exact)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_scales(dtype):
    scales = np.arange(2**16).astype(np.uint16).view(dtype)[:, None]
    q = nybble.from_tensors("int8", codes=np.ones((2**16, 1), np.int8), scales=scales)
    assert_same(q, scales)


@pytest.mark.parametrize("name", ELEMENTS)
def test_mx_quantizers_follow_the_specification(name):
    element = ELEMENTS[name]
    largest = float(ml_dtypes.finfo(element).max)
    # Weights of few bits make ties common.
    w = gaussian(64, 256).bfloat16().float().numpy()
    blocks = w.reshape(-1, 32)
    exponent = np.floor(np.log2(np.abs(blocks).max(1, keepdims=True))) - np.floor(np.log2(largest))
    rounded = np.clip(blocks / 2**exponent, -largest, largest).astype(element).astype(float)
    assert_same(nybble.quantize(w, name), (rounded * 2**exponent).reshape(w.shape))


@pytest.mark.parametrize(("name", "block"), [("fp8", (1, 256)), ("fp8-block", (128, 128))])
def test_fp8_quantizers(name, block):
    w = gaussian(256, 256).numpy()
    blocks = w.reshape(256 // block[0], block[0], -1, block[1])
    scales = np.abs(blocks).max((1, 3), keepdims=True) / np.float32(448)
    rounded = (blocks / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert_same(nybble.quantize(w, name), (rounded * scales).reshape(w.shape))
