"""Models compressed, saved and decompressed by compressed-tensors."""

import pytest
import torch
from checks import check, check_logits, projections, tiny_llama
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)

import nybble

# It decodes NVFP4 to bf16.
BF16_ROUNDING = 2**-8


def integers(targets=("Linear",), **weights):
    return QuantizationScheme(targets=list(targets), weights=QuantizationArgs(**weights))


def choose_terms(module):
    """Any scales and zero points serve, and random ones show up a wrong index."""
    weights = module.quantization_scheme.weights
    largest = {4: 6, 6: 7.5, 8: 448} if weights.type == "float" else {}
    scales = (1 + torch.rand(module.weight_scale.shape)) * 0.04
    scales /= largest.get(weights.num_bits, 2 ** (weights.num_bits - 1))
    if weights.scale_dtype == torch.uint8:
        scales = 2 ** scales.log2().round()
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = 1000 * (1 + torch.rand(1))
        scales = (scales * module.weight_global_scale).to(torch.float8_e4m3fn).float()
    module.weight_scale.data = scales
    if not weights.symmetric:
        half = 2 ** (weights.num_bits - 1)
        module.weight_zero_point.data.random_(-half, half)


def compare(folder, *schemes):
    model = tiny_llama()
    groups = {f"group_{i}": scheme for i, scheme in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in projections(model).values():
        choose_terms(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="50KB")
    compressor.update_config(folder)
    compressor.decompress_model(model)

    loaded = nybble.load(folder)
    assert set(loaded) == set(projections(model))
    for name, module in projections(model).items():
        q = loaded[name]
        check(q, module.weight, BF16_ROUNDING if q.format == "nvfp4" else 0)
    check_logits(folder, model)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize(
    "weights",
    [
        {"group_size": 32, "symmetric": False},
        {"group_size": 128},
        {"strategy": "channel", "symmetric": False},
    ],
)
def test_packed_integers(tmp_path, bits, weights):
    compare(tmp_path, integers(num_bits=bits, **weights))


@pytest.mark.parametrize(
    "preset",
    [
        "NVFP4A16",
        "MXFP4A16",
        "MXFP6A16",
        "MXFP8A16",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "W8A8",
        "W4AFP8",
    ],
)
def test_presets(tmp_path, preset):
    compare(tmp_path, preset_name_to_scheme(preset, ["Linear"]))


def test_mixed_precision(tmp_path):
    compare(
        tmp_path,
        preset_name_to_scheme("FP8_BLOCK", ["re:.*q_proj"]),
        preset_name_to_scheme("FP8_DYNAMIC", ["re:.*k_proj"]),
        preset_name_to_scheme("NVFP4A16", ["re:.*v_proj"]),
        integers(["re:.*o_proj"], num_bits=8, strategy="tensor"),
        integers(["re:.*(up|gate)_proj"], num_bits=4, group_size=64),
        integers(["re:.*down_proj"], num_bits=4, group_size=32, symmetric=False),
    )
