"""The host's time for an eager call of a tiny layer: python bench/decode_linear.py [DEVICE]"""

import sys
from functools import partial

import torch

import nybble
import nybble.torch
from python_overhead import CALLS, FORMAT, K, N, microseconds


def batch(layer: torch.nn.Module, x: torch.Tensor) -> None:
    for _ in range(CALLS):
        layer(x)


@torch.no_grad()
def main(device: str = "cpu") -> None:
    for dtype in (torch.float32, torch.bfloat16):
        for has_bias in (False, True):
            dense = torch.nn.Linear(K, N, has_bias, device, dtype)
            q = nybble.quantize(dense.weight, FORMAT)
            ours = nybble.torch.Linear(q, dense.bias, device=device)
            x = torch.ones(1, 1, K, dtype=dtype, device=device)
            times = [microseconds(partial(batch, layer, x), device) for layer in (dense, ours)]
            print(f"{dtype}, bias={has_bias}: torch {times[0]:.2f} us, nybble {times[1]:.2f} us")


if __name__ == "__main__":
    main(*sys.argv[1:])
