"""Times importing, packing and quantizing a 14336x4096 weight: python bench/loading.py [THREADS]"""

import sys
import timeit
from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

import nybble
from sources import sources

N, K = 14336, 4096
RANDOM = np.random.default_rng(0)


def milliseconds(call: Callable[[], object], repeats: int) -> float:
    return 1e3 * min(timeit.repeat(call, number=1, repeat=repeats))


def main(threads: str = "2") -> None:
    nybble.set_num_threads(int(threads))
    for name in ("gptq", "gptq act-order", "awq", "nvfp4", "q4_0", "q4_k", "q6_k"):
        load = partial(nybble.from_tensors, name.split()[0], **sources(N, K)[name]())
        pack = partial(nybble.pack, load())
        load_time, pack_time = milliseconds(load, 7), milliseconds(pack, 7)
        print(f"{name:16} import {load_time:5.1f} ms, pack {pack_time:5.1f} ms")

    w = (0.02 * RANDOM.standard_normal((N, K), np.float32)).astype(ml_dtypes.bfloat16)
    sample = w[:1024].astype(np.float32)
    for name in ("int4-g128", "int8", "nf4", "nvfp4", "mxfp4", "fp8", "q4_0"):
        for rule in ("standard", "least-error"):
            quantize = partial(nybble.quantize, format=name, scale_rule=rule)
            error = np.linalg.norm(quantize(sample).dequantize() - sample) / np.linalg.norm(sample)
            time = milliseconds(partial(quantize, w), 2)
            print(f"{name:10} {rule:12} {time:5.0f} ms, error {error:.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
