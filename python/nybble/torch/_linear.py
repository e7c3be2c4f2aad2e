"""The linear layer."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from nybble import QuantizedMatrix, RmsNorm

from ._weight import Options, PackedWeight, as_bias


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` with frozen, quantized weights. Gradients reach its input and its bias.

    Args:
        q: The weights, [out_features, in_features].
        bias: [out_features], as a tensor or a NumPy array.
        device: By default, torch's default device.
        dtype: Of the bias. The result has the type of the input, or autocast's.
        precision: "fast" lets the input be quantized on the fly, where that is quicker.
        activations: A format, such as "nvfp4", to which the input is always rounded.
    """

    weight: PackedWeight

    def __init__(self, q: QuantizedMatrix, bias: Any = None, **options: Unpack[Options]) -> None:
        # It is a torch.nn.Linear for the sake of libraries that look for those, such as PEFT.
        torch.nn.Module.__init__(self)
        self.weight = PackedWeight(q, **options)
        self.out_features, self.in_features = q.shape
        self.register_parameter("bias", as_bias(bias, q.shape[:1], options))

    def forward(self, input: Tensor, norm: RmsNorm | None = None) -> Tensor:
        """`norm` is applied to the input first, in the same call."""
        weight: PackedWeight = self._modules["weight"]  # A microsecond sooner than self.weight.
        return weight.multiply(input, self.bias, norm=norm)
