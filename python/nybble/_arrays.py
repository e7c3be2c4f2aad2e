"""The ways of each array library, for the compiled module to call. None but NumPy is imported."""

import sys
from functools import cache
from typing import Any

import numpy as np

from ._error import Error

ndarray = np.ndarray

_FLOAT_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_DLPACK_CUDA_DEVICES = (2, 13)
_DLPACK_DEFAULT_STREAM = 1


def is_float_name(name: str) -> bool:
    return name in _FLOAT_NAMES or name.rpartition(".")[2] in _FLOAT_NAMES.values()


@cache
def float_name(dtype: Any) -> str:
    """The name of a float type, however NumPy, torch or the nybble command spells it."""
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
    name = _FLOAT_NAMES.get(name, name)
    if name not in _FLOAT_NAMES.values():
        raise Error(f"out_dtype is {dtype!r}; expected float32, float16 or bfloat16")
    return name


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)


def is_torch(array: object) -> bool:
    return hasattr(array, "new_empty")


def refuse_autograd(**arrays: object) -> None:
    """A result that is cut off from the graph would make a backward pass wrong in silence."""
    for name, array in arrays.items():
        if getattr(array, "requires_grad", False):
            torch = sys.modules.get("torch")
            if torch is not None and torch.is_grad_enabled():
                raise Error(
                    f"{name} requires a gradient, which nybble does not compute; "
                    f"call it under torch.no_grad(), or pass {name}.detach()"
                )


@cache
def torch_dtype(name: str) -> Any:
    return getattr(sys.modules["torch"], name)


def adopt(x: Any, result: Any) -> Any:
    """A DLPack array as one of the kind of `x`, where its library can make one."""
    if hasattr(x, "__array_namespace__"):
        return x.__array_namespace__().from_dlpack(result)
    library = sys.modules.get(type(x).__module__.partition(".")[0])
    return library.from_dlpack(result) if library and hasattr(library, "from_dlpack") else result


def contiguous(array: Any) -> Any:
    """An aligned row-major copy, or None where there is no standard way to one."""
    if isinstance(array, ndarray):
        return np.array(array, order="C")
    return array.detach().resolve_neg().contiguous() if is_torch(array) else None


def on_host(array: Any) -> Any:
    """torch knows devices that nybble does not. Other arrays are fetched by the compiled module."""
    return array.detach().cpu() if is_torch(array) and not array.is_meta else array


def capsule(array: Any) -> Any:
    """The array's DLPack capsule. On a GPU, its values are ready on the default stream."""
    if is_torch(array):
        array = array.detach().resolve_neg()
    on_gpu = array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    stream = _DLPACK_DEFAULT_STREAM if on_gpu else None
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # The protocol's way to learn that a producer predates versions.
        return array.__dlpack__(stream=stream)


def may_be_capturing() -> bool:
    """False if torch says that no CUDA graph is being captured."""
    torch = sys.modules.get("torch")
    if torch is None or torch.version.cuda is None:
        return True
    return bool(torch.cuda.is_current_stream_capturing())
