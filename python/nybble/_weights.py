"""Making, joining and packing quantized matrices."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, Literal, SupportsFloat

import numpy as np

from . import _core
from ._arrays import on_host
from ._core import MatrixSpec, PackedMatrix, QuantizedMatrix
from ._error import Error


def _quantized(name: str, value: object) -> QuantizedMatrix:
    if not isinstance(value, QuantizedMatrix):
        raise Error(f"{name} is of type {type(value).__name__}; expected a QuantizedMatrix")
    return value


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise Error(f"{name} is {value!r}; expected a string")
    return value


def quantize(
    w: Any,
    format: str,
    *,
    scale_rule: Literal["standard", "no-clipping", "least-error"] = "standard",
    global_scale: float | None = None,
) -> QuantizedMatrix:
    """Rounds float weights [N,K], on any device, to a format such as "int4-g128" or "nvfp4".

    `global_scale` multiplies nvfp4's block scales; by default it follows from the weights.
    """
    return _core.quantize(
        on_host(w), _text("format", format), _text("scale_rule", scale_rule), global_scale
    )


def from_tensors(convention: str, /, **parts: Any) -> QuantizedMatrix:
    """Imports, without loss, a weight that is already quantized.

    The convention ("gptq", "awq", "nvfp4", "q4_k", ...) fixes the names of the parts. Each is an
    array on any device, a number, or None for one that is absent.
    """
    arrays: dict[str, Any] = {}
    numbers: dict[str, float] = {}
    for name, part in parts.items():
        if name == "scales" and isinstance(part, Real):
            arrays[name] = np.array([part], np.float32)
        elif isinstance(part, Real | np.generic) and isinstance(part, SupportsFloat):
            numbers[name] = float(part)
        elif isinstance(part, tuple | list):
            arrays[name] = np.array(part)
        elif part is not None:
            arrays[name] = on_host(part)
    return _core.from_tensors(_text("convention", convention), arrays, numbers)


def random_matrix(format: str, shape: tuple[int, int], seed: int = 0) -> QuantizedMatrix:
    """Seeded random weights in any format, for tests and benchmarks."""
    return _core.random_matrix(_text("format", format), *shape, seed)


def concatenate(parts: Iterable[QuantizedMatrix]) -> QuantizedMatrix:
    """The parts one below the other, as for fused projections. Every weight keeps its value."""
    return _core.concatenate([_quantized("a part", part) for part in parts])


def interleave(gate: QuantizedMatrix, up: QuantizedMatrix) -> QuantizedMatrix:
    """The rows of two matrices in turn, as `matmul(..., gated=True)` takes them."""
    return _core.interleave(_quantized("gate", gate), _quantized("up", up))


def packed_size(q: QuantizedMatrix | MatrixSpec, device: object = "cpu") -> int:
    """The bytes that `pack` needs on the device."""
    spec = q if isinstance(q, MatrixSpec) else _quantized("q", q).spec
    return _core.packed_size(spec, str(device))


def view_packed(spec: MatrixSpec, memory: Any) -> PackedMatrix:
    """The matrix that `pack(q, out=memory)` left there, or in memory that was copied from there."""
    if not isinstance(spec, MatrixSpec):
        raise Error(f"spec is of type {type(spec).__name__}; expected a MatrixSpec")
    return _core.view_packed(spec, memory)


def pack(q: QuantizedMatrix, device: object = None, *, out: Any = None) -> PackedMatrix:
    """Lays the weights out for a device: "cpu", "cuda", "cuda:1" or a torch.device.

    `out` is memory of the caller's to pack into: a contiguous array of `packed_size` bytes or
    more, aligned to 64. The device is by default that of `out`, or else the CPU.
    """
    name = None if device is None else str(device)
    if out is not None:
        return _core.pack_into(_quantized("q", q), out, name)
    return _core.pack(_quantized("q", q), "cpu" if name is None else name)
