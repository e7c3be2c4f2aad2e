"""Packed weights inside a module: moving, saving and copying them."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

import nybble
from nybble import Error, MatrixSpec, QuantizedMatrix

from . import _ops

Precision = Literal["exact", "fast"]

_FOR_A_TENSOR = "Use its dequantize(), or name the layer in keep_float"


class Options(TypedDict, total=False):
    """What every layer takes."""

    device: torch.device | str | int | None  #: By default, torch's default device.
    dtype: torch.dtype | None  #: Of the bias. The result has the type of the input, or autocast's.
    precision: Precision
    activations: str | None  #: A format, such as "nvfp4", to which the input is rounded.


def check_arithmetic(precision: Precision, activations: str | None) -> None:
    """Raises now what the first product would."""
    p = nybble.pack(nybble.random_matrix("int4", (1, 128)))
    x: Any = torch.zeros(1, 128, dtype=torch.float32, device="cpu")
    if activations is not None:
        x = nybble.quantize_activations(x, activations)
    nybble.matmul(x, p, precision=precision)


class PackedWeight(torch.nn.Module):
    """A layer's `weight`: one matrix, packed for its device in a tensor of bytes.

    That tensor is neither a parameter nor a buffer, since whatever copies those between devices or
    into files would spoil it. Instead, `to` packs anew, and the state holds `nybble.to_state`.
    """

    packed: Tensor
    specs: tuple[str, ...]

    def __init__(self, q: QuantizedMatrix, **options: Unpack[Options]) -> None:
        super().__init__()
        self._set_up([q], **options)

    def _set_up(
        self,
        matrices: Sequence[QuantizedMatrix],
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        precision: Precision = "exact",
        activations: str | None = None,
    ) -> None:
        for q in matrices:
            if not isinstance(q, QuantizedMatrix):
                raise Error(f"a weight is of type {type(q).__name__}; expected a QuantizedMatrix")
        check_arithmetic(precision, activations)
        like = torch.empty(0, device=device, dtype=dtype)
        self.shape = torch.Size(matrices[0].shape)
        self.dtype = like.dtype  # That of the floats it stands for, which adapters ask about.
        self.precision = precision
        self.activations = activations
        self._hold(matrices, like.device)

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def format(self) -> str:
        return MatrixSpec(self.specs[0]).format

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    def unpack(self, index: int = 0) -> QuantizedMatrix:
        """The matrix, or one of a stack, as it was given."""
        return nybble.view_packed(MatrixSpec(self.specs[index]), self._slot(index)).unpack()

    def dequantize(self, index: int = 0) -> Tensor:
        """The same as float32, on the weight's device."""
        return torch.from_numpy(self.unpack(index).dequantize()).to(self.device)

    def multiply(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        gated: bool = False,
        out_dtype: torch.dtype | None = None,
        norm: nybble.RmsNorm | None = None,
        index: int | None = None,
    ) -> Tensor:
        """`nybble.matmul`, with gradients. `index` chooses one matrix of a stack."""
        if (dtype := _ops.product_type(x)) != x.dtype:
            # Before its norm, x may be beyond float16's range.
            x, norm = (x if norm is None else _ops.normalize(x, *norm)).to(dtype), None
        norm_weight = None if norm is None else norm.weight
        direct = _ops.is_unobserved(x) and not _ops.needs_gradient(x, bias, norm_weight)
        y: Tensor = (_ops.linear if direct else torch.ops.nybble.linear)(
            x,
            self.packed if index is None else self._slot(index),
            self.specs[index or 0],
            bias,
            self.precision,
            self.activations,
            activation,
            gated,
            out_dtype,
            *(() if norm is None else norm),
        )
        return y

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        """For modules that reach for a child's weight. It also turns off torch's fused encoder."""
        if function is torch.nn.functional.linear and len(args) > 1 and type(args[1]) is cls:
            x, weight, *bias = args
            y: Tensor = weight.multiply(x, *bias, **(kwargs or {}))
            return y
        raise Error(
            f"{getattr(function, '__name__', function)} got a quantized weight; expected a tensor. "
            + _FOR_A_TENSOR
        )

    def __getattr__(self, name: str) -> Any:
        """For models that change a weight as they run, as RWKV does."""
        if not name.startswith("_") and hasattr(Tensor, name):
            raise AttributeError(
                f"a quantized weight is no tensor, and has no {name}. {_FOR_A_TENSOR}"
            )
        return super().__getattr__(name)

    def __matmul__(self, columns: Tensor) -> Tensor:
        """W @ columns, as Mamba's mixers write it."""
        return self.multiply(columns) if columns.ndim == 1 else self.multiply(columns.mT).mT

    def extra_repr(self) -> str:
        rounded = "" if self.activations is None else f", activations={self.activations}"
        return f"{self.format}, {tuple(self.shape)}, precision={self.precision}{rounded}"

    # Memory

    def _slot_size(self, spec: MatrixSpec, device: torch.device) -> int:
        return nybble.packed_size(spec, device)

    def _slot(self, index: int) -> Tensor:
        return self.packed[self._starts[index] : self._starts[index + 1]]

    def _allocate(self, specs: tuple[str, ...], device: torch.device) -> None:
        sized_as = torch.device("cpu") if device.type == "meta" else device
        sizes = (self._slot_size(MatrixSpec(spec), sized_as) for spec in specs)
        starts = (0, *accumulate(sizes))
        self.packed = torch.empty(starts[-1], dtype=torch.uint8, device=device)
        self.specs, self._starts = specs, starts

    def _hold(self, matrices: Sequence[QuantizedMatrix], device: torch.device) -> None:
        """Keeps the memory where it can, so that a captured graph sees the new weights."""
        specs = tuple(str(q.spec) for q in matrices)
        if not hasattr(self, "packed") or (specs, device) != (self.specs, self.device):
            self._allocate(specs, device)
        if device.type != "meta":
            for index, q in enumerate(matrices):
                nybble.pack(q, out=self._slot(index))

    def _matrices(self) -> list[QuantizedMatrix]:
        return [] if self.packed.is_meta else [self.unpack(i) for i in range(len(self.specs))]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like = fn(torch.zeros(1, dtype=self.dtype, device=self.device))
        if like.device == self.device:
            if like.is_cpu and like.is_shared():
                self.packed.share_memory_()
        elif self.packed.is_meta or like.is_meta:
            self._allocate(self.specs, like.device)
            self.packed.zero_()  # After `to_empty`, a permutation must still be within bounds.
        else:
            self._hold(self._matrices(), like.device)
        self.dtype = like.dtype
        return self

    # Saving

    def __getstate__(self) -> dict[str, Any]:
        # The empty tensor lets `torch.load` choose the device.
        return self.__dict__ | {"packed": (self._matrices(), self.packed.new_empty(0))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        matrices, like = state["packed"]
        super().__setstate__(state)
        self._allocate(self.specs, like.device)
        if matrices:
            self._hold(matrices, like.device)

    def _prefixes(self, prefix: str) -> list[str]:
        """How the keys of each matrix begin."""
        return [prefix]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for start, q in zip(self._prefixes(prefix), self._matrices(), strict=False):
            for name, array in nybble.to_state(q).items():
                destination[start + name] = torch.from_numpy(array)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        states: dict[str, dict[str, Tensor]] = {start: {} for start in self._prefixes(prefix)}
        for key, tensor in state_dict.items():
            name = key.rpartition(".")[2]
            if (start := key.removesuffix(name)) in states:
                states[start][name] = tensor
            elif key.startswith(prefix):
                unexpected_keys.append(key)
        if absent := [start + "codes" for start, state in states.items() if not state]:
            missing_keys += absent
            return
        try:
            matrices = [self._read(state) for state in states.values()]
        except Error as error:
            error_msgs.append(f"{prefix.removesuffix('.') or 'the weight'}: {error}")
            return
        takes_values = self.packed.is_meta and local_metadata.get("assign_to_params_buffers")
        self._hold(matrices, torch.device("cpu") if takes_values else self.device)

    def _read(self, state: dict[str, Tensor]) -> QuantizedMatrix:
        q = nybble.from_state(state)
        if q.shape != self.shape[-2:]:
            raise Error(f"its shape is {q.shape}; expected {tuple(self.shape[-2:])}")
        return q


class PackedStack(PackedWeight):
    """The same matrix of each expert, one after another in one tensor."""

    def __init__(self, matrices: Sequence[QuantizedMatrix], **options: Unpack[Options]) -> None:
        torch.nn.Module.__init__(self)
        if not matrices:
            raise Error("there are no experts; expected at least one")
        self._set_up(matrices, **options)
        for index, q in enumerate(matrices):
            if q.shape != self.shape:
                raise Error(f"expert {index} has shape {q.shape}; expected {tuple(self.shape)}")
        self.shape = torch.Size((len(matrices), *self.shape))

    def _allocate(self, specs: tuple[str, ...], device: torch.device) -> None:
        super()._allocate(specs, device)
        self.has_one_spec = len(set(specs)) == 1

    def _slot_size(self, spec: MatrixSpec, device: torch.device) -> int:
        return nybble.expert_stride(spec, device)

    def _prefixes(self, prefix: str) -> list[str]:
        return [f"{prefix}{index}." for index in range(len(self.specs))]


def as_bias(bias: Any, shape: Sequence[int], options: Options) -> torch.nn.Parameter | None:
    """A parameter on the layer's device, which is trainable only if `bias` was such a one."""
    if bias is None:
        return None
    trainable = isinstance(bias, torch.nn.Parameter) and bias.requires_grad
    device = torch.empty(0, device=options.get("device")).device
    values = torch.as_tensor(bias).detach().to(device, options.get("dtype"), copy=True)
    if values.shape != tuple(shape):
        raise Error(f"a bias has shape {tuple(values.shape)}; expected {tuple(shape)}")
    return torch.nn.Parameter(values, trainable)
