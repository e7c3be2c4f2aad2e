"""PyTorch layers and transformers models on nybble's kernels.

>>> model = nybble.torch.from_pretrained("Qwen/Qwen3-8B-AWQ", device="cuda")
>>> nybble.torch.quantize_(float_model, "int4-g128")
"""

from ._experts import Experts
from ._fused import GatedMLP
from ._linear import Linear
from ._models import from_pretrained, quantize_
from ._weight import PackedWeight

__all__ = ["Experts", "GatedMLP", "Linear", "PackedWeight", "from_pretrained", "quantize_"]
