"""Projections of one input, computed as one product.

Each keeps a module under its usual name, so that a model's own code and adapters find it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from nybble import Error, QuantizedMatrix, RmsNorm

from ._activations import FUNCTIONS, checked
from ._hooks import is_altered
from ._linear import Linear
from ._ops import normalize
from ._weight import Options, PackedWeight, as_bias


class Fused(torch.nn.Module):
    """The joined weights, and where each projection's rows are."""

    bias: torch.nn.Parameter | None

    def __init__(
        self, q: QuantizedMatrix, bias: Any, rows: Mapping[str, range], **options: Unpack[Options]
    ) -> None:
        super().__init__()
        self.weight = PackedWeight(q, **options)
        self.register_parameter("bias", as_bias(bias, q.shape[:1], options))
        self.rows = {name: (span.start, span.stop, span.step) for name, span in rows.items()}
        # While `sharing`, this holds the latest input and its product.
        self._latest: list[tuple[Tensor, Tensor] | None] = [None]
        self._sharing = [False]

    def share(self, sharing: bool) -> None:
        """Outside of one call of the parent, an input that is seen again may have changed."""
        self._sharing[0], self._latest[0] = sharing, None

    def project(self, name: str, x: Tensor) -> Tensor:
        latest = self._latest[0]  # Read once, as another thread may replace it.
        if latest is None or latest[0] is not x:
            latest = (x, self.weight.multiply(x, self.bias))
            if self._sharing[0]:
                self._latest[0] = latest
        start, stop, step = self.rows[name]
        return latest[1][..., start:stop:step]


class WeightFacts(NamedTuple):
    """What adapters ask of a weight."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Projection(torch.nn.Linear):
    """Some rows of a `Fused`."""

    fused: Fused

    def __init__(self, fused: Fused, name: str) -> None:
        torch.nn.Module.__init__(self)
        self.__dict__["fused"] = fused  # Not a child, or it would be saved once for each.
        self.name = name
        self.in_features = fused.weight.shape[1]
        self.out_features = len(range(*fused.rows[name]))

    @property
    def weight(self) -> WeightFacts:
        shape = torch.Size((self.out_features, self.in_features))
        return WeightFacts(shape, self.fused.weight.dtype, self.fused.weight.device)

    @property
    def bias(self) -> Tensor | None:
        whole = self.fused.bias
        return None if whole is None else whole[slice(*self.fused.rows[self.name])]

    def forward(self, input: Tensor) -> Tensor:
        return self.fused.project(self.name, input)


def _start_sharing(attention: Any, args: Any) -> None:
    attention.qkv_proj.share(True)


def _stop_sharing(attention: Any, args: Any, result: Any) -> None:
    attention.qkv_proj.share(False)


def fuse_attention(attention: torch.nn.Module, qkv: Fused) -> None:
    """Has the first projection that the module calls compute the others too."""
    attention.qkv_proj = qkv
    for name in qkv.rows:
        setattr(attention, name, Projection(qkv, name))
    attention.register_forward_pre_hook(_start_sharing)
    attention.register_forward_hook(_stop_sharing, always_call=True)


class GatedMLP(torch.nn.Module):
    """down(activation(gate(x)) * up(x)), in two kernels.

    Args:
        gate_up: The two matrices as `nybble.interleave` joins them. Their bias alternates too.
        down: The third.
        activation: "silu", "gelu", "gelu_tanh" or "relu".
        options: As for `Linear`.
    """

    def __init__(
        self,
        gate_up: QuantizedMatrix,
        down: QuantizedMatrix,
        activation: str = "silu",
        gate_up_bias: Any = None,
        down_bias: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        self.activation = checked(activation, gated=False)
        self.down_proj = Linear(down, down_bias, **options)
        n = 2 * self.down_proj.in_features
        rows = {"gate_proj": range(0, n, 2), "up_proj": range(1, n, 2)}
        self.gate_up_proj = Fused(gate_up, gate_up_bias, rows, **options)
        if gate_up.shape[0] != n:
            raise Error(f"gate_up has {gate_up.shape[0]} rows; expected {n}, twice down's columns")
        self.gate_proj = Projection(self.gate_up_proj, "gate_proj")
        self.up_proj = Projection(self.gate_up_proj, "up_proj")

    def forward(self, x: Tensor, norm: RmsNorm | None = None) -> Tensor:
        """`norm` is applied to the input first."""
        fused, gate, up = self.gate_up_proj, self.gate_proj, self.up_proj
        if _is_untouched(gate) and _is_untouched(up):
            hidden = fused.weight.multiply(x, fused.bias, self.activation, gated=True, norm=norm)
        else:
            x = x if norm is None else normalize(x, *norm)
            fused.share(True)
            try:
                hidden = FUNCTIONS[self.activation](gate(x)) * up(x)
            finally:
                fused.share(False)
        y: Tensor = self.down_proj(hidden)
        return y

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


class ModelMLP(GatedMLP):
    """One that replaces a model's own, whose callers may pass the input by its name there."""

    def forward(self, *args: Any, norm: RmsNorm | None = None, **named: Any) -> Tensor:
        (x,) = *args, *named.values()
        return super().forward(x, norm)


def _is_untouched(module: torch.nn.Module) -> bool:
    """False once an adapter has wrapped the projection, or a hook waits for its call."""
    return type(module) is Projection and not is_altered(module)
