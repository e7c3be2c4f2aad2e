"""A mixture-of-experts layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from nybble import Error, QuantizedMatrix

from . import _ops
from ._activations import DEFAULT_LIMIT, activate, checked
from ._weight import Options, PackedStack, as_bias


class Experts(torch.nn.Module):
    """The sum of each token's chosen experts, each down(activation(gate(x)) * up(x)).

    Args:
        gate_up: For each expert, what `nybble.interleave` makes; or only up, for no gate.
        down: For each expert.
        activation: A name that `nybble.matmul` knows, or a module that takes gate_up's result.
        gate_up_bias, down_bias: A row for each expert.
        limit: Of "clamped_swiglu".
        expert_map: For each of the router's ids, one of these experts, or -1 for none.
        options: As for `Linear`.
    """

    gate_up_proj_bias: torch.nn.Parameter | None
    down_proj_bias: torch.nn.Parameter | None

    def __init__(
        self,
        gate_up: Sequence[QuantizedMatrix],
        down: Sequence[QuantizedMatrix],
        activation: str | torch.nn.Module = "silu",
        gate_up_bias: Any = None,
        down_bias: Any = None,
        *,
        limit: float = DEFAULT_LIMIT,
        expert_map: Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        self.gate_up_proj = PackedStack(gate_up, **options)
        self.down_proj = PackedStack(down, **options)
        self.num_experts, rows, _ = self.gate_up_proj.shape
        count, outputs, width = self.down_proj.shape
        if count != self.num_experts or rows not in (width, 2 * width):
            raise Error(
                f"gate_up is {self.num_experts} matrices of {rows} rows; "
                f"expected {count} of {2 * width} or {width}, to fit down"
            )
        self.gated = rows != width
        self.activation = (
            activation
            if isinstance(activation, torch.nn.Module)
            else checked(activation, self.gated)
        )
        self.limit = float(limit)
        self.register_parameter("gate_up_proj_bias", as_bias(gate_up_bias, (count, rows), options))
        self.register_parameter("down_proj_bias", as_bias(down_bias, (count, outputs), options))
        self.expert_map: Tensor | None = None
        if expert_map is not None:
            # No state holds the map, so it must keep its values while the weights have none.
            device = "cpu" if self.down_proj.packed.is_meta else self.down_proj.device
            self.expert_map = torch.tensor(expert_map, dtype=torch.int32, device=device)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        # As a buffer, DistributedDataParallel would give every rank the first one's map.
        if self.expert_map is not None and not self.down_proj.packed.is_meta:
            self.expert_map = self.expert_map.to(self.down_proj.device)
        return self

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes [..., H] and twice [..., top_k]. An id of no expert here adds nothing."""
        x = hidden_states.to(_ops.product_type(hidden_states))
        ids, weights = top_k_index, top_k_weights
        gate_up, down = self.gate_up_proj, self.down_proj
        biases = self.gate_up_proj_bias, self.down_proj_bias
        if (
            not isinstance(self.activation, str)
            or not (gate_up.has_one_spec and down.has_one_spec)
            or gate_up.activations is not None
            or _ops.needs_gradient(x, weights, *biases)
        ):
            return self._one_by_one(x, ids, weights)
        y: Tensor = (_ops.experts if _ops.is_unobserved(x) else torch.ops.nybble.experts)(
            x,
            ids,
            weights,
            self.num_experts,
            gate_up.packed,
            gate_up.specs[0],
            down.packed,
            down.specs[0],
            *biases,
            self.expert_map,
            self.activation,
            self.gated,
            self.limit,
            gate_up.precision,
        )
        return y

    def _one_by_one(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """What the grouped kernels cannot do. The host waits to learn each expert's tokens."""
        leading = x.shape[:-1]
        x, ids, weights = (t.reshape(leading.numel(), t.shape[-1]) for t in (x, ids, weights))
        if self.expert_map is not None:
            known = (ids >= 0) & (ids < len(self.expert_map))
            ids = torch.where(known, self.expert_map[ids * known], -1)
        y = x.new_zeros(len(x), self.down_proj.shape[1], dtype=torch.float32)
        # With expert 0, y depends on x even if no token came here, and every rank goes backward.
        for expert in sorted({0, *ids.flatten().tolist()} & {*range(self.num_experts)}):
            tokens, choices = torch.where(ids == expert)
            outputs = self._expert(expert, x[tokens])
            y.index_add_(0, tokens, outputs.float() * weights[tokens, choices, None].float())
        return y.to(x.dtype).view(*leading, y.shape[1])

    def _expert(self, index: int, x: Tensor) -> Tensor:
        first, second = (
            None if bias is None else bias[index]
            for bias in (self.gate_up_proj_bias, self.down_proj_bias)
        )
        sums = self.gate_up_proj.multiply(x, first, index=index)
        if isinstance(self.activation, str):
            hidden = activate(sums, self.activation, self.gated, self.limit)
        else:
            hidden = self.activation(sums)
        return self.down_proj.multiply(hidden, second, index=index)

    def extra_repr(self) -> str:
        return f"activation={self.activation}" if isinstance(self.activation, str) else ""
