from typing import Any, Literal, TypeVar

from . import _core
from ._arrays import float_name, refuse_autograd
from ._core import PackedMatrix

Array = TypeVar("Array")
Precision = Literal["exact", "fast"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]


def matmul(
    x: Array,
    p: PackedMatrix,
    bias: Any = None,
    precision: Precision = "exact",
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    alpha: Any = 1.0,
    beta: float | None = None,
    c: Any = None,
    activation: Activation | None = None,
    gated: bool = False,
    rows: Any = None,
    batch_invariant: bool = False,
) -> Array:
    """Returns activation(alpha * x @ W.T + beta * c + bias), as an array of the kind of `x`.

    Args:
        x: [..., K] of float32, float16 or bfloat16, on the device of `p`.
        p: The packed weights W, [N, K].
        bias: [N].
        precision: "fast" lets `x` be quantized on the fly, where that is quicker.
        out: Where to write the result. It may be `c`, but must not overlap `x`.
        out_dtype: The result's type. By default that of `out`, or else of `x`.
        alpha: A number, or an array of one float32 that is read when the kernel runs.
        beta: By default 1 if there is a `c`.
        c: [..., N] or [N].
        activation: Applied last.
        gated: Takes the rows of W as `interleave` makes them, and returns activation(gate) * up.
        rows: An array of one int32, read when the kernel runs: how many rows of `out` to write.
        batch_invariant: Makes a row's bits independent of the other rows and their number.
    """
    if getattr(x, "requires_grad", False):
        refuse_autograd()
    dtype = None if out_dtype is None else float_name(out_dtype)
    return _core.matmul(
        x, p, bias, precision, out, dtype, alpha, beta, c, activation, gated, rows, batch_invariant
    )


def kernel_name(
    x: Any, p: PackedMatrix, precision: Precision = "exact", *, batch_invariant: bool = False
) -> str:
    """The kernel that `matmul` chooses, as "device/path/loop/details"."""
    return _core.kernel_name(x, p, precision, batch_invariant)
