"""Replacing a model's float layers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

import nybble
from nybble import Error, QuantizedMatrix

from . import _architecture as architecture
from ._activations import DEFAULT_LIMIT, recognize
from ._architecture import MLP, QKV, as_rows_of_outputs, child_name, weight_names
from ._experts import Experts
from ._fused import Fused, GatedMLP, ModelMLP, fuse_attention
from ._hooks import refuse_altered
from ._linear import Linear
from ._weight import Options

#: Gives a parameter's matrix, or one expert's. That may come as gate and up apart.
Source = Callable[[int | None], list[QuantizedMatrix]]

#: Joining matrices with unlike groups or act-orders pads them. Beyond this, they stay apart.
_MOST_GROWTH = 1.1


@contextmanager
def _within(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{name}: {error}", error.kind) from None


def _joined(
    join: Callable[[], QuantizedMatrix], parts: Sequence[QuantizedMatrix]
) -> QuantizedMatrix | None:
    try:
        whole = join()
    except Error:  # Their codes differ.
        return None
    return whole if whole.nbytes <= _MOST_GROWTH * sum(q.nbytes for q in parts) else None


def _joined_bias(
    join: Callable[[list[Tensor]], Tensor], layers: Sequence[Any], parts: Sequence[QuantizedMatrix]
) -> Tensor | None:
    given = next((layer.bias for layer in layers if layer.bias is not None), None)
    if given is None:
        return None
    biases = [
        given.new_zeros(q.shape[0]) if layer.bias is None else layer.bias
        for layer, q in zip(layers, parts, strict=True)
    ]
    return torch.nn.Parameter(join(biases), given.requires_grad)


def _alternate(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(parts), dim=-1).flatten(-2)


class Converter:
    """Replaces each module whose weights have sources, reading one module's at a time."""

    def __init__(
        self,
        sources: dict[str, Source],
        fuse: bool,
        options: Options,
        advance: Callable[[], object] = lambda: None,
    ) -> None:
        # By parameter. Each is dropped once read, with the floats that it holds.
        self._sources = sources
        self._fuse = fuse
        self._options = options
        self._advance = advance
        self._replaced: WeakKeyDictionary[Module, Module] = WeakKeyDictionary()

    def convert(self, model: Module) -> None:
        for name, module in model.named_modules():
            if self._has_source(name, module):
                refuse_altered(name, module)
        self._convert_children("", model)

    def _converted(self, name: str, module: Module) -> Module:
        """The module's replacement, or the module with its children replaced."""
        if module in self._replaced:
            return self._replaced[module]
        new: Module | None = None
        if self._has_source(name, module):
            is_experts = architecture.is_experts(module)
            new = self._experts(name, module) if is_experts else self._linear(name, module)
        elif self._can_fuse(name, MLP):
            new = self._mlp(name, module)
        elif self._can_fuse(name, QKV) and architecture.is_self_attention(name, module):
            self._attention(name, module)
        if new is not None:
            self._replaced[module] = new.train(module.training)
            return new
        self._convert_children(name, module)
        return module

    def _convert_children(self, name: str, module: Module) -> None:
        for key in module._modules:
            if (child := module._modules[key]) is not None:
                module._modules[key] = self._converted(child_name(name, key), child)

    def _has_source(self, name: str, module: Module) -> bool:
        return any(child_name(name, weight) in self._sources for weight in weight_names(module))

    def _can_fuse(self, name: str, children: Sequence[str]) -> bool:
        keys = (child_name(name, f"{child}.weight") for child in children)
        return self._fuse and all(key in self._sources for key in keys)

    def _options_for(self, weight: Any) -> Options:
        return {"device": weight.device, "dtype": weight.dtype, **self._options}

    def _read(
        self, name: str, module: Module, weight: str = "weight", expert: int | None = None
    ) -> list[QuantizedMatrix]:
        key = child_name(name, weight)
        with _within(key):
            parts = self._sources[key](expert)
            n, k = as_rows_of_outputs(module, getattr(module, weight), expert).shape
            if any(q.shape != (n // len(parts), k) for q in parts):
                shapes = " and ".join(str(q.shape) for q in parts)
                raise Error(f"its shape is {shapes}; the model expects {(n, k)}", "bad_file")
        return parts

    def _read_children(
        self, name: str, module: Module, children: Sequence[str]
    ) -> tuple[list[Any], list[QuantizedMatrix]]:
        """The layers and their matrices, which are kept in case they cannot be joined."""
        layers = [module.get_submodule(child) for child in children]
        parts = []
        for child, layer in zip(children, layers, strict=True):
            (q,) = self._read(child_name(name, child), layer)
            self._sources[child_name(name, f"{child}.weight")] = partial(_as_it_is, q)
            parts.append(q)
        return layers, parts

    def _finish(self, name: str, weights: Iterable[str]) -> None:
        for weight in weights:
            del self._sources[child_name(name, weight)]
            self._advance()

    def _linear(self, name: str, module: Module) -> Linear:
        (q,) = self._read(name, module)
        layer = Linear(q, module.bias, **self._options_for(module.weight))
        self._finish(name, ["weight"])
        return layer

    def _attention(self, name: str, module: Module) -> None:
        layers, parts = self._read_children(name, module, QKV)
        if (qkv := _joined(partial(nybble.concatenate, parts), parts)) is None:
            return
        edges = pairwise(accumulate((q.shape[0] for q in parts), initial=0))
        rows = {child: range(*edge) for child, edge in zip(QKV, edges, strict=True)}
        bias = _joined_bias(torch.cat, layers, parts)
        fuse_attention(module, Fused(qkv, bias, rows, **self._options_for(layers[0].weight)))
        for child in (*QKV, "qkv_proj"):
            module.get_submodule(child).train(module.training)
        self._finish(name, (f"{child}.weight" for child in QKV))

    def _mlp(self, name: str, module: Module) -> GatedMLP | None:
        if (activation := architecture.mlp_activation(module)) is None:
            return None
        layers, (gate, up, down) = self._read_children(name, module, MLP)
        if (gate_up := _joined(partial(nybble.interleave, gate, up), [gate, up])) is None:
            return None
        bias = _joined_bias(_alternate, layers[:2], [gate, up])
        options = self._options_for(layers[0].weight)
        mlp = ModelMLP(gate_up, down, activation, bias, layers[2].bias, **options)
        self._finish(name, (f"{child}.weight" for child in MLP))
        return mlp

    def _experts(self, name: str, module: Any) -> Experts:
        first, second = weight_names(module)
        in_halves = module.has_gate and module.is_concatenated
        gate_up, down = [], []
        for expert in range(len(module.down_proj)):
            parts = self._read(name, module, first, expert)
            if in_halves and len(parts) == 1:
                half = parts[0].shape[0] // 2
                parts = [parts[0][:half], parts[0][half:]]
            with _within(f"{name}, expert {expert}"):
                gate_up.append(nybble.interleave(*parts) if in_halves else parts[0])
            down += self._read(name, module, second, expert)

        biases = [
            getattr(module, f"{w}_bias") if module.has_bias else None for w in (first, second)
        ]
        if in_halves and (halves := biases[0]) is not None:
            biases[0] = torch.nn.Parameter(_alternate(halves.chunk(2, -1)), halves.requires_grad)
        between = architecture.ExpertActivation(module)
        limit = getattr(module, "limit", None) or DEFAULT_LIMIT
        activation = recognize(between, gate_up[0].shape[0], module.has_gate, limit) or between
        options = self._options_for(module.down_proj)
        experts = Experts(gate_up, down, activation, *biases, limit=limit, **options)
        self._finish(name, (first, second))
        return experts


def _as_it_is(q: QuantizedMatrix, expert: int | None) -> list[QuantizedMatrix]:
    return [q]


def quantizing(module: Module, weight: Any, format: str) -> Source:
    """The source that rounds a float weight, which is laid out as the module has it."""
    return lambda expert: [nybble.quantize(as_rows_of_outputs(module, weight, expert), format)]


def float_sources(model: Module, format: str, keep_float: Sequence[str]) -> dict[str, Source]:
    return {
        child_name(name, weight): quantizing(module, getattr(module, weight), format)
        for name, module in architecture.worth_quantizing(model, keep_float)
        for weight in weight_names(module)
    }
