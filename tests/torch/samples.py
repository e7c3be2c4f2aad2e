"""Weights in other libraries' conventions, written without nybble, and what they stand for."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

ROOT = Path(__file__).parents[2]
BOUNDS = {torch.float32: 1e-5, torch.float16: 6e-4, torch.bfloat16: 4e-3}
GROUP = 32
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}


def error(found, expected):
    assert found.shape == expected.shape
    found, expected = (t.detach().cpu().double() for t in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def dense(q):
    return torch.from_numpy(q.dequantize()).double()


def code_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def words(nibbles, order=range(8)):
    """Each run of eight along the last axis as an int32, with run[order[i]] in nibble i."""
    runs = nibbles.reshape(*nibbles.shape[:-1], -1, 8)[..., list(order)]
    return (runs << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def integers(n, k, g_idx):
    codes, zeros = torch.randint(16, (n, k)), torch.randint(6, 10, (n, k // GROUP))
    scales = ((1 + torch.rand(n, k // GROUP)) / (8 * k**0.5)).half()
    return codes, zeros, scales, scales[:, g_idx].float() * (codes - zeros[:, g_idx])


def gptq(n, k, seed=0):
    """With act-order, which layers of one seed and K share."""
    g_idx = torch.randperm(k, generator=torch.Generator().manual_seed(seed)) // GROUP
    codes, zeros, scales, weight = integers(n, k, g_idx)
    parts = {"qweight": words(codes).T, "qzeros": words(zeros.T - 1), "scales": scales.T}
    return parts | {"g_idx": g_idx.int()}, weight


def awq(n, k):
    codes, zeros, scales, weight = integers(n, k, torch.arange(k) // GROUP)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    parts = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}
    return parts, weight


def mxfp4_stack(experts, n, k):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.randint(16, (experts, n, k // 32, 32))
    scales = torch.randint(122, 126, (experts, n, k // 32))
    weight = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** (scales[..., None] - 127)
    blocks = codes[..., 0::2] | codes[..., 1::2] << 4
    return {"blocks": blocks.byte(), "scales": scales.byte()}, weight.flatten(-2)


def save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def mixture(x, ids, weights, gate, up, down):
    """The expert layer with SiLU, for stacks of dense weights."""
    gate_sums, up_sums = (torch.einsum("tk,tjnk->tjn", x, w[ids]) for w in (gate, up))
    hidden = torch.nn.functional.silu(gate_sums) * up_sums
    return torch.einsum("tj,tjk,tjnk->tn", weights, hidden, down[ids])
