"""Layers packed, and decoded, by GPTQModel and AutoAWQ."""

import pytest
import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from checks import check, save_layer, save_model
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import FORMAT, QuantizeConfig
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

N, K = 160, 384
# Both libraries round their decoded weights to f16.
F16_ROUNDING = 2**-11


def on_a_grid(bits, group_size, sym=False, act_order=False):
    """A linear layer whose weights are exactly scale * (code - zero), with those terms."""
    order = torch.randperm(K) if act_order else torch.arange(K)
    g_idx = order // (K if group_size == -1 else group_size)
    shape = (N, int(g_idx.max()) + 1)
    scales = (0.002 + 0.01 * torch.rand(shape)).half().float()
    zeros = torch.full(shape, 2 ** (bits - 1)) if sym else torch.randint(2**bits, shape)
    linear = torch.nn.Linear(K, N, bias=False).requires_grad_(False)
    linear.weight.copy_(scales[:, g_idx] * (torch.randint(2**bits, (N, K)) - zeros[:, g_idx]))
    return linear, scales, zeros.float(), g_idx.int()


def pack_gptq(config):
    """The tensors as GPTQModel saves them, and the weights that they stand for."""
    terms = on_a_grid(config.bits, config.group_size, config.sym, config.desc_act)
    module = TorchLinear(
        config.bits,
        config.group_size,
        config.sym,
        config.desc_act,
        K,
        N,
        pack_dtype=config.pack_dtype,
    )
    module.pack_original(*terms)
    weight = terms[0].weight
    torch.testing.assert_close(
        module.dequantize_weight().T.float(), weight, rtol=F16_ROUNDING, atol=0
    )
    if config.format == FORMAT.GPTQ:
        convert_gptq_v2_to_v1_format_module(module, config)
    return {
        name: getattr(module, name) for name in ("qweight", "qzeros", "scales", "g_idx")
    }, weight


def saved(config):
    """The config as it is written once GPTQModel has signed it."""
    config.meta_set_versionable("quantizer", ["gptqmodel:7.7.0"])
    return config.to_dict()


@pytest.mark.parametrize("layout", [FORMAT.GPTQ, FORMAT.GPTQ_V2])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("group_size", "sym", "desc_act"),
    [(128, True, False), (32, False, True), (-1, False, False), (256, False, False)],
)
def test_gptq(tmp_path, layout, bits, group_size, sym, desc_act):
    config = QuantizeConfig(
        bits=bits, group_size=group_size, sym=sym, desc_act=desc_act, format=layout
    )
    parts, weight = pack_gptq(config)
    check(save_layer(tmp_path, parts, saved(config)), weight)


@pytest.mark.parametrize("pack_dtype", [torch.int8, torch.int16])
def test_gptq_in_narrow_words(tmp_path, pack_dtype):
    config = QuantizeConfig(group_size=64, sym=False, format=FORMAT.GPTQ_V2, pack_dtype=pack_dtype)
    parts, weight = pack_gptq(config)
    check(save_layer(tmp_path, parts, saved(config)), weight)


def test_gptq_overrides(tmp_path):
    overrides = {"bits": 8, "group_size": 64, "sym": False}
    config = QuantizeConfig(bits=4, dynamic={r"+:.*\.up": overrides, r"-:.*\.skipped": {}})
    layers = {"h.down": pack_gptq(config), "h.up": pack_gptq(QuantizeConfig(**overrides))}
    tensors = {
        f"{name}.{part}": t for name, (parts, _) in layers.items() for part, t in parts.items()
    }
    model = save_model(tmp_path, tensors | {"h.skipped.weight": torch.ones(N, K)}, saved(config))
    assert model.layers["h.skipped"].kind == "float"
    for name, (_, weight) in layers.items():
        check(model[name], weight)


@pytest.mark.parametrize("group_size", [32, 128, K])
def test_awq(tmp_path, group_size):
    linear, scales, zeros, _ = on_a_grid(4, group_size)
    module = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    q = save_layer(tmp_path, module.state_dict(), config)
    check(q, linear.weight)
    decoded = dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, group_size)
    check(q, decoded.T, F16_ROUNDING)
