"""The two ways to a quantized model: from one in memory, and from a checkpoint."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch

import nybble
from nybble import Error

from ._architecture import transformers_models, weight_names
from ._convert import Converter, float_sources
from ._weight import Options, Precision, check_arithmetic

Model = TypeVar("Model", bound=torch.nn.Module)

_HUB_ARGUMENTS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
#: With these, transformers would allocate the dense weights, or mean other files than we read.
_REFUSED_ARGUMENTS = {
    "device_map": "device",
    "tp_plan": "device",
    "quantization_config": "format",
    "subfolder": "the weights' own path",
    "variant": "the weights' own path",
}


def quantize_(
    model: Model,
    format: str,
    *,
    activations: str | None = None,
    precision: Precision = "exact",
    keep_float: Iterable[str] = (),
    fuse: bool = False,
) -> Model:
    """Swaps the model's linear layers and experts for quantized ones, in place, and returns it.

    Routers, tied weights and PEFT's adapters stay float. So do a transformers model's output layer
    and the layers that it keeps in float32.

    Args:
        format: Of the weights, such as "int4-g128" or "nvfp4".
        activations: A format to which each layer's input is rounded.
        precision: "fast" lets inputs be quantized on the fly, where that is quicker.
        keep_float: Layers whose names contain one of these stay float too.
        fuse: Joins q, k and v, and gate and up, as `from_pretrained` does.
    """
    check_arithmetic(precision, activations)
    if weight_names(model):
        raise Error(
            "model is a single layer, which cannot be replaced in place; expected its parent, "
            "or use nybble.torch.Linear(nybble.quantize(layer.weight, format), layer.bias)"
        )
    if not (sources := float_sources(model, format, _as_tuple(keep_float))):
        raise Error("model has no float linear layer to quantize; expected at least one")
    options: Options = {"precision": precision, "activations": activations}
    Converter(sources, fuse, options).convert(model)
    for each in transformers_models(model):
        from ._transformers import mark_as_quantized

        mark_as_quantized(each)
    return model


def from_pretrained(
    path_or_hub_id: str | os.PathLike[str],
    device: torch.device | str | int = "cpu",
    *,
    dtype: torch.dtype | str = "auto",
    format: str | None = None,
    keep_float: Iterable[str] = (),
    activations: str | None = None,
    precision: Precision = "exact",
    fuse: bool = True,
    **kwargs: Any,
) -> Any:
    """A transformers model whose quantized layers run on nybble. They are never held as floats.

    Args:
        path_or_hub_id: A model in safetensors: its folder, or its name on the Hugging Face Hub.
        dtype: Of the activations and the float weights. "auto" is the config's.
        format: For a float checkpoint: the format to which its layers are rounded as they load.
        keep_float: With `format`, as for `quantize_`.
        activations, precision: As for `quantize_`.
        fuse: Joins q, k and v, and gate and up, where the architecture and the formats allow.
        kwargs: For the Hub, such as `revision`, and for transformers, such as `trust_remote_code`.
    """
    from . import _transformers  # Only this function needs that package.

    for name, instead in _REFUSED_ARGUMENTS.items():
        if kwargs.get(name):
            raise Error(f"{name} is {kwargs[name]!r}; expected {instead} in its place")
    check_arithmetic(precision, activations)
    device = torch.empty(0, device=device).device
    nybble.packed_size(nybble.random_matrix("int4", (1, 1)), device)  # Fails before a download.
    hub = {name: kwargs.pop(name) for name in _HUB_ARGUMENTS if name in kwargs}
    path = _local_path(path_or_hub_id, hub)
    checkpoint = nybble.load(path)
    if checkpoint and format is not None:
        raise Error(f"format is {format!r}, but {path} is quantized already; expected None")
    keep_float = _as_tuple(keep_float)
    if checkpoint and keep_float:
        raise Error(f"keep_float is {keep_float!r}, but {path} is quantized already; expected ()")

    folder = path if path.is_dir() else path.parent
    model, stored = _transformers.load_floats(checkpoint, folder, dtype, format, keep_float, kwargs)
    sources = stored if format is None else float_sources(model, format, keep_float) | stored
    if not sources:
        raise Error(f"{path} has no linear layer that nybble can take; expected at least one")
    options: Options = {"device": device, "precision": precision, "activations": activations}
    with _transformers.progress_bar(len(sources)) as bar:
        Converter(sources, fuse, options, bar.update).convert(model)
    _transformers.mark_as_quantized(model)
    # Adapters record their base by this name.
    model.name_or_path = model.config.name_or_path = os.fspath(path_or_hub_id)
    return model.to(device)


def _as_tuple(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _local_path(path_or_hub_id: str | os.PathLike[str], hub: dict[str, Any]) -> Path:
    name = os.fspath(path_or_hub_id)
    path = Path(name).expanduser()
    if path.suffix == ".gguf" and path.is_file():
        raise Error(f"{name} is a GGUF file; expected a model in safetensors", "unsupported")
    is_hub_id = isinstance(path_or_hub_id, str) and name[:1].isalnum() and name.count("/") <= 1
    if path.exists() or not is_hub_id:
        return path

    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.safetensors", "*.py"]
    copies = ["*/*", "consolidated*"]  # The same weights again, for other engines.
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=copies, **hub))
