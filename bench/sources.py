"""Tensors of noise, laid out as each convention's checkpoints have them."""

from collections.abc import Callable
from typing import Any

import numpy as np

Parts = dict[str, Any]
Noise = Callable[[str, int, int], Any]  # From the name of a type, rows and columns.

# The weights and the bytes of one block.
GGUF_BLOCKS = {
    **{"q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34)},
    **{"q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176)},
    **{"q6_k": (256, 210), "iq4_nl": (32, 18), "iq4_xs": (256, 136)},
}


def host_noise(dtype: str, rows: int, cols: int) -> Any:
    """Positive and finite in every float type."""
    import ml_dtypes  # noqa: F401 (it gives NumPy the names of the small floats)

    size = (rows, cols * np.dtype(dtype).itemsize)
    return np.random.default_rng(0).integers(1, 120, size, np.uint8).view(dtype)


def sources(n: int, k: int, noise: Noise = host_noise) -> dict[str, Callable[[], Parts]]:
    """What makes the arguments of `from_tensors`. Each name starts with its convention."""

    def groups(bits: int) -> Parts:
        return {
            "qzeros": noise("int32", k // 128, n * bits // 32),
            "scales": noise("float16", k // 128, n),
        }

    def gptq(bits: int) -> Parts:
        return {"qweight": noise("int32", k * bits // 32, n), "bits": bits, **groups(bits)}

    def small_floats(bits: int, group: int) -> Parts:
        return {"codes": noise("uint8", n, k * bits // 8), "scales": noise("uint8", n, k // group)}

    def blocks(weights: int, size: int) -> Callable[[], Parts]:
        return lambda: {"blocks": noise("uint8", n, k // weights * size)}

    return {
        "gptq": lambda: gptq(4),
        "gptq 2 bits": lambda: gptq(2),
        "gptq 3 bits": lambda: gptq(3),
        "gptq 8 bits": lambda: gptq(8),
        "gptq act-order": lambda: (
            gptq(4) | {"g_idx": np.random.default_rng(0).permutation(k) // 128}
        ),
        "awq": lambda: {"qweight": noise("int32", k, n // 8), **groups(4)},
        "pack-quantized": lambda: {
            "weight_packed": noise("int32", n, k // 8),
            "weight_scale": noise("bfloat16", n, k // 128),
            "weight_shape": (n, k),
            "bits": 4,
        },
        "int8": lambda: {"codes": noise("int8", n, k), "scales": noise("float16", n, 1)},
        "matmul_nbits": lambda: {
            "B": noise("uint8", n, k // 2).reshape(n, k // 32, 16),
            "scales": noise("float32", n, k // 32),
            **{"N": n, "K": k, "block_size": 32},
        },
        "bitsandbytes": lambda: {
            "weight": noise("uint8", n * k // 2, 1),
            "absmax": noise("float32", 1, n * k // 64)[0],
            "quant_map": np.linspace(-1, 1, 16, dtype=np.float32),
            **{"rows": n, "cols": k, "blocksize": 64},
        },
        "nvfp4": lambda: small_floats(4, 16) | {"global_scale": np.ones(1, np.float32)},
        "mxfp4": lambda: small_floats(4, 32),
        "mxfp6": lambda: small_floats(6, 32),
        "mxfp8": lambda: small_floats(8, 32),
        "fp8": lambda: {"codes": noise("float8_e4m3fn", n, k), "scales": noise("float32", n, 1)},
        "fp8-block": lambda: {
            "codes": noise("float8_e4m3fn", n, k),
            "scales": noise("float32", -(-n // 128), k // 128),
        },
        **{name: blocks(*block) for name, block in GGUF_BLOCKS.items()},
    }
