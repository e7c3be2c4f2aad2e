"""Making, joining and packing quantized matrices."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, Literal, SupportsFloat

import numpy as np

from . import _core
from ._arrays import on_host
from ._core import MatrixSpec, PackedMatrix, QuantizedMatrix
from ._error import Error


def checked_matrix(name: str, value: object) -> QuantizedMatrix:
    if not isinstance(value, QuantizedMatrix):
        raise Error(f"{name} is of type {type(value).__name__}; expected a QuantizedMatrix")
    return value


def checked_spec(spec: object) -> MatrixSpec:
    if not isinstance(spec, MatrixSpec):
        raise Error(f"spec is of type {type(spec).__name__}; expected a MatrixSpec")
    return spec


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise Error(f"{name} is {value!r}; expected a string")
    return value


def quantize(
    w: Any,
    format: str,
    *,
    scale_rule: Literal[
        "standard", "no-clipping", "least-error", "cutlass", "torchao"
    ] = "standard",
    global_scale: float | None = None,
) -> QuantizedMatrix:
    """Rounds float weights [N,K], on any device, to a format such as "int4-g128" or "nvfp4".

    `global_scale` multiplies nvfp4's block scales; by default it follows from the weights.
    """
    return _core.quantize(
        on_host(w), _text("format", format), _text("scale_rule", scale_rule), global_scale
    )


def _torchao_parts(tensor: Any) -> dict[str, Any]:
    if not (hasattr(tensor, "qdata") and hasattr(tensor, "is_swizzled_scales")):
        raise Error(
            f"the tensor is of type {type(tensor).__name__}; expected torchao's NVFP4Tensor or "
            "MXTensor, or else the parts by name"
        )
    return {
        "codes": tensor.qdata,
        "scales": tensor.scale,
        "global_scale": getattr(tensor, "per_tensor_scale", None),
        "swizzled": tensor.is_swizzled_scales,
        "cols": tensor.shape[-1],
    }


def _within_reach(array: Any) -> Any:
    if getattr(array, "is_cuda", False) and _core.best_device() != "cpu":
        return array.detach()
    return on_host(array)


def from_tensors(
    convention: str, tensor: Any = None, /, *, copy: bool = True, **parts: Any
) -> QuantizedMatrix:
    """Imports, without loss, a weight that is already quantized.

    The convention ("gptq", "awq", "nvfp4", "q4_k", ...) fixes the names of the parts. Each is an
    array on any device, a number, or None for one that is absent. torchao's NVFP4 and MX tensors
    may be given whole.

    A weight on a CUDA GPU stays there, already packed, so `pack` for that GPU costs nothing more.
    With `copy=False` it only refers to the arrays there, which then must not change while it is in
    use, and `pack(q, out=...)` needs no memory but `out`.
    """
    if tensor is not None:
        parts = _torchao_parts(tensor) | parts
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
            arrays[name] = _within_reach(part)
    return _core.from_tensors(_text("convention", convention), arrays, numbers, bool(copy))


def random_matrix(format: str, shape: tuple[int, int], seed: int = 0) -> QuantizedMatrix:
    """Seeded random weights in any format, for tests and benchmarks."""
    return _core.random_matrix(_text("format", format), *shape, seed)


def concatenate(parts: Iterable[QuantizedMatrix]) -> QuantizedMatrix:
    """The parts one below the other, as for fused projections. Every weight keeps its value."""
    return _core.concatenate([checked_matrix("a part", part) for part in parts])


def interleave(gate: QuantizedMatrix, up: QuantizedMatrix) -> QuantizedMatrix:
    """The rows of two matrices in turn, as `matmul(..., gated=True)` takes them."""
    return _core.interleave(checked_matrix("gate", gate), checked_matrix("up", up))


def packed_size(q: QuantizedMatrix | MatrixSpec, device: object = "cpu") -> int:
    """The bytes that `pack` needs on the device."""
    spec = q if isinstance(q, MatrixSpec) else checked_matrix("q", q).spec
    return _core.packed_size(spec, str(device))


def view_packed(spec: MatrixSpec, memory: Any) -> PackedMatrix:
    """The matrix that `pack(q, out=memory)` left there, or in memory that was copied from there."""
    return _core.view_packed(checked_spec(spec), memory)


def pack(q: QuantizedMatrix, device: object = None, *, out: Any = None) -> PackedMatrix:
    """Lays the weights out for a device: "cpu", "cuda", "cuda:1", "xe" or a torch.device.

    `out` is memory of the caller's to pack into: a contiguous array of `packed_size` bytes or
    more, aligned to 64. The device is by default that of `out`, or else the CPU.
    """
    name = None if device is None else str(device)
    if out is not None:
        return _core.pack_into(checked_matrix("q", q), out, name)
    return _core.pack(checked_matrix("q", q), "cpu" if name is None else name)
