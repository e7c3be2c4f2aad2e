"""Products, alone and in groups."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arrays import float_name, is_float_name, refuse_autograd
from ._core import PackedMatrix, QuantizedMatrix
from ._error import Error
from ._scaled import ScaledArray, as_scaled

Precision = Literal["exact", "fast"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "clamped_swiglu"]
Weights = PackedMatrix | ScaledArray | QuantizedMatrix

_QUANTIZED = (ScaledArray, QuantizedMatrix)

GROUP_MEMBER = np.dtype(
    [(name, np.int32) for name in ("m", "n", "k", "permuted_cols")]
    + [(name, np.float32) for name in ("alpha", "beta")]
    + [(name, np.uint64) for name in ("a", "b", "c", "bias", "d")]
    + [(f"{name}_scales", np.uint64) for name in "abd"]
    + [(f"{name}_stride", np.int64) for name in "abcd"]
)


class RmsNorm(NamedTuple):
    """x * (weight + weight_offset) / sqrt(mean(x**2) + epsilon). Gemma's offset is 1."""

    weight: Any
    epsilon: float = 1e-6
    weight_offset: float = 0.0


def _device_of(operand: Any) -> str:
    if isinstance(operand, PackedMatrix):
        return operand.device
    if isinstance(operand, QuantizedMatrix):
        return "cpu"
    return _core.device_of(operand.codes if isinstance(operand, ScaledArray) else operand)


def _on_device(x: Any, p: Any) -> tuple[Any, Any]:
    """Takes a `QuantizedMatrix`, by way of the host, to where the other operand is."""
    if isinstance(p, QuantizedMatrix) and (scaled := as_scaled(p)):
        device = _device_of(x)
        p = scaled if device == "cpu" else scaled.to(device)
    if isinstance(x, QuantizedMatrix):
        device = _device_of(p)
        x = as_scaled(x) or x.dequantize()
        if device != "cpu":
            x = x.to(device) if isinstance(x, ScaledArray) else _core.copy_to(x, device)
    return x, p


def _result(x: Any, p: Any, out: Any, out_dtype: Any, gated: bool) -> tuple[Any, str | None]:
    """`out`, made here if it is to be block-scaled, and the name of a float result's type."""
    if out_dtype is None:
        return out, float_name(x.dtype) if out is None and isinstance(x, ScaledArray) else None
    if out is not None or not isinstance(out_dtype, str) or is_float_name(out_dtype):
        return out, float_name(out_dtype)
    like = x.codes if isinstance(x, ScaledArray) else x
    dtype = x.dtype if isinstance(x, ScaledArray) else _core.dtype_of(x)
    shape = (*_core.shape_of(like)[:-1], p.shape[0] // (2 if gated else 1))
    try:
        _core.describe_format(out_dtype)
    except Error as error:
        raise Error(
            f"out_dtype is {out_dtype!r}; expected float32, float16, bfloat16 or a format"
        ) from error
    return ScaledArray.empty(like, out_dtype, shape, dtype=dtype), None


def matmul(
    x: Any,
    p: Weights,
    bias: Any = None,
    precision: Precision = "exact",
    *,
    out: Any = None,
    out_dtype: Any = None,
    alpha: Any = 1.0,
    beta: float | None = None,
    c: Any = None,
    activation: Activation | None = None,
    gated: bool = False,
    limit: float = 7.0,
    norm: RmsNorm | None = None,
    rows: Any = None,
    batch_invariant: bool = False,
) -> Any:
    """Returns activation(alpha * x @ W.T + beta * c + bias), as an array of the kind of `x`.

    Args:
        x: [..., K] of float32, float16 or bfloat16, or a `ScaledArray`, on the device of `p`.
            A `QuantizedMatrix` is copied there, and gives a NumPy array.
        p: The weights W, [N, K]: packed or, if block-scaled and used once, as they are.
        bias: [N].
        precision: "fast" lets `x` be quantized on the fly, where that is quicker.
        out: Where to write the result. It may be `c` or a `ScaledArray`, and must not overlap `x`.
        out_dtype: The result's type, by default that of `out` or `x`. A format such as "mxfp8"
            gives a `ScaledArray`.
        alpha: A number, or an array of one float32 that is read when the kernel runs.
        beta: By default 1 if there is a `c`.
        c: [..., N] or [N].
        activation: Applied last.
        gated: Takes the rows of W as `interleave` makes them, and returns activation(gate) * up.
        limit: That of "clamped_swiglu".
        norm: Applied to `x` first.
        rows: An array of one int32, read when the kernel runs: how many rows of `out` to write.
        batch_invariant: Makes a row's bits independent of the other rows and their number.
    """
    # A call with keywords costs several times these tests, and most products can do without it.
    if (
        getattr(x, "requires_grad", False)
        or (c is not None and getattr(c, "requires_grad", False))
        or (out is not None and getattr(out, "requires_grad", False))
    ):
        refuse_autograd(x=x, c=c, out=out)
    dtype, to_host = None, False
    if out_dtype is not None or type(p) is not PackedMatrix or type(x) in _QUANTIZED:
        to_host = isinstance(x, QuantizedMatrix) and out is None and _device_of(p) != "cpu"
        x, p = _on_device(x, p)
        out, dtype = _result(x, p, out, out_dtype, gated)
    call = (x, p, bias, out, dtype, alpha, beta, c, activation, gated, limit, rows, norm)
    y = _core.matmul(call, precision, batch_invariant)
    if to_host:
        return y.to("cpu") if isinstance(y, ScaledArray) else _core.copy_to(y, "cpu")
    return y


def kernel_name(
    x: Any, p: Weights, precision: Precision = "exact", *, batch_invariant: bool = False
) -> str:
    """The kernel that `matmul` chooses, as "device/path/loop/details"."""
    return _core.kernel_name(*_on_device(x, p), precision, batch_invariant)


class Product(NamedTuple):
    """One member of a group. The fields are the arguments of `matmul`."""

    x: Any
    p: Weights
    bias: Any = None
    out: Any = None
    out_dtype: Any = None
    alpha: Any = 1.0
    beta: float | None = None
    c: Any = None
    activation: Activation | None = None
    gated: bool = False
    limit: float = 7.0
    rows: Any = None
    norm: RmsNorm | None = None


def _calls(products: Sequence[Product], *, lasting: bool) -> list[tuple[Any, ...]]:
    """With `lasting`, something on the device will point into the operands after the call."""
    calls = []
    for product in products:
        if not isinstance(product, Product):
            raise Error(f"a product is of type {type(product).__name__}; expected a Product")
        refuse_autograd(x=product.x, c=product.c, out=product.out)
        if lasting and product.out is None:
            raise Error("a product has no out; members on the device need one to point to")
        x, p = product[:2] if lasting else _on_device(product.x, product.p)
        out, dtype = _result(x, p, product.out, product.out_dtype, product.gated)
        calls.append(tuple(product._replace(x=x, p=p, out=out, out_dtype=dtype)))
    return calls


def grouped_matmul(
    products: Sequence[Product],
    precision: Precision = "exact",
    *,
    batch_invariant: bool = False,
    members: Any = None,
) -> list[Any]:
    """Computes products on one device in one call, and returns their results.

    `members` is an array on the device with the bytes of `GROUP_MEMBER` records, which are read
    when the kernel runs. The products then give only the types and the largest M, N and K.
    """
    calls = _calls(products, lasting=members is not None)
    return _core.grouped_matmul(calls, precision, batch_invariant, members) if calls else []


def group_members(products: Sequence[Product]) -> NDArray[np.void]:
    """The `GROUP_MEMBER` records of products that each have an `out`, to copy to the device."""
    return np.frombuffer(
        bytearray(_core.group_members(_calls(products, lasting=True))), GROUP_MEMBER
    )
