"""Times a torch function as `nybble bench` times nybble: one graph over rotating weights."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from peer import CHECKED_ROWS, ROTATION_BYTES, Case, Contender, Floats, verify

Layer = Callable[[torch.Tensor], torch.Tensor]

LEAST_CALLS = 32


def copies_for(weight_bytes: int) -> int:
    return ROTATION_BYTES // weight_bytes + 1


def graph_contender(
    case: Case, layers: Sequence[Layer], first_rows: Floats, bound: float, detail: str
) -> Contender:
    """`layers` are copies of one layer, whose weight starts with `first_rows`."""
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16, device="cuda")
    y = layers[-1](x)  # Also whatever set-up cannot happen under capture.
    verify(
        y[:64, :CHECKED_ROWS].float().cpu().numpy(), x[:64].float().cpu().numpy(), first_rows, bound
    )

    return Contender(graph_sampler([partial(layer, x) for layer in layers]), detail)


def graph_sampler(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    """Captures the calls in turn. The result replays them, and returns microseconds a call."""
    calls = [*calls] * math.ceil(LEAST_CALLS / len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    scratch = torch.zeros(ROTATION_BYTES // 4, device="cuda")
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def sample() -> float:
        scratch.amax()  # Keeps the GPU busy while the host launches.
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        # Naming the calls here keeps alive their inputs, of which the graph holds only addresses.
        return float(start.elapsed_time(stop)) * 1e3 / len(calls)

    return sample
