"""The code of the pages that need no other package and no GPU."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from files import save_model

import nybble

ROOT = Path(__file__).parents[2]


def code_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "shape"),
    [("README.md", (8, 4096)), ("docs/scaled.md", (16, 1024)), ("docs/groups.md", (3, 512))],
)
def test_a_page_computes_y(page, shape):
    names = {}
    for code in code_in(page):
        exec(code, names)
    assert names["y"].shape == shape
    assert np.isfinite(names["y"]).all()
    assert names["y"].any()


def test_the_page_of_formats():
    q = nybble.random_matrix("int4-g128", (8, 1152))
    names = {
        "nybble": nybble,
        "w": q.dequantize(),
        "qweight": np.zeros((144, 32), np.int32),
        "qzeros": np.zeros((9, 4), np.int32),
        "scales": np.ones((9, 32), np.float16),
        "g_idx": np.arange(1152) // 128,
        "weight": np.zeros((8, 576), np.uint8),
        "weight_scale": np.ones((8, 72), np.uint8),
        "weight_scale_2": 1.0,
        **dict.fromkeys(("k", "v", "gate", "up"), q),
    }
    for code in code_in("docs/formats.md"):
        if "cuda_tensors" not in code:
            names["q"] = q
            exec(code, names)
    shapes = [names[name].shape for name in ("shard", "qkv", "gate_up")]
    assert shapes == [(8, 576), (24, 1152), (16, 1152)]


def test_the_pages_that_load_a_model(tmp_path):
    layer = "model.layers.0.mlp.down_proj"
    tensors = {
        f"{layer}.weight": np.ones((8, 2304), ml_dtypes.float8_e4m3fn),
        f"{layer}.weight_scale": np.array(2, np.float32),
        "lm_head.weight": np.ones((4, 8), np.float32),
        "model.norm.weight": np.ones(8, np.float32),
    }
    save_model(tmp_path, "fp8", tensors)
    ones = np.ones((4, 128), np.float32)
    names = {"w": ones, "x": ones, "bias": np.ones(4, np.float32), "name": layer}
    for code in code_in("docs/python.md") + code_in("docs/checkpoints.md"):
        code = re.sub('"(Qwen3-8B-AWQ|path/to/model)"', lambda _: repr(str(tmp_path)), code)
        exec(code.replace('"cuda"', "nybble.best_device()"), names)
    assert np.allclose(names["y"], 129, 0.1)
    assert names["packed"][layer].shape == names["q"].shape == (8, 2304)
