"""Times an expert layer, and one grouped product, with fresh random routing for each call.

On the CPU the layer is held against dense calls on the same rows and weights, which are spared the
sorting, gathering and summing. On a GPU, which needs torch, calls are replayed from a CUDA graph.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import nybble

ROUTINGS = 16
DISTINCT_EXPERTS = 4  # Each expert has its own memory, but making them all differ would be slow.


def stack(format: str, count: int, shape: tuple[int, int], device: str) -> nybble.PackedExperts:
    distinct = [nybble.random_matrix(format, shape, seed) for seed in range(DISTINCT_EXPERTS)]
    return nybble.pack_experts((distinct[e % DISTINCT_EXPERTS] for e in range(count)), device)


def routings(tokens: int, top_k: int, experts: int) -> list[Any]:
    rng = np.random.default_rng(tokens)
    return [rng.random((tokens, experts)).argsort()[:, :top_k].copy() for _ in range(ROUTINGS)]


def microseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def on_cpu(
    gate_up: nybble.PackedExperts, down: nybble.PackedExperts, tokens: int, options: Any
) -> str:
    x = np.random.default_rng(0).standard_normal((tokens, gate_up.shape[2]), np.float32)
    weights = np.full((tokens, options.top_k), 1 / options.top_k, np.float32)
    pairs = [(gate_up[e], down[e]) for e in range(len(down))]
    precision = options.precision

    def layer(ids: Any) -> float:
        return microseconds(
            lambda: nybble.mixture_of_experts(x, ids, weights, gate_up, down, precision=precision)
        )

    def dense(ids: Any) -> float:
        shares = [(x[(ids == e).any(axis=1)], *pairs[e]) for e in np.unique(ids)]

        def run() -> None:
            for rows, first, second in shares:
                inner = nybble.matmul(rows, first, None, precision, activation="silu", gated=True)
                nybble.matmul(inner, second, None, precision)

        return microseconds(run)

    # Each takes the routing that the other has not just left in cache.
    all_ids = routings(tokens, options.top_k, len(gate_up))[: max(3, 256 // tokens)]
    turns = [(layer(ids), dense(all_ids[i - 2])) for i, ids in enumerate(all_ids)]
    ours, theirs = (statistics.median(times) for times in zip(*turns, strict=True))
    return f"layer {ours:10.0f} us   dense calls {theirs:10.0f} us   ratio {ours / theirs:.2f}"


def on_gpu(
    gate_up: nybble.PackedExperts, down: nybble.PackedExperts, tokens: int, options: Any
) -> str:
    import torch

    from gpu_timing import graph_sampler

    device = gate_up.device
    x = torch.randn(tokens, gate_up.shape[2], dtype=torch.bfloat16, device=device)
    weights = torch.full((tokens, options.top_k), 1 / options.top_k, device=device)
    all_ids = [
        torch.tensor(ids, device=device) for ids in routings(tokens, options.top_k, len(down))
    ]
    orders = [nybble.sort_by_expert(ids, len(down)) for ids in all_ids]
    precision = {"precision": options.precision}

    def median(calls: list[partial[Any]]) -> float:
        calls[0]()
        sample = graph_sampler(calls)
        return statistics.median(sample() for _ in range(9))

    product = median(
        [
            partial(nybble.expert_matmul, x, gate_up, order, gather=True, **precision)
            for order in orders
        ]
    )
    layer = median(
        [
            partial(nybble.mixture_of_experts, x, ids, weights, gate_up, down, **precision)
            for ids in all_ids
        ]
    )
    return f"layer {layer:10.1f} us   grouped product {product:10.1f} us"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=nybble.best_device())
    parser.add_argument("--formats", default="int4-g128,nvfp4,mxfp4")
    parser.add_argument("--tokens", default="1,16,256,4096")
    parser.add_argument("--precision", default="exact")
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--inner", type=int, default=768)
    options = parser.parse_args()
    measure = on_cpu if options.device == "cpu" else on_gpu
    for format in options.formats.split(","):
        gate_up = stack(
            format, options.experts, (2 * options.inner, options.hidden), options.device
        )
        down = stack(format, options.experts, (options.hidden, options.inner), options.device)
        for tokens in map(int, options.tokens.split(",")):
            print(f"{format:10} {tokens:5} tokens   {measure(gate_up, down, tokens, options)}")


if __name__ == "__main__":
    main()
