"""Layers cut over the ranks of a `torch.distributed` group. Each rank holds only its own part.

A weight may be a `QuantizedMatrix`, or `checkpoint.stored(name)`, of which only that part is read.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

import nybble
from nybble import Error, QuantizedMatrix, StoredMatrix

from ._activations import DEFAULT_LIMIT
from ._experts import Experts
from ._linear import Linear
from ._ops import needs_gradient, product_type
from ._weight import Options, PackedWeight, as_bias

__all__ = ["ColumnParallelLinear", "ExpertParallel", "RowParallelLinear"]

Weight = QuantizedMatrix | StoredMatrix
Group: TypeAlias = dist.ProcessGroup | None


def _default_cuts(size: int, ranks: int) -> list[int]:
    """Nearly even, and between groups of columns where that keeps them so."""
    unit = math.gcd(size, 128)
    while unit > 1 and size // unit < 8 * ranks:
        unit //= 2
    return [size // unit * rank // ranks * unit for rank in range(ranks + 1)]


class _Sharded(torch.nn.Module):
    """Rank r has the part from `cuts[r]` up to `cuts[r + 1]` of an axis."""

    def __init__(self, size: int, cuts: Sequence[int] | None, group: Group) -> None:
        super().__init__()
        ranks = dist.get_world_size(group)
        if ranks < 1:
            raise Error("this process is not in group; expected one of its ranks")
        self.group = group
        self.rank = dist.get_rank(group)
        self.cuts = _default_cuts(size, ranks) if cuts is None else list(cuts)
        rising = all(begin < end for begin, end in pairwise(self.cuts))
        if len(self.cuts) != ranks + 1 or (self.cuts[0], self.cuts[-1]) != (0, size) or not rising:
            raise Error(
                f"the cuts are {self.cuts}; expected {ranks + 1} that rise from 0 to {size}, "
                f"so that each of {ranks} ranks has a part"
            )
        self.begin, self.end = self.cuts[self.rank : self.rank + 2]

    def _own_rows(self, bias: Any) -> Any:
        if bias is None:
            return None
        if len(bias) != self.cuts[-1]:
            raise Error(f"a bias has {len(bias)} rows; expected the whole layer's {self.cuts[-1]}")
        own = bias[self.begin : self.end]
        is_parameter = isinstance(bias, torch.nn.Parameter)
        return torch.nn.Parameter(own, bias.requires_grad) if is_parameter else own

    def _shared(self, x: Tensor) -> Tensor:
        """For an input that every rank uses."""
        if not needs_gradient(x):
            return x
        shared: Tensor = _SumBackward.apply(x, self.group)
        return shared

    def _sum(self, part: Tensor) -> Tensor:
        """In float32, so that the error does not grow with the ranks. It may overwrite `part`."""
        total = part.float()
        if needs_gradient(total):
            total = _SumForward.apply(total, self.group)
        else:
            dist.all_reduce(total, group=self.group)
        return total

    def extra_repr(self) -> str:
        return f"rank={self.rank}, cuts={self.cuts}"


def _summed(part: Tensor, group: Group) -> Tensor:
    total = part.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(part.dtype)


class _SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        return _summed(part, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


class _SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _summed(grads[0], ctx.group), None


class ColumnParallelLinear(_Sharded):
    """Each rank computes some of the outputs, from the whole input.

    Args:
        q, bias: Of the whole layer.
        gather_output: If false, each rank returns only its own outputs, and nothing is sent.
        cuts: Where each rank's outputs begin, and then N.
        options: As for `Linear`.
    """

    def __init__(
        self,
        q: Weight,
        bias: Any = None,
        *,
        gather_output: bool = True,
        cuts: Sequence[int] | None = None,
        group: Group = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(q.shape[0], cuts, group)
        self.gather_output = gather_output
        self.shard = Linear(q[self.begin : self.end], self._own_rows(bias), **options)

    def forward(self, x: Tensor) -> Tensor:
        own: Tensor = self.shard(self._shared(x))
        if not self.gather_output:
            return own
        # The collective takes parts of one size.
        widths = [end - begin for begin, end in pairwise(self.cuts)]
        padded = torch.nn.functional.pad(own.detach(), (0, max(widths) - widths[self.rank]))
        gathered = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(gathered, padded, group=self.group)
        parts = [part[..., :width] for part, width in zip(gathered, widths, strict=True)]
        parts[self.rank] = own  # With its gradient.
        return torch.cat(parts, dim=-1)


class RowParallelLinear(_Sharded):
    """Each rank multiplies some of the inputs, and all ranks get the sum.

    Args:
        q, bias: Of the whole layer.
        input_is_parallel: If true, each rank is given only its own inputs.
        cuts: Where each rank's inputs begin, and then K.
        options: As for `Linear`.
    """

    bias: torch.nn.Parameter | None

    def __init__(
        self,
        q: Weight,
        bias: Any = None,
        *,
        input_is_parallel: bool = False,
        cuts: Sequence[int] | None = None,
        group: Group = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(q.shape[1], cuts, group)
        self.input_is_parallel = input_is_parallel
        self.shard = PackedWeight(q[:, self.begin : self.end], **options)
        self.register_parameter("bias", as_bias(bias, q.shape[:1], options))

    def forward(self, x: Tensor) -> Tensor:
        if not self.input_is_parallel:
            if x.shape[-1] != self.cuts[-1]:
                raise Error(
                    f"x has shape {tuple(x.shape)}; expected it to end in {self.cuts[-1]}, "
                    "or input_is_parallel=True"
                )
            x = self._shared(x)[..., self.begin : self.end]
        total = self._sum(self.shard.multiply(x, out_dtype=torch.float32))
        return (total if self.bias is None else total + self.bias).to(product_type(x))


class ExpertParallel(_Sharded):
    """Each rank runs some of the experts on the same tokens, and all ranks get the sum.

    Args:
        gate_up: For every expert of the layer: the pair (gate, up), or as for `Experts`.
        cuts: Each rank's first expert, and then their number.
        down, activation, gate_up_bias, down_bias, limit, options: As for `Experts`.
    """

    def __init__(
        self,
        gate_up: Sequence[Weight | tuple[Weight, Weight]],
        down: Sequence[Weight],
        activation: str | torch.nn.Module = "silu",
        gate_up_bias: Any = None,
        down_bias: Any = None,
        *,
        limit: float = DEFAULT_LIMIT,
        cuts: Sequence[int] | None = None,
        group: Group = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(len(down), cuts, group)
        if len(gate_up) != len(down):
            raise Error(f"gate_up has {len(gate_up)} experts; expected down's {len(down)}")
        own = range(self.begin, self.end)
        self.shard = Experts(
            [_read(gate_up[expert]) for expert in own],
            [_read(down[expert]) for expert in own],
            activation,
            self._own_rows(gate_up_bias),
            self._own_rows(down_bias),
            limit=limit,
            expert_map=[own.index(e) if e in own else -1 for e in range(len(down))],
            **options,
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        part = self.shard(self._shared(hidden_states), top_k_index, self._shared(top_k_weights))
        return self._sum(part).to(part.dtype)


def _read(weight: Weight | tuple[Weight, Weight]) -> QuantizedMatrix:
    return nybble.interleave(*(q[:] for q in weight)) if isinstance(weight, tuple) else weight[:]
