"""Times, on a GPU, rounding to block-scaled formats beside a copy, and FP8 x FP8 beside torch's."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

import nybble
from gpu_timing import graph_sampler

M, N, K = 2048, 5120, 8192
BLOCK = 128


def medians(*calls: Callable[[], object]) -> list[float]:
    """Microseconds for each call. They take turns, as clocks sag under load."""
    for call in calls:
        call()
    samplers = [graph_sampler([call]) for call in calls]
    turns = [[sample() for sample in samplers] for _ in range(5)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def time_rounding() -> None:
    x = torch.randn(K, K, dtype=torch.bfloat16, device="cuda")
    (copy,) = medians(partial(torch.neg, x))
    print(f"{'a copy':10} {copy:6.1f} us {2 * x.nbytes / copy / 1e6:5.2f} TB/s")
    for format, bits in {"nvfp4": 4.5, "mxfp6": 6.25, "mxfp8": 8.25, "fp8": 8}.items():
        given = 1.0 if format == "nvfp4" else None
        (us,) = medians(partial(nybble.quantize_activations, x, format, global_scale=given))
        print(f"{format:10} {us:6.1f} us {x.numel() * (2 + bits / 8) / us / 1e6:5.2f} TB/s")


def time_fp8() -> None:
    x, w = (torch.randn(rows, K, dtype=torch.bfloat16, device="cuda") for rows in (M, N))
    a, b = ((100 * matrix).to(torch.float8_e4m3fn) for matrix in (x, w))
    scales = partial(torch.rand, device="cuda")
    for a_format, b_format, a_scales, b_scales in [
        ("fp8", "fp8", scales(M, 1), scales(1, N)),
        ("fp8-g128", "fp8-block", scales(K // BLOCK, M).T, scales(N // BLOCK, K // BLOCK).T),
    ]:
        packed = nybble.pack(nybble.quantize(w.cpu(), b_format), "cuda")
        ours, theirs = medians(
            partial(nybble.matmul, nybble.quantize_activations(x, a_format), packed),
            partial(torch._scaled_mm, a, b.T, a_scales, b_scales, out_dtype=torch.bfloat16),
        )
        print(f"{a_format} x {b_format}: {ours:.1f} us, torch {theirs:.1f} us")


if __name__ == "__main__":
    time_rounding()
    time_fp8()
