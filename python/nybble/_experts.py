"""A mixture-of-experts layer, and its stages."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from . import _core
from ._arrays import refuse_autograd
from ._core import MatrixSpec, PackedExperts, QuantizedMatrix
from ._error import Error
from ._matmul import Activation, Precision
from ._weights import checked_matrix, checked_spec

Array = TypeVar("Array")


def pack_experts(experts: Iterable[QuantizedMatrix], device: object = "cpu") -> PackedExperts:
    """Packs matrices of one spec into one buffer."""
    return _core.pack_experts([checked_matrix("an expert", q) for q in experts], str(device))


def expert_stride(spec: MatrixSpec, device: object = "cpu") -> int:
    """The bytes from one packed expert to the next."""
    return _core.expert_stride(checked_spec(spec), str(device))


def view_experts(spec: MatrixSpec, count: int, memory: Any) -> PackedExperts:
    """Experts in the caller's memory, where `pack(q, out=memory[e * stride :])` puts each."""
    return _core.view_experts(checked_spec(spec), count, memory)


class ExpertOrder(NamedTuple):
    """Choice j of token t is slot t * top_k + j. Sorting by expert gives each slot a position.

    Attributes:
        offsets: int32 [experts + 1]. Expert e has the positions from offsets[e] to offsets[e + 1].
        slots: int32 [slots]: the slot at each position, or -1.
        positions: int32, of the shape of the ids: each slot's position, or -1.
    """

    offsets: Any
    slots: Any
    positions: Any


def _checked(order: object) -> Any:
    if not isinstance(order, ExpertOrder):
        raise Error(f"order is of type {type(order).__name__}; expected that of sort_by_expert")
    return order


def sort_by_expert(ids: Any, experts: int, expert_map: Any = None) -> ExpertOrder:
    """Sorts the choices in `ids`, int32 or int64 [..., top_k].

    `expert_map`, of int32, takes each id to one of the `experts` that are here. A slot whose id or
    expert is out of range gets no position, and contributes zero.
    """
    return ExpertOrder(*_core.sort_by_expert(ids, experts, expert_map))


def expert_matmul(
    x: Array,
    p: PackedExperts,
    order: ExpertOrder,
    bias: Any = None,
    precision: Precision = "exact",
    *,
    gather: bool = False,
    activation: Activation | None = None,
    gated: bool = False,
    limit: float = 7.0,
    out: Array | None = None,
    batch_invariant: bool = False,
) -> Array:
    """Multiplies each position's row by its expert, and returns [slots, N].

    `x` has a row for each token with `gather`, and otherwise one for each position. `bias` is
    [experts, N]. Rows past the last position are not written.
    """
    refuse_autograd(x=x, out=out)
    epilogue = (activation, bool(gated), limit)
    return _core.expert_matmul(
        x, p, _checked(order), bias, precision, bool(gather), *epilogue, out, batch_invariant
    )


def combine_experts(
    outputs: Array, order: ExpertOrder, weights: Any, *, out: Array | None = None
) -> Array:
    """Sums each token's rows of `outputs` [slots, N], times their `weights` [..., top_k]."""
    refuse_autograd(outputs=outputs, weights=weights, out=out)
    return _core.combine_experts(outputs, _checked(order), weights, out)


def mixture_of_experts(
    x: Array,
    ids: Any,
    weights: Any,
    gate_up: PackedExperts,
    down: PackedExperts,
    *,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    activation: Activation | None = "silu",
    gated: bool = True,
    limit: float = 7.0,
    expert_map: Any = None,
    precision: Precision = "exact",
    out: Array | None = None,
    batch_invariant: bool = False,
) -> Array:
    """The whole layer: sort, gate and up, activation, down, and the weighted sum.

    `x` is [..., H], and `ids` and `weights` are [..., top_k]. Each of `gate_up` is [2I, H], as
    `interleave` makes it, and each of `down` [H, I].
    """
    refuse_autograd(x=x, weights=weights, out=out)
    experts = (gate_up, down, gate_up_bias, down_bias, activation, bool(gated), limit)
    return _core.mixture_of_experts(
        x, ids, weights, *experts, expert_map, precision, out, batch_invariant
    )
