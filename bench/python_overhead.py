"""What the Python package adds to a call: python bench/python_overhead.py LIBNYBBLE [DEVICE]

Times a tiny product from Python, and the same one through the C API in a group, so that ctypes'
own cost vanishes. On a GPU both are the host's time to queue it.
"""

import ctypes
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_void_p
from functools import partial

import numpy as np
import torch

import nybble

N, K, FORMAT = 16, 256, "int4-g128"
F16 = 1
CALLS = 100  # Few enough not to fill a GPU's queue.
ROUNDS = 500


class Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("type", c_int32), ("rows_cols_stride", c_int64 * 3))


class Problem(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("a", Matrix),
        ("b", c_void_p),
        ("d", Matrix),
        ("alpha", c_float),
        ("epilogue", c_int32 * 23),
    )


def microseconds(batch: Callable[[], object], device: str) -> float:
    """The least time for one call, over batches of `CALLS`."""
    times = []
    for _ in range(ROUNDS):
        if device != "cpu":
            torch.cuda.synchronize()
        start = time.perf_counter()
        batch()
        times.append(time.perf_counter() - start)
    return min(times) / CALLS * 1e6


def c_batch(path: str, w: np.ndarray, x: torch.Tensor, y: torch.Tensor) -> Callable[[], object]:
    library = ctypes.CDLL(path)
    library.nybble_last_error.restype = ctypes.c_char_p

    def call(name: str, *arguments: object) -> None:
        if getattr(library, name)(*arguments) != 0:
            sys.exit(library.nybble_last_error().decode())

    quantized, packed = c_void_p(), c_void_p()
    weights = Matrix(w.ctypes.data, F16, (N, K, K))
    call("nybble_quantize", byref(weights), FORMAT.encode(), None, byref(quantized))
    call("nybble_pack", quantized, str(x.device).encode(), None, byref(packed))
    a, d = Matrix(x.data_ptr(), F16, (1, K, K)), Matrix(y.data_ptr(), F16, (1, N, N))
    group = (Problem * CALLS)(*[Problem(ctypes.sizeof(Problem), a, packed, d, 1)] * CALLS)
    return partial(call, "nybble_matmul", group, c_size_t(CALLS), None)


def python_batch(x: object, p: nybble.PackedMatrix, out: object) -> None:
    for _ in range(CALLS):
        nybble.matmul(x, p, out=out)


def allocation_batch(x: torch.Tensor) -> None:
    for _ in range(CALLS):
        x.new_empty(1, N)


def main(library: str, device: str = "cpu") -> None:
    w = np.ones((N, K), np.float16)
    x, y = torch.ones(1, K, device=device).half(), torch.ones(1, N, device=device).half()
    p = nybble.pack(nybble.quantize(w, FORMAT), device)
    cases: dict[str, tuple[object, object]] = {"torch": (x, None), "torch, out=": (x, y)}
    if device == "cpu":
        cases |= {"NumPy": (x.numpy(), None), "NumPy, out=": (x.numpy(), y.numpy())}

    baseline = microseconds(c_batch(library, w, x, y), device)
    print(f"{device}, from C: {baseline:.2f} us")
    print(f"torch's allocation alone: {microseconds(partial(allocation_batch, x), device):.2f} us")

    def report(where: str) -> None:
        for name, (array, out) in cases.items():
            added = microseconds(partial(python_batch, array, p, out), device) - baseline
            print(f"{name}{where}: adds {added:.2f} us")

    report("")
    if device != "cpu":
        with torch.cuda.stream(torch.cuda.Stream(device)):
            report(", on a side stream")


if __name__ == "__main__":
    main(*sys.argv[1:])
