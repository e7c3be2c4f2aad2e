"""All that `from_pretrained` asks of transformers.

transformers loads the float tensors, under its own renamings and conversions. For each weight that
nybble will hold, it is given a placeholder that takes no memory.
"""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble import Checkpoint, Error, QuantizedMatrix

from ._activations import ScaledActivation
from ._architecture import child_name, is_experts, kept_in_float32, weight_names, worth_quantizing
from ._convert import Source, quantizing
from ._weight import PackedWeight

_FLOATS = ("f32", "f16", "bf16")
#: The conversions that only stack experts, each of which may be gate and up one below the other.
_STACKINGS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
#: AWQ's, in models whose MLP has no gate, such as StarCoder2, Falcon and BLOOM.
_ACTIVATION_SCALES = (".act.scales", ".gelu_impl.scales")


class _Place(NamedTuple):
    """Where a tensor of the checkpoint goes in the model."""

    parameter: str
    expert: int | None = None  #: None if the tensor is the whole parameter.
    part: int = 0
    parts: int = 1
    is_converted: bool = False  #: In some other way than by stacking.


class _Skeleton:
    """The model without values."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.parameters: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.in_float32 = set(kept_in_float32(model))
        transforms = get_model_conversion_mapping(model)
        self._converters = [t for t in transforms if hasattr(t, "operations")]
        self._renamings = [t for t in transforms if not hasattr(t, "operations")]

    def place(self, key: str) -> _Place | None:
        name, pattern = core_model_loading.rename_source_key(
            key, self._renamings, self._converters, self.model.base_model_prefix, self.parameters
        )
        if name not in self.parameters:
            return _Place(key) if key in self.parameters else None
        if pattern is None:
            return _Place(name)
        converter = next(c for c in self._converters if pattern in c.source_patterns)
        steps = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
        if steps not in _STACKINGS:
            return _Place(name, is_converted=True)
        expert = int(re.findall(r"\.(\d+)\.", key)[-1])
        patterns = converter.source_patterns
        return _Place(name, expert, patterns.index(pattern), len(patterns))


def _as_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    """A copy. torch knows the types of ml_dtypes only by name."""
    data = torch.from_numpy(array.flatten().view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape)


class _Plan:
    """Divides a checkpoint into tensors for transformers, and sources for nybble."""

    def __init__(self, checkpoint: Checkpoint, skeleton: _Skeleton, format: str | None) -> None:
        self._checkpoint = checkpoint
        self._skeleton = skeleton
        self._format = format
        self._layers = self._quantized_layers()
        self._places = {key: skeleton.place(key) for key in (*self._float_keys(), *self._layers)}
        self._keys: dict[str, dict[tuple[int | None, int], str]] = defaultdict(dict)
        for key, place in self._places.items():
            if place and not place.is_converted and (format or key in self._layers):
                self._keys[place.parameter][place.expert, place.part] = key
        # transformers would tie an absent parameter to the placeholder of its stored twin.
        stored = {place.parameter for place in self._places.values() if place}
        absent = {tensor for name, tensor in skeleton.parameters.items() if name not in stored}
        self._needed_as_floats = absent | skeleton.in_float32
        self.sources: dict[str, Source] = {}

    def _quantized_layers(self) -> dict[str, str]:
        """By the key that each would have as a float tensor."""
        layers = {}
        for name, layer in self._checkpoint.layers.items():
            key = name if layer.experts else f"{name}.weight"
            if layer.kind == "quantized":
                layers[key] = name
            elif layer.source not in _FLOATS and self._skeleton.place(key):
                raise Error(f"layer {name!r} ({layer.source}): {layer.reason}", "unsupported")
        return layers

    def _float_keys(self) -> list[str]:
        """All tensors but the codes and scales of quantized layers."""
        owners = set(self._layers.values())
        keys = []
        for key in self._checkpoint.tensor_names():
            is_owned = any(key[: cut.start()] in owners for cut in re.finditer(r"[._]", key))
            if not is_owned or (key not in self._layers and self._skeleton.place(key)):
                keys.append(key)
            elif key.endswith("bias") and self._checkpoint.tensor(key).any():
                # GPTQ's writers add biases of zeros.
                raise Error(
                    f"tensor {key!r} is not zero, but the model has no such bias", "bad_file"
                )
        return keys

    def take(self, name: str, module: Any) -> None:
        """Makes sources for the module's weights, if the checkpoint has one for every part."""
        parameters = [child_name(name, weight) for weight in weight_names(module)]
        if any(self._skeleton.parameters.get(p) in self._needed_as_floats for p in parameters):
            return
        count = len(module.down_proj) if is_experts(module) else 0
        if all(self._is_complete(self._keys[parameter], count) for parameter in parameters):
            for parameter in parameters:
                self.sources[parameter] = self._source(module, self._keys[parameter])

    def _is_complete(self, keys: dict[tuple[int | None, int], str], experts: int) -> bool:
        place = self._places[next(iter(keys.values()))] if keys else None
        if place is None or place.expert is None:
            return place is not None
        return keys.keys() == {(e, part) for e in range(experts) for part in range(place.parts)}

    def _source(self, module: Any, keys: dict[tuple[int | None, int], str]) -> Source:
        def read_one(key: str, expert: int | None) -> QuantizedMatrix:
            if self._format is not None:
                return quantizing(module, self._checkpoint.tensor(key), self._format)(expert)[0]
            name = self._layers[key]
            return self._checkpoint[name if expert is None else f"{name}[{expert}]"]

        def read(expert: int | None) -> list[QuantizedMatrix]:
            if (None, 0) in keys:
                return [read_one(keys[None, 0], expert)]
            return [read_one(keys[expert, part], None) for part in (0, 1) if (expert, part) in keys]

        return read

    def tensors(self) -> dict[str, Tensor]:
        """The state for transformers to load."""
        tensors = {}
        for name in self.sources:
            parameter = self._skeleton.parameters[name]
            tensors[name] = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
        decoded = []
        for key, place in self._places.items():
            if place and place.parameter in self.sources:
                continue
            if key not in self._layers:
                tensors[key] = _as_tensor(self._checkpoint.tensor(key))
            elif place:
                weights = torch.from_numpy(self._checkpoint[self._layers[key]].dequantize())
                parameter = self._skeleton.parameters[place.parameter]
                is_wide = parameter in self._skeleton.in_float32
                tensors[key] = weights if is_wide else weights.to(parameter.dtype)
                decoded.append(self._layers[key])
        if decoded:
            warnings.warn(
                f"{len(decoded)} quantized matrices, such as {decoded[0]!r}, are held as floats, "
                "since the model ties them, keeps them in float32, or does not use them as they "
                "are in linear layers or experts",
                stacklevel=4,
            )
        return tensors


def _scale_activation(model: Any, key: str, scales: Tensor) -> None:
    """A checkpoint's keys may begin at the base model or above it, whichever `model` is."""
    name = key.removesuffix(".scales").removeprefix(f"{model.base_model_prefix}.")
    try:
        activation = model.base_model.get_submodule(name)
    except AttributeError:
        raise Error(
            f"tensor {key!r} scales an activation that the model lacks", "bad_file"
        ) from None
    scaled = ScaledActivation(activation, scales.to(model.config.dtype))
    model.base_model.set_submodule(name, scaled.train(model.training))


def _read_config(folder: Path, dtype: torch.dtype | str, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The config of the float model, and the arguments that did not go into it."""
    if not (folder / "config.json").is_file():
        raise Error(f"{folder} has no config.json; expected a transformers model", "bad_file")
    config, others = transformers.AutoConfig.from_pretrained(
        folder, return_unused_kwargs=True, **kwargs
    )
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    chosen = (config.dtype or torch.float32) if dtype == "auto" else dtype
    config.dtype = getattr(torch, chosen, chosen) if isinstance(chosen, str) else chosen
    if config.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise Error(f"dtype is {config.dtype!r}; expected float32, float16 or bfloat16")
    return config, {name: value for name, value in others.items() if name in kwargs}


def _empty_model(config: Any, trust_remote_code: bool | None) -> Any:
    own_class = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if own_class is not None and type(config) is own_class.config_class:
            return own_class._from_config(config, dtype=config.dtype)
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=config.dtype, trust_remote_code=trust_remote_code
        )


def load_floats(
    checkpoint: Checkpoint,
    folder: Path,
    dtype: torch.dtype | str,
    format: str | None,
    keep_float: Sequence[str],
    kwargs: dict[str, Any],
) -> tuple[Any, dict[str, Source]]:
    """The model on the CPU, and the sources for the weights that are placeholders in it."""
    config, others = _read_config(folder, dtype, kwargs)
    empty = _empty_model(copy.deepcopy(config), kwargs.get("trust_remote_code"))
    skeleton = _Skeleton(empty)
    plan = _Plan(checkpoint, skeleton, format)
    if format is None and not checkpoint:
        raise Error(f"{folder} has no quantized layer; expected one, or a format to round them to")
    for name, module in worth_quantizing(empty, keep_float) if format else empty.named_modules():
        plan.take(name, module)

    if (folder / "generation_config.json").is_file():
        others.setdefault(
            "generation_config", transformers.GenerationConfig.from_pretrained(folder)
        )
    with torch.device("cpu"):
        tensors = plan.tensors()
    scale_keys = [k for k in tensors if k.endswith(_ACTIVATION_SCALES) and not skeleton.place(k)]
    scales = {key: tensors.pop(key) for key in scale_keys}
    model, report = type(empty).from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=config.dtype,
        output_loading_info=True,
        **others,
    )
    if missing := sorted(report["missing_keys"]):
        raise Error(
            f"{folder} has no weights for {len(missing)} of {type(model).__name__}'s parameters, "
            f"such as {missing[0]!r}",
            "bad_file",
        )
    for key, values in scales.items():
        _scale_activation(model, key, values)
    return model, plan.sources


def progress_bar(total: int) -> Any:
    """One that `transformers.logging.disable_progress_bar` turns off."""
    return transformers.logging.tqdm(total=total, desc="Packing weights")


class _Quantizer(HfQuantizer):
    """Tells transformers that adapters train and `generate` compiles, but saving is not for it."""

    is_trainable = True
    is_compileable = True

    def is_serializable(self) -> bool:
        return False


def mark_as_quantized(model: Any) -> None:
    if any(isinstance(module, PackedWeight) for module in model.modules()):
        model.hf_quantizer = _Quantizer(QuantizationConfigMixin("nybble"))
