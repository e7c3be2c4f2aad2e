"""Times importing and packing 1 GB of weights for a CUDA GPU: python bench/packing.py

The weights are as many of Llama-3-8B's matrices as make 1 GB.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import nybble

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
GB = 10**9
Parts = dict[str, Any]


def noise(dtype: torch.dtype, rows: int, cols: int) -> torch.Tensor:
    """Positive and finite in every float type."""
    size = (rows, cols * dtype.itemsize)
    return torch.randint(1, 120, size, dtype=torch.uint8, device="cuda").view(dtype)


def sources(n: int, k: int) -> dict[str, Callable[[], Parts]]:
    """Each name starts with its convention."""

    def groups() -> Parts:
        return {
            "qzeros": noise(torch.int32, k // 128, n // 8),
            "scales": noise(torch.float16, k // 128, n),
        }

    def gptq() -> Parts:
        return {"qweight": noise(torch.int32, k // 8, n), **groups()}

    def small_floats(group: int) -> Parts:
        return {"codes": noise(torch.uint8, n, k // 2), "scales": noise(torch.uint8, n, k // group)}

    return {
        "gptq": gptq,
        "gptq act-order": lambda: {**gptq(), "g_idx": torch.randperm(k, device="cuda") // 128},
        "awq": lambda: {"qweight": noise(torch.int32, k, n // 8), **groups()},
        "pack-quantized": lambda: {
            "weight_packed": noise(torch.int32, n, k // 8),
            "weight_scale": noise(torch.bfloat16, n, k // 128),
            "weight_shape": (n, k),
            "bits": 4,
        },
        "nvfp4": lambda: {**small_floats(16), "global_scale": torch.ones(1, device="cuda")},
        "mxfp4": lambda: small_floats(32),
        "fp8-block": lambda: {
            "codes": noise(torch.float8_e4m3fn, n, k),
            "scales": noise(torch.float32, n // 128, k // 128),
        },
    }


def size_of(parts: Parts) -> int:
    return sum(part.nbytes for part in parts.values() if isinstance(part, torch.Tensor))


def a_gigabyte(name: str) -> Iterator[Parts]:
    shapes, total = itertools.cycle(SHAPES), 0
    while total < GB:
        parts = sources(*next(shapes))[name]()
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
    for name in sources(*SHAPES[0]):
        print(measure(name), flush=True)


if __name__ == "__main__":
    main()
