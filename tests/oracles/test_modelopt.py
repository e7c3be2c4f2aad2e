"""Models exported, and weights decoded, by NVIDIA's Model Optimizer."""

import pytest
import torch
from checks import check, check_logits, gaussian, projections, tiny_llama

import nybble


@pytest.fixture(scope="module")
def modelopt():
    # One of its functions is decorated with torch.jit.script, which torch no longer has.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        import modelopt.torch.export
        import modelopt.torch.quantization
    return modelopt.torch


def export(modelopt, folder, recipe):
    model = modelopt.quantization.quantize(
        tiny_llama(), getattr(modelopt.quantization, recipe), lambda m: m(torch.arange(8)[None])
    )
    modelopt.export.export_hf_checkpoint(model, export_dir=folder)
    check_logits(folder, model)
    return projections(model), nybble.load(folder)


def decode_nvfp4(modelopt, shape, codes, scales, global_scale):
    tensor = modelopt.quantization.qtensor.NVFP4QTensor(shape, torch.float32, codes)
    return tensor.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})


def test_nvfp4_model(modelopt, tmp_path):
    modules, loaded = export(modelopt, tmp_path, "NVFP4_DEFAULT_CFG")
    assert set(loaded) == set(modules)
    for name, m in modules.items():
        q = loaded[name]
        # It rounds the product of the two scales first.
        check(
            q, decode_nvfp4(modelopt, q.shape, m.weight, m.weight_scale, m.weight_scale_2), 2**-22
        )


@pytest.mark.parametrize("recipe", ["FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG"])
def test_fp8_model(modelopt, tmp_path, recipe):
    modules, loaded = export(modelopt, tmp_path, recipe)
    for name, m in modules.items():
        tensor = modelopt.quantization.qtensor.FP8QTensor(m.weight.shape, torch.float32, m.weight)
        check(loaded[name], tensor.dequantize(scale=m.weight_scale.reshape(-1, 1)))


def test_nvfp4_quantizer(modelopt):
    w = gaussian(64, 256)
    tensor, scales, global_scale = modelopt.quantization.qtensor.NVFP4QTensor.quantize(w, 16)
    expected = tensor.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})
    check(nybble.quantize(w, "nvfp4"), expected, 2**-22)


def test_mxfp4_quantizer_without_clipping(modelopt):
    w = gaussian(64, 256)
    tensor, scales = modelopt.quantization.qtensor.MXFP4QTensor.quantize(w, 32)
    expected = tensor.dequantize(scale=scales, block_sizes={-1: 32})
    check(nybble.quantize(w, "mxfp4", scale_rule="no-clipping"), expected)
