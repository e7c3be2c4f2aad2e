"""torchao's NVFP4 and MX tensors: read without loss, and made again bit for bit."""

import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import nybble

MX_TYPES = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6": "fp6_e3m2",
    "mxfp6-e2m3": "fp6_e2m3",
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8-e5m2": torch.float8_e5m2,
}


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def x(request):
    """Rows of very different sizes, with a block of zeros. The swizzle must pad both ways."""
    generator = torch.Generator().manual_seed(0)
    values = (
        torch.randn(150, 224, generator=generator) * 2.0 ** (torch.arange(150) % 24 - 16)[:, None]
    )
    values[3, 32:64] = 0
    return values.to(request.param)


def as_bytes(tensor):
    return tensor.view(torch.uint8).flatten()


def check(theirs, x, format, global_scale=None):
    q = nybble.from_tensors(format, theirs)
    np.testing.assert_allclose(q.dequantize(), theirs.dequantize(torch.float32), rtol=2e-7)
    number = None if global_scale is None else float(global_scale)
    ours = nybble.quantize(x, format, scale_rule="torchao", global_scale=number)
    np.testing.assert_array_equal(ours.dequantize(), q.dequantize())
    on_device = nybble.quantize_activations(
        x,
        format,
        global_scale=global_scale,
        swizzled=theirs.is_swizzled_scales,
        scale_rule="torchao",
    )
    assert torch.equal(as_bytes(on_device.scales), as_bytes(theirs.scale))
    np.testing.assert_array_equal(on_device.dequantize(), q.dequantize())
    if "fp6" not in format:  # torchao keeps each of those in a byte.
        assert torch.equal(as_bytes(on_device.codes), as_bytes(theirs.qdata))


@pytest.mark.parametrize("swizzled", [False, True])
def test_nvfp4(x, swizzled):
    check(NVFP4Tensor.to_nvfp4(x, is_swizzled_scales=swizzled), x, "nvfp4", 1.0)
    scale = per_tensor_amax_to_scale(x.abs().max())
    check(
        NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=swizzled),
        x,
        "nvfp4",
        scale,
    )
    assert nybble.quantize_activations(x, "nvfp4").global_scale == scale


@pytest.mark.parametrize("format", MX_TYPES)
@pytest.mark.parametrize("swizzled", [False, True])
def test_mx(x, format, swizzled):
    floor = ScaleCalculationMode.FLOOR
    check(MXTensor.to_mx(x, MX_TYPES[format], 32, floor, is_swizzled_scales=swizzled), x, format)
