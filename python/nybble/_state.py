"""A quantized matrix as plain arrays, in a form that later versions and other machines can read."""

import copyreg
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arrays import on_host
from ._core import MatrixSpec, QuantizedMatrix
from ._error import Error
from ._weights import checked_matrix

_VERSION = 1


def to_state(q: QuantizedMatrix) -> dict[str, NDArray[np.uint8]]:
    """The version, the spec as text, and the planes of the canonical form.

    All are bytes, so that casting a model's floats to another type leaves them alone.
    """
    planes = _core.planes(checked_matrix("q", q))
    spec = np.array(bytearray(str(q.spec), "ascii"), np.uint8)
    return {"version": np.array([_VERSION], np.uint8), "spec": spec, **planes}


def from_state(state: Mapping[str, Any]) -> QuantizedMatrix:
    """The inverse of `to_state`. The arrays may have become torch tensors, on any device."""
    for name in ("version", "spec"):
        if name not in state:
            raise Error(f"the state lacks {name!r}; expected what nybble.to_state returns")
    arrays = {name: np.asarray(on_host(array)) for name, array in state.items()}
    if (version := arrays["version"].tolist()) != [_VERSION]:
        raise Error(f"the state's version is {version}; expected [{_VERSION}]", "unsupported")
    spec = MatrixSpec(arrays["spec"].tobytes().decode("ascii", "backslashreplace"))
    return _core.from_planes(spec, arrays)


from_state.__module__ = "nybble"  # Pickles name it, and this file may move.
copyreg.pickle(QuantizedMatrix, lambda q: (from_state, (to_state(q),)))
copyreg.pickle(MatrixSpec, lambda spec: (MatrixSpec, (str(spec),)))
