"""Humming, vLLM's just-in-time compiled kernels, at their default settings."""

import copy
import functools
from importlib.metadata import version
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from gpu_timing import copies_for, graph_contender
from peer import CHECKED_ROWS, Case, Contender, Floats

FLOAT_FORMATS = {
    "nvfp4": {
        "dtype": "float4e2m1",
        "group_size": 16,
        "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "mxfp8": {"dtype": "float8e4m3", "group_size": 32, "scale_dtype": "float8e8m0"},
}
ROUNDING_BOUND = 0.2  # It quantizes floats itself, so the check includes that loss.


def weight_config(case: Case) -> dict[str, Any] | None:
    if int_format := case.int_format():
        return {"dtype": f"int{int_format[0]}", "group_size": int_format[1]}
    return copy.copy(FLOAT_FORMATS.get(case.b))


@functools.lru_cache(maxsize=1)
def make_layers(weight: Case) -> tuple[list[HummingLayer], Floats]:
    floats = torch.randn(weight.n, weight.k, dtype=torch.bfloat16, device="cuda") / 64
    layer = HummingLayer(
        shape_n=weight.n,
        shape_k=weight.k,
        weight_config=weight_config(weight),
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.load_from_unquantized(floats)
    layer.transform()
    copies = copies_for(sum(tensor.nbytes for tensor in layer.parameters()))
    layers = [copy.deepcopy(layer) for _ in range(copies)]
    return layers, floats[:CHECKED_ROWS].float().cpu().numpy()


def prepare(case: Case) -> Contender | None:
    if not weight_config(case):
        return None
    layers, first_rows = make_layers(case.weight())
    # The entry that it would choose itself. Left to do so, it first compiles all the others.
    table = get_heuristics_config(layers[0].humming_config)
    tuning = next(entry for above, up_to, entry in table if above < case.m <= up_to)
    calls = [functools.partial(layer, tuning_config=tuning) for layer in layers]
    return graph_contender(case, calls, first_rows, ROUNDING_BOUND, version("humming-kernels"))
