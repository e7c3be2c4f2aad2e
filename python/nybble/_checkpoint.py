"""Models on disk."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arrays import numpy_dtype
from ._core import QuantizedMatrix
from ._error import MissingLayerError

LayerKind = Literal["quantized", "float", "unsupported"]
_KINDS: tuple[LayerKind, ...] = ("quantized", "float", "unsupported")


def _decode(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class Layer(NamedTuple):
    """A weight matrix of a checkpoint."""

    kind: LayerKind
    source: str  #: How the file stores it: "gptq", "q4_k", "bf16".
    reason: str  #: Why it is unsupported.
    shape: tuple[int, int]
    experts: int  #: How many matrices are stacked, or 0 for a plain layer.
    projection: bool  #: A linear layer inside the model's blocks: no embedding, head or router.


class StoredMatrix:
    """A quantized layer that is still on disk. `[a:b]` and `[:, a:b]` read a shard of it."""

    def __init__(
        self, file: _core.Checkpoint, address: tuple[bytes, int | None], shape: tuple[int, int]
    ) -> None:
        self._file = file
        self._address = address
        self.shape = shape

    def __getitem__(self, key: slice | tuple[slice, slice]) -> QuantizedMatrix:
        return self._file.load_shard(*self._address, key, *self.shape)


class Checkpoint(Mapping[str, QuantizedMatrix]):
    """A model's quantized weights by name, each read from the file when it is asked for.

    Expert 3 of a stack has the key "name[3]". `layers` also lists what is float or unsupported.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = _core.Checkpoint(os.fspath(path))
        self.layers: Mapping[str, Layer] = {
            _decode(name): Layer(_KINDS[kind], _decode(source), _decode(reason), (n, k), *rest)
            for name, kind, source, reason, n, k, *rest in self._file.layers()
        }

    def _locate(self, key: object) -> tuple[str, int | None] | None:
        if not isinstance(key, str):
            return None
        if key in self.layers:
            return key, None
        name, _, index = key.removesuffix("]").rpartition("[")
        if key.endswith("]") and name in self.layers and index.isdecimal():
            return (name, int(index)) if int(index) < self.layers[name].experts else None
        return None

    def _address(self, key: str) -> tuple[bytes, int | None]:
        found = self._locate(key)
        if found is None:
            example = f"; its names are like {next(iter(self))!r}" if self else ""
            raise MissingLayerError(f"the checkpoint has no layer {key!r}{example}")
        return _encode(found[0]), found[1]

    def __getitem__(self, key: str) -> QuantizedMatrix:
        return self._file.load(*self._address(key))

    def get(self, key: str, default: Any = None) -> Any:
        """The quantized matrix, or `default` for any key that is not `in` the checkpoint."""
        return self[key] if key in self else default

    def __contains__(self, key: object) -> bool:
        found = self._locate(key)
        if found is None:
            return False
        layer = self.layers[found[0]]
        return layer.kind == "quantized" and (found[1] is None) == (layer.experts == 0)

    def __iter__(self) -> Iterator[str]:
        for name, layer in self.layers.items():
            if layer.kind == "quantized" and layer.experts:
                yield from (f"{name}[{expert}]" for expert in range(layer.experts))
            elif layer.kind == "quantized":
                yield name

    def __len__(self) -> int:
        return sum(
            layer.experts or 1 for layer in self.layers.values() if layer.kind == "quantized"
        )

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} quantized matrices>"

    def stored(self, key: str) -> StoredMatrix:
        """A quantized layer, of which nothing is read until it is sliced."""
        address = self._address(key)
        if key not in self:
            self[key]  # Raises the error that says why.
        return StoredMatrix(self._file, address, self.layers[_decode(address[0])].shape)

    def float_weight(self, key: str) -> NDArray[np.float32]:
        """A layer that is not quantized, as [N,K]."""
        return self._file.load_float(*self._address(key))

    def bias(self, key: str) -> NDArray[np.float32] | None:
        """A layer's bias, if it has one."""
        return self._file.bias(*self._address(key))

    def tensor_names(self) -> list[str]:
        """Every stored tensor, norms and the parts of quantized layers among them."""
        return [_decode(name) for name in self._file.tensor_names()]

    def tensor(self, name: str) -> NDArray[Any]:
        """A tensor as it is stored: a read-only view of the file."""
        data, dtype, shape = self._file.tensor(_encode(name))
        return data.view(numpy_dtype(dtype)).reshape(shape)


def load(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a Hugging Face folder, a .safetensors file or a .gguf file."""
    return Checkpoint(path)
