"""Starts ranks.py on several ranks of this machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from samples import GPTQ, gptq, save

HIDDEN, WIDTH = 96, 320


@pytest.fixture
def checkpoint(tmp_path):
    """GPTQ with act-order, and its weights as floats in the subfolder "dense"."""
    mlp = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
    shapes = {f"model.layers.0.mlp.{name}": shape for name, shape in mlp.items()}
    for expert in range(5):
        shapes |= {f"experts.{expert}.{name.removesuffix('_proj')}": s for name, s in mlp.items()}
    stored, dense = {}, {}
    for name, shape in shapes.items():
        parts, dense[name] = gptq(*shape)
        stored |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    save(tmp_path / "dense", dense, {})
    return save(tmp_path, stored, {"quantization_config": GPTQ})


def run_ranks(count, checkpoint, device):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    result = subprocess.run(
        [*torchrun, *loopback, Path(__file__).with_name("ranks.py"), checkpoint, device],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stdout.count("this rank passed")) == (0, count), result.stderr


@pytest.mark.parametrize("count", [2, 3])
def test_gloo(checkpoint, count):
    run_ranks(count, checkpoint, "cpu")


def test_cuda_with_nccl(checkpoint, cuda):
    run_ranks(1, checkpoint, "cuda")
