"""The kernels' activations as torch functions: for gradients, and to recognize a model's own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from nybble import Error

from ._hooks import is_altered

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
CLAMPED_SWIGLU = "clamped_swiglu"
DEFAULT_LIMIT = 7.0


def names(gated: bool) -> list[str]:
    return [*FUNCTIONS, CLAMPED_SWIGLU] if gated else [*FUNCTIONS]


def checked(name: str, gated: bool) -> str:
    if name not in names(gated):
        raise Error(f"activation is {name!r}; expected one of {names(gated)}")
    return name


def activate(sums: Tensor, name: str, gated: bool, limit: float = DEFAULT_LIMIT) -> Tensor:
    """What `nybble.matmul` does last. If `gated`, gate and up alternate along the last axis."""
    if not gated:
        return FUNCTIONS[name](sums)
    gate, up = sums[..., 0::2], sums[..., 1::2]
    if name != CLAMPED_SWIGLU:
        return FUNCTIONS[name](gate) * up
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-limit, limit) + 1)


class ScaledActivation(torch.nn.Module):
    """Divides by the factors that AWQ has multiplied into the next layer's columns."""

    scales: Tensor

    def __init__(self, activation: torch.nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.activation = activation
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation(x)
        return y / self.scales


def recognize(
    module: torch.nn.Module, width: int, gated: bool, limit: float = DEFAULT_LIMIT
) -> str | None:
    """The activation that `module` computes, if the kernels have it.

    Models implement one function under many names, and add clamps without changing the name, so
    this compares values, of every magnitude that occurs.
    """
    if module.state_dict() or any(map(is_altered, module.modules())):
        return None
    with torch.device("cpu"):
        generator = torch.Generator().manual_seed(0)
        sums = torch.randn(16, width, generator=generator, dtype=torch.float64)
        sums *= torch.logspace(-1, 4, len(sums))[:, None]
    found = module(sums.clone()).double()
    for name in names(gated):
        expected = activate(sums, name, gated, limit)
        if found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-5, atol=1e-6):
            return name
    return None
