"""The linear layer as a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .. import _linear
from .._arguments import parse_activation
from .._checkpoints import _stored
from .._checkpoints._layer import Layer
from .._frameworks._torch import FRAMEWORK as TORCH
from .._plain import unpack_plain
from .._weight import PackedWeight, not_packed
from . import _operators
from ._store import Store
from ._tensors import as_stored, from_array


def _swiglu(sums: Any) -> Any:
    gate, up = sums.tensor_split(2, dim=-1)
    return functional.silu(gate) * up


# For where the activation cannot be fused.
ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda sums: sums,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda sums: functional.gelu(sums, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": _swiglu,
}


class Linear(torch.nn.Module):
    """`kachel.linear` in the place of a torch.nn.Linear. Gradients reach x and the bias, and the weight is frozen.

    A float32 x is first rounded to bfloat16, or to float16 for an fp16 weight, and gives a float32 result. Under
    autocast both have autocast's type.

    Args:
        weight: an [N, K] weight from `kachel.pack` or `kachel.load`. It is shared, not copied.
        bias: a tensor or parameter of [N], on the weight's device.
        activation: as in `kachel.linear`.
    """

    def __init__(self, weight: PackedWeight, bias: Any = None, *, activation: str | None = None) -> None:
        super().__init__()
        check_layer(weight, bias, activation)
        self.out_features, self.in_features = weight.shape
        self.activation = activation
        self._store = Store(weight)
        self._loads_transposed = False  # whether a float weight in a state_dict is [K, N]
        is_plain_tensor = bias is not None and not isinstance(bias, torch.nn.Parameter)
        self.register_parameter("bias", torch.nn.Parameter(bias.detach(), False) if is_plain_tensor else bias)

    @property
    def weight(self) -> PackedWeight:
        return self._store.weight

    def forward(self, x: Any) -> Any:
        x, out_dtype = self._narrowed(x)
        return self._multiply(x, self.bias, self.activation, out_dtype)

    def _narrowed(self, x: Any) -> tuple[Any, Any]:
        """An x that the kernels take, and the result's dtype."""
        if x.dtype is not torch.float32:
            return x, x.dtype
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            return x.to(dtype), dtype
        return x.to(self._store.x_dtype), torch.float32

    def _multiply(self, x: Any, bias: Any, activation: str | None, out_dtype: Any) -> Any:
        store = self._store
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            TORCH.refuse_tangent("x", x)
            if bias is not None:
                TORCH.refuse_tangent("bias", bias)
            if activation is not None:
                sums = _operators.linear(x, store.memory, bias, None, self.out_features, torch.float32)
                return ACTIVATIONS[activation](sums).to(out_dtype)
        elif not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            # PyTorch's dispatch of an operator takes longer than all the rest.
            return _linear.linear(x, store.weight, bias, activation=activation, out_dtype=out_dtype)
        columns = self.out_features // 2 if activation == "swiglu" else self.out_features
        return _operators.linear(x, store.memory, bias, activation, columns, out_dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for part, array in _stored.encode(unpack_plain(self.weight._packed, TORCH)).items():
            destination[prefix + part] = from_array(array)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        taken: list[str] = []
        try:
            if prefix + _stored.DESCRIPTION in state_dict:
                layer = _stored_layer(state_dict, prefix)
                self._check_shape(layer.shape)
                self._store.load(layer)
                taken = [prefix + name.rpartition(".")[2] for name in layer.tensors]
            elif (values := state_dict.get(f"{prefix}weight")) is not None:
                values = values.t() if self._loads_transposed else values
                self._check_shape(tuple(values.shape))
                self._store.quantise(values)
                taken = [f"{prefix}weight"]
            else:
                missing_keys.append(prefix + _stored.DESCRIPTION)
        except ValueError as error:
            error_msgs.append(f"{prefix}weight was not loaded: {error}")
            return
        rest = {key: tensor for key, tensor in state_dict.items() if key not in taken}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self.weight.shape:
            raise ValueError(f"it has shape {shape} in the state_dict, and {self.weight.shape} in the model")

    def __repr__(self) -> str:
        activation = "" if self.activation is None else f", activation={self.activation!r}"
        return f"kachel.nn.{type(self).__name__}({self.weight!r}, bias={self.bias is not None}{activation})"


def check_layer(weight: PackedWeight, bias: Any, activation: str | None) -> None:
    if not isinstance(weight, PackedWeight):
        raise not_packed("weight", weight)
    if len(weight.shape) != 2:
        raise ValueError(f"weight has shape {weight.shape}, so it holds experts: use kachel.grouped_linear")
    parse_activation(activation)
    if activation == "swiglu" and not weight.gated:
        raise ValueError("activation is 'swiglu', and weight is not gated: pack it with gated=True")
    if bias is not None and not isinstance(bias, torch.Tensor):
        raise TypeError(f"bias is of type {type(bias).__name__}: pass a tensor of PyTorch, or None")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}: it must be ({weight.shape[0]},), like the weight's N")


def _stored_layer(state_dict: dict[str, Any], prefix: str) -> Layer:
    name = prefix.removesuffix(".")
    parts = [part for part in (_stored.DESCRIPTION, *_stored.PARTS) if prefix + part in state_dict]
    tensors = [as_stored(f"{name}.{part}", "state_dict", state_dict[prefix + part]) for part in parts]
    return _stored.Stored().layers({tensor.name: tensor for tensor in tensors})[name]
