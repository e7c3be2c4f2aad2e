"""Times importing and packing 1 GB of weights for a CUDA GPU: python bench/packing.py

The weights are as many of Llama-3-8B's matrices as make 1 GB.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import nybble
from sources import Parts, sources

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
GB = 10**9
SOURCES = ("gptq", "gptq act-order", "awq", "pack-quantized", "nvfp4", "mxfp4", "fp8-block")


def noise(name: str, rows: int, cols: int) -> torch.Tensor:
    """Positive and finite in every float type."""
    dtype = getattr(torch, name)
    size = (rows, cols * dtype.itemsize)
    return torch.randint(1, 120, size, dtype=torch.uint8, device="cuda").view(dtype)


def on_gpu(part: Any) -> Any:
    return torch.from_numpy(part).cuda() if isinstance(part, np.ndarray) else part


def size_of(parts: Parts) -> int:
    return sum(part.nbytes for part in parts.values() if isinstance(part, torch.Tensor))


def a_gigabyte(name: str) -> Iterator[Parts]:
    shapes, total = itertools.cycle(SHAPES), 0
    while total < GB:
        made = sources(*next(shapes), noise)[name]()
        parts = {key: on_gpu(part) for key, part in made.items()}
        total += size_of(parts)
        yield parts


def seconds(work: Callable[[], object]) -> float:
    """The least of three runs. Packing waits for the GPU by itself."""
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
        del result
    return min(times)


def measure(name: str) -> str:
    weights = list(a_gigabyte(name))
    convention = name.split()[0]

    def imported(copy: bool) -> Iterator[nybble.QuantizedMatrix]:
        return (nybble.from_tensors(convention, copy=copy, **parts) for parts in weights)

    def pack_all(matrices: Any) -> list[nybble.PackedMatrix]:
        return [nybble.pack(q, out=out) for q, out in zip(matrices, memory, strict=True)]

    sizes = [nybble.packed_size(q, "cuda") for q in imported(False)]
    memory = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    on_host = [p.unpack() for p in pack_all(imported(False))]
    times = (
        seconds(lambda: pack_all(imported(False))),
        seconds(lambda: [nybble.pack(q, "cuda") for q in imported(True)]),
        seconds(lambda: pack_all(on_host)),
    )
    total = sum(map(size_of, weights))
    return f"{name:16}" + "".join(f"{1e3 * each * GB / total:12.1f}" for each in times)


def main() -> None:
    print(f"ms a GB on {torch.cuda.get_device_name()}")
    print(f"{'':16}{'out=':>12}{'allocating':>12}{'from host':>12}")
    for name in SOURCES:
        print(measure(name), flush=True)


if __name__ == "__main__":
    main()
