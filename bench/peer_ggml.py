"""ggml on the CPU, as build_ggml.sh builds it, with its repacked weights where it has them."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from peer import CHECKED_ROWS, Case, Contender, cpu_contender, verify

try:
    library = ctypes.CDLL(str(Path(__file__).parents[1] / "build-ggml/lib/libggml-cpu.so"))
except OSError as error:
    raise ImportError("run bench/build_ggml.sh") from error


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def declare(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    return ctypes.CFUNCTYPE(result, *parameters)((f"ggml_{name}", library))


P = c_void_p
version = declare("version", c_char_p)
init = declare("init", P, InitParams)
free = declare("free", None, P)
new_matrix = declare("new_tensor_2d", P, P, c_int, c_int64, c_int64)
mul_mat = declare("mul_mat", P, P, P, P)
new_graph = declare("new_graph_custom", P, P, c_size_t, c_bool)
add_to_graph = declare("build_forward_expand", None, P, P)
quantize = declare("quantize_chunk", c_size_t, c_int, P, P, c_int64, c_int64, c_int64, P)
set_threads = declare("backend_cpu_set_n_threads", None, P, c_int)
supports = declare("backend_supports_op", c_bool, P, P)
allocate = declare("backend_alloc_ctx_tensors_from_buft", P, P, P)
free_buffer = declare("backend_buffer_free", None, P)
buffer_type_name = declare("backend_buft_name", c_char_p, P)
write = declare("backend_tensor_set", None, P, P, c_size_t, c_size_t)
read = declare("backend_tensor_get", None, P, P, c_size_t, c_size_t)
compute = declare("backend_graph_compute", c_int, P, P)

backend = declare("backend_cpu_init", P)()
plain_buffer_type = declare("backend_cpu_buffer_type", P)()
# It logs a line for every tensor that it repacks.
ignore_log = ctypes.CFUNCTYPE(None, c_int, c_char_p, P)(lambda *_: None)
declare("log_set", None, P, P)(ignore_log, None)


def weight_buffer_types() -> list[int]:
    """In llama.cpp's order of preference: those that repack, then plain memory."""
    find = declare("backend_reg_get_proc_address", P, P, c_char_p)
    address = find(declare("backend_cpu_reg", P)(), b"ggml_backend_dev_get_extra_bufts")
    device = declare("backend_get_device", P, P)(backend)
    extra = ctypes.CFUNCTYPE(ctypes.POINTER(P), P)(address)(device)
    types: list[int] = []
    while extra[len(types)]:
        types.append(extra[len(types)])
    return [*types, plain_buffer_type]


class Products:
    """A graph that multiplies one input by each of several weights."""

    def __init__(self, case: Case, code: int, copies: int, buffer_type: int) -> None:
        contexts = [init(InitParams(16 << 20, None, True)) for _ in range(2)]
        self.weights = [new_matrix(contexts[0], code, case.k, case.n) for _ in range(copies)]
        self.x = new_matrix(contexts[1], gguf.GGMLQuantizationType.F32, case.k, case.m)
        self.ys = [mul_mat(contexts[1], weight, self.x) for weight in self.weights]
        self.graph = new_graph(contexts[1], 2 * copies + 1, False)
        for y in self.ys:
            add_to_graph(self.graph, y)
        for context, memory in zip(contexts, (buffer_type, plain_buffer_type), strict=True):
            weakref.finalize(self, free_buffer, allocate(context, memory))
            weakref.finalize(self, free, context)

    def run(self) -> None:
        compute(backend, self.graph)


def prepare(case: Case) -> Contender | None:
    name = {"int4-g32": "q4_0", "int8-g32": "q8_0"}.get(case.b, case.b)
    code = gguf.GGMLQuantizationType.__members__.get(name.upper())
    if code is None or case.precision != "fast":  # It always quantizes the activations.
        return None
    block, block_bytes = gguf.GGML_QUANT_SIZES[code]
    if case.k % block:
        return None

    # Its quantizers are slow, so a few rows are repeated.
    floats = np.random.default_rng(1).standard_normal((CHECKED_ROWS, case.k), np.float32)
    rows = np.empty((CHECKED_ROWS, case.k // block * block_bytes), np.uint8)
    quantize(code, floats.ctypes.data, rows.ctypes.data, 0, CHECKED_ROWS, case.k, None)
    stored = np.resize(rows, (case.n, rows.shape[1]))

    copies = case.cpu_copies(stored.nbytes)
    for buffer_type in weight_buffer_types():
        products = Products(case, code, copies, buffer_type)
        if supports(backend, products.ys[0]):
            break
    for weight in products.weights:
        write(weight, stored.ctypes.data, 0, stored.nbytes)
    x, y = case.activations(), np.empty((case.m, case.n), np.float32)
    write(products.x, x.ctypes.data, 0, x.nbytes)
    set_threads(backend, case.threads)
    products.run()
    read(products.ys[-1], y.ctypes.data, 0, y.nbytes)
    verify(y, x, gguf.dequantize(stored[:CHECKED_ROWS], code))
    detail = f"{version().decode()}, {name} in {buffer_type_name(buffer_type).decode()}"
    return cpu_contender(products.run, copies, detail)
