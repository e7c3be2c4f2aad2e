"""Low-bit matrix multiplication.

>>> q = nybble.quantize(w, "int4-g128")  # or nybble.load(path)[name]
>>> p = nybble.pack(q, device="cpu")
>>> y = nybble.matmul(x, p)  # x @ w.T
"""

import importlib
from typing import TYPE_CHECKING

from . import onnxruntime
from ._checkpoint import Checkpoint, Layer, StoredMatrix, load
from ._core import (
    MatrixSpec,
    PackedExperts,
    PackedMatrix,
    QuantizedMatrix,
    best_device,
    num_threads,
    set_num_threads,
)
from ._error import Error
from ._experts import (
    ExpertOrder,
    combine_experts,
    expert_matmul,
    expert_stride,
    mixture_of_experts,
    pack_experts,
    sort_by_expert,
    view_experts,
)
from ._machine import BuildInfo, Device, build_info, copy_to, devices
from ._matmul import (
    GROUP_MEMBER,
    Product,
    RmsNorm,
    group_members,
    grouped_matmul,
    kernel_name,
    matmul,
)
from ._scaled import ScaledArray, quantize_activations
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

if not TYPE_CHECKING:  # A checker would accept any misspelled name.

    def __getattr__(name: str) -> object:
        """`nybble.torch` is imported at its first use, as torch is optional and slow to load."""
        if name != "torch":
            raise AttributeError(f"module 'nybble' has no attribute {name!r}")
        return importlib.import_module("nybble.torch")


__all__ = [
    "GROUP_MEMBER",
    "BuildInfo",
    "Checkpoint",
    "Device",
    "Error",
    "ExpertOrder",
    "Layer",
    "MatrixSpec",
    "PackedExperts",
    "PackedMatrix",
    "Product",
    "QuantizedMatrix",
    "RmsNorm",
    "ScaledArray",
    "StoredMatrix",
    "best_device",
    "build_info",
    "combine_experts",
    "concatenate",
    "copy_to",
    "devices",
    "expert_matmul",
    "expert_stride",
    "from_state",
    "from_tensors",
    "group_members",
    "grouped_matmul",
    "interleave",
    "kernel_name",
    "load",
    "matmul",
    "mixture_of_experts",
    "num_threads",
    "onnxruntime",
    "pack",
    "pack_experts",
    "packed_size",
    "quantize",
    "quantize_activations",
    "random_matrix",
    "set_num_threads",
    "sort_by_expert",
    "to_state",
    "view_experts",
    "view_packed",
]
