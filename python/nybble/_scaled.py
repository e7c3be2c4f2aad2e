"""Block-scaled arrays: activations and results that are quantized too."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _arrays, _core
from ._core import QuantizedMatrix
from ._error import Error


@dataclass(frozen=True, eq=False)
class ScaledArray:
    """Small-float codes and their scales, in arrays of any library on any device.

    Attributes:
        format: "nvfp4", an MX format, "fp8", "fp8-g128" or "fp8-block".
        codes: [..., bytes]. A row is a stream of bits, the first code in the low bits of a byte.
        scales: [..., groups], unless `swizzled`.
        global_scale: A number, or an array of one float32 that is read when a kernel runs.
        divides: The global scale divides the values, as CUTLASS's norm constant does.
        swizzled: The scales are in tiles of 128 rows by 4 groups, as cuBLAS and torch take them.
        cols: K, if the last byte of a row is part empty.
        dtype: What a product with this array gives by default.
    """

    format: str
    codes: Any
    scales: Any
    global_scale: Any = None
    _: KW_ONLY
    divides: bool = False
    swizzled: bool = False
    cols: int | None = None
    dtype: Any = "float32"

    @staticmethod
    def empty(like: Any, format: str, shape: Sequence[int], **fields: Any) -> "ScaledArray":
        """An unwritten one, in arrays of the library and device of `like`."""
        swizzled = bool(fields.get("swizzled"))
        codes, scales = _core.new_scaled(like, format, list(shape), swizzled)
        return ScaledArray(format, codes, scales, cols=shape[-1], **fields)

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, row_bytes = _core.shape_of(self.codes)
        bits, _ = _core.describe_format(self.format)
        return (*leading, row_bytes * 8 // bits if self.cols is None else self.cols)

    def to(self, device: object) -> "ScaledArray":
        """A copy: in NumPy arrays on the CPU, and elsewhere in arrays that speak DLPack."""
        moved = {
            name: _core.copy_to(getattr(self, name), str(device))
            for name in ("codes", "scales", "global_scale")
            if hasattr(getattr(self, name), "__dlpack_device__")
        }
        return replace(self, **moved)

    def to_matrix(self) -> QuantizedMatrix:
        """Its rows as a matrix in host memory, which can be packed."""
        return _core.from_scaled(self.to("cpu"))

    def dequantize(self) -> NDArray[np.float32]:
        return self.to_matrix().dequantize().reshape(self.shape)


_core.set_scaled_type(ScaledArray)


def as_scaled(q: QuantizedMatrix) -> ScaledArray | None:
    """The matrix's own memory, if a `ScaledArray` can describe it."""
    if (parts := _core.scaled_parts(q)) is None:
        return None
    format, codes, scales, global_scale, divides = parts
    return ScaledArray(format, codes, scales, global_scale, divides=divides, cols=q.shape[1])


def quantize_activations(
    x: Any,
    format: str,
    *,
    global_scale: Any = None,
    swizzled: bool = False,
    scale_rule: Literal["cutlass", "torchao"] = "cutlass",
) -> ScaledArray:
    """Rounds floats [..., K] on their own device and stream, for `matmul` to take as `x`.

    For nvfp4, `global_scale` is by default found from the largest finite magnitude of all of `x`.
    """
    _arrays.refuse_autograd(x=x)
    if not isinstance(scale_rule, str):
        raise Error(f"scale_rule is {scale_rule!r}; expected 'cutlass' or 'torchao'")
    _, needs_global_scale = _core.describe_format(format)
    find = needs_global_scale and global_scale is None
    result = ScaledArray.empty(
        x,
        format,
        _core.shape_of(x),
        global_scale=_core.new_float32(x) if find else global_scale,
        swizzled=swizzled,
        dtype=_core.dtype_of(x),
    )
    _core.quantize_into(x, result, scale_rule, find)
    return result
