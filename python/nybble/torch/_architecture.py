"""What a float model's modules compute, as far as replacing them requires."""

import copy
import operator
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.fx
from torch import Tensor
from torch.nn import Module

from ._activations import recognize
from ._hooks import is_altered

QKV = ("q_proj", "k_proj", "v_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
# Linear layers with a `forward` of their own.
_CONV1D = "transformers.pytorch_utils.Conv1D"
_FALCON_LINEAR = "transformers.models.falcon.modeling_falcon.FalconLinear"


def is_linear(module: Module) -> bool:
    # MultiheadAttention never calls its output projection, which is of a class of its own.
    is_called = not isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear)
    is_plain = type(module).forward is torch.nn.Linear.forward
    return (is_plain and is_called) or _class_name(module) in (_CONV1D, _FALCON_LINEAR)


def _class_name(module: Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def is_experts(module: Module) -> bool:
    """For those that transformers marks as interchangeable with any implementation of experts."""
    marked = all(hasattr(module, flag) for flag in ("has_gate", "is_transposed", "is_concatenated"))
    return marked and not getattr(module, "has_post_expert_norm", False)


def weight_names(module: Module) -> tuple[str, ...]:
    """The module's parameters that nybble can hold: all of them or none."""
    if is_experts(module):
        return ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return ("weight",) if is_linear(module) else ()


def as_rows_of_outputs(module: Module, weight: Any, expert: int | None) -> Any:
    """A weight of the module's, as a tensor or an array, or one expert's part of it, as [N,K]."""
    matrix = weight if expert is None else weight[expert]
    is_transposed = _class_name(module) == _CONV1D or getattr(module, "is_transposed", False)
    return matrix.T if is_transposed else matrix


def child_name(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def transformers_models(module: Module) -> Iterator[Any]:
    """The module if it is one, or else the outermost within it, as in a model of PEFT's."""
    if (loaded := sys.modules.get("transformers")) and isinstance(module, loaded.PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from transformers_models(child)


def kept_in_float32(model: Any) -> Iterator[Tensor]:
    """The parameters that transformers does not narrow, as T5's `wo` would overflow float16."""
    patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(model.config.dtype)]
    for name, parameter in model.named_parameters():
        if any(re.search(pattern, name) for pattern in patterns):
            yield parameter


def _output_layer(model: Any) -> Iterator[Module]:
    """That of a language model, or else the last layer of a head, such as a classifier's."""
    if (head := model.get_output_embeddings()) is not None:
        yield from head.modules()
    else:
        base = set(model.base_model.modules())
        yield from [m for m in model.modules() if is_linear(m) and m not in base][-1:]


def _adapters(model: Module) -> Iterator[Module]:
    """The modules that PEFT has added to train."""
    for module in model.modules():
        if _class_name(module).startswith("peft."):
            added = (*getattr(module, "adapter_layer_names", ()), "prompt_encoder")
            for name, child in module.named_children():
                if name in added:
                    yield from child.modules()


def _is_router(model: Module, name: str) -> bool:
    parent, _, own_name = name.removesuffix(".base_layer").rpartition(".")
    return "router" in name or (
        own_name.endswith("gate") and hasattr(model.get_submodule(parent), "experts")
    )


def worth_quantizing(model: Module, keep_float: Sequence[str]) -> Iterator[tuple[str, Module]]:
    """Linear layers and experts, but for those that `quantize_` promises to leave."""
    users = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    kept_weights = {weight for weight, count in users.items() if count > 1}
    kept_modules = set(_adapters(model))
    for each in transformers_models(model):
        kept_weights.update(map(id, kept_in_float32(each)))
        kept_modules.update(_output_layer(each))
    for name, module in model.named_modules():
        weights = {id(getattr(module, weight)) for weight in weight_names(module)}
        if not weights or weights & kept_weights or module in kept_modules:
            continue
        if not _is_router(model, name) and not any(part in name for part in keep_float):
            yield name, module


def is_self_attention(name: str, module: Module) -> bool:
    """Going by its name. A wrong guess costs time, but changes no result."""
    return name.endswith("self_attn") and not hasattr(module, "qkv_proj")


class _ChildrenAsLeaves(torch.fx.Tracer):
    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return True


def _formula(node: Any) -> Any:
    if not isinstance(node, torch.fx.Node) or node.kwargs:
        return None
    return "x" if node.op == "placeholder" else (node.target, *map(_formula, node.args))


def mlp_activation(module: Module) -> str | None:
    """If all that the module does is down_proj(f(gate_proj(x)) * up_proj(x)), the name of f."""
    if any(map(is_altered, module.modules())):
        return None
    try:
        nodes = list(_ChildrenAsLeaves().trace(module).nodes)
    except Exception:  # Whatever cannot be traced does more than that.
        return None
    for name, child in module.named_children():
        gate, up = (name, ("gate_proj", "x")), ("up_proj", "x")
        products = (operator.mul, gate, up), (operator.mul, up, gate)
        # Any further node could change a value in place.
        if len(nodes) == 7 and _formula(nodes[-1].args[0]) in [("down_proj", p) for p in products]:
            return recognize(child, 256, gated=False)
    return None


class ExpertActivation(Module):
    """What lies between the two products of transformers' experts, for alternating gate and up."""

    def __init__(self, experts: Module) -> None:
        super().__init__()
        self.experts: Any = copy.copy(experts)
        self.experts._parameters = {
            name: parameter
            for name, parameter in experts._parameters.items()
            if name.removesuffix("_bias") not in weight_names(experts)
        }

    def forward(self, sums: Tensor) -> Any:
        if not self.experts.has_gate:
            return self.experts.act_fn(sums)
        if self.experts.is_concatenated:
            sums = torch.cat([sums[..., 0::2], sums[..., 1::2]], dim=-1)
        return self.experts._apply_gate(sums)
