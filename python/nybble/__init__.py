"""Low-bit matrix multiplication.

>>> q = nybble.quantize(w, "int4-g128")  # or nybble.load(path)[name]
>>> p = nybble.pack(q, device="cpu")
>>> y = nybble.matmul(x, p)  # x @ w.T
"""

from . import onnxruntime
from ._checkpoint import Checkpoint, Layer, StoredMatrix, load
from ._core import (
    MatrixSpec,
    PackedMatrix,
    QuantizedMatrix,
    best_device,
    num_threads,
    set_num_threads,
)
from ._error import Error
from ._machine import BuildInfo, Device, build_info, devices
from ._matmul import kernel_name, matmul
from ._state import from_state, to_state
from ._weights import (
    concatenate,
    from_tensors,
    interleave,
    pack,
    packed_size,
    quantize,
    random_matrix,
    view_packed,
)

__version__ = build_info().version

__all__ = [
    "BuildInfo",
    "Checkpoint",
    "Device",
    "Error",
    "Layer",
    "MatrixSpec",
    "PackedMatrix",
    "QuantizedMatrix",
    "StoredMatrix",
    "best_device",
    "build_info",
    "concatenate",
    "devices",
    "from_state",
    "from_tensors",
    "interleave",
    "kernel_name",
    "load",
    "matmul",
    "num_threads",
    "onnxruntime",
    "pack",
    "packed_size",
    "quantize",
    "random_matrix",
    "set_num_threads",
    "to_state",
    "view_packed",
]
