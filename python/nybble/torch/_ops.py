"""The operators in `torch.ops.nybble`. Each takes a weight as its packed bytes and its spec."""

from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp

import nybble

from ._activations import activate

_spec = cache(nybble.MatrixSpec)
_library = torch.library.Library("nybble", "FRAGMENT")


def is_unobserved(x: Tensor) -> bool:
    """True if nothing traces or intercepts operators, so that a call may skip their dispatch."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
    )


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def product_type(x: Tensor) -> torch.dtype:
    """The type in which torch would multiply `x`: its own, or that of `torch.autocast`."""
    if torch._C._is_any_autocast_enabled() and x.is_floating_point() and x.dtype != torch.float64:
        kind = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return x.dtype


def _follow_torch_threads() -> None:
    """Both usually share one OpenMP runtime, which ends and starts threads as teams change size."""
    threads = torch.get_num_threads()
    if threads != nybble.num_threads():
        nybble.set_num_threads(threads)


def normalize(x: Tensor, weight: Tensor, epsilon: float, weight_offset: float) -> Tensor:
    factors = weight.float() + weight_offset
    return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], factors, epsilon).to(x.dtype)


def linear(
    x: Tensor,
    packed: Tensor,
    spec: str,
    bias: Tensor | None = None,
    precision: str = "exact",
    x_format: str | None = None,
    activation: str | None = None,
    gated: bool = False,
    out_dtype: torch.dtype | None = None,
    norm_weight: Tensor | None = None,
    epsilon: float = 0.0,
    weight_offset: float = 0.0,
) -> Tensor:
    """`nybble.matmul`. x is normalized if there is a `norm_weight`, then rounded to `x_format`."""
    _follow_torch_threads()
    a: Any = x
    norm = None if norm_weight is None else nybble.RmsNorm(norm_weight, epsilon, weight_offset)
    if x_format is not None:
        a = nybble.quantize_activations(x if norm is None else normalize(x, *norm), x_format)
        norm = None
    y: Tensor = nybble.matmul(
        a,
        nybble.view_packed(_spec(spec), packed),
        bias,
        precision,  # type: ignore[arg-type]
        activation=activation,  # type: ignore[arg-type]
        gated=gated,
        out_dtype=out_dtype,
        norm=norm,
    )
    return y


def _fake_linear(*arguments: Any) -> Tensor:
    given = signature(linear).bind(*arguments).arguments
    x: Tensor = given["x"]
    n = _spec(given["spec"]).shape[0] // (2 if given.get("gated") else 1)
    return x.new_empty(*x.shape[:-1], n, dtype=given.get("out_dtype"))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, packed, ctx.spec, bias, ctx.precision, ctx.x_format, ctx.activation, ctx.gated = inputs[:8]
    norm_weight, *ctx.norm_numbers = inputs[9:]
    if ctx.gated and ctx.activation is None:
        raise nybble.Error("activation is None; expected one for the gradient of a gated product")
    ctx.x_dtype = x.dtype
    is_linear = ctx.activation is None and norm_weight is None
    ctx.save_for_backward(None if is_linear else x, packed, bias, norm_weight)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Computes again what the fused kernel never wrote. Rounding x counts as the identity."""
    x, packed, bias, norm_weight = ctx.saved_tensors
    grad = grad.to(ctx.x_dtype)
    if norm_weight is not None:
        x, through_norm, *_ = vjp(lambda *both: normalize(*both, *ctx.norm_numbers), x, norm_weight)
    if ctx.activation is not None:
        sums = torch.ops.nybble.linear(x, packed, ctx.spec, bias, ctx.precision, ctx.x_format)
        (grad,) = vjp(lambda sums: activate(sums, ctx.activation, ctx.gated), sums)[1](grad)
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if bias is not None:
        grads[3] = grad.sum_to_size(bias.shape)
    if ctx.needs_input_grad[0] or norm_weight is not None:
        grads[0] = grad @ dequantize(packed, ctx.spec, grad.dtype)
    if norm_weight is not None:
        grads[0], grads[9] = through_norm(grads[0])
    return tuple(grads)


# `custom_op` would check the result for aliasing in each call, which a decoding step notices.
_library.define(torch.library.infer_schema(linear, mutates_args=(), op_name="linear"))
_library.impl("linear", linear, "CompositeExplicitAutograd")
torch.library.register_fake("nybble::linear", _fake_linear, lib=_library)
torch.library.register_autograd(
    "nybble::linear", _linear_backward, setup_context=_save_for_backward, lib=_library
)


def decode_by_multiplying(packed: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    """W as the transpose of I times its transpose, which stays on the device and in its stream."""
    band = 1024  # Rows of I at a time.
    n, k = _spec(spec).shape
    columns = packed.new_empty(k, n, dtype=dtype)
    for first in range(0, k, band):
        out = columns[first : first + band]
        identity = packed.new_zeros(len(out), k, dtype=dtype)
        identity.diagonal(first).fill_(1)
        nybble.matmul(identity, nybble.view_packed(_spec(spec), packed), out=out)
    return columns.T


@torch.library.custom_op("nybble::dequantize", mutates_args=())
def dequantize(packed: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    if not packed.is_cpu:
        return decode_by_multiplying(packed, spec, dtype)
    _follow_torch_threads()
    return torch.from_numpy(nybble.view_packed(_spec(spec), packed).unpack().dequantize()).to(dtype)


@dequantize.register_fake
def _fake_dequantize(packed: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    n, k = _spec(spec).shape
    return packed.new_empty_strided((n, k), (k, 1) if packed.is_cpu else (1, n), dtype=dtype)


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    count: int,
    gate_up: Tensor,
    gate_up_spec: str,
    down: Tensor,
    down_spec: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_map: Tensor | None,
    activation: str,
    gated: bool,
    limit: float,
    precision: str,
) -> Tensor:
    _follow_torch_threads()
    return nybble.mixture_of_experts(
        x,
        ids,
        weights,
        nybble.view_experts(_spec(gate_up_spec), count, gate_up),
        nybble.view_experts(_spec(down_spec), count, down),
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        expert_map=expert_map,
        gated=gated,
        limit=limit,
        activation=activation,  # type: ignore[arg-type]
        precision=precision,  # type: ignore[arg-type]
    )


experts_operator = torch.library.custom_op("nybble::experts", experts, mutates_args=())


@experts_operator.register_fake
def _fake_experts(x: Tensor, *others: Any) -> Tensor:
    down_spec = others[6]
    return x.new_empty(*x.shape[:-1], _spec(down_spec).shape[0])
