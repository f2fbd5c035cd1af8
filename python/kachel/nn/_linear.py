"""The linear layer as a module."""

from typing import Any

import torch

from .._arguments import parse_activation
from .._checkpoints import _stored
from .._checkpoints._layer import Layer
from .._frameworks._torch import FRAMEWORK as TORCH
from .._pack_arguments import parse_activations
from .._plain import unpack_plain
from .._weight import PackedWeight, not_packed
from ._layer_weight import LayerWeight
from ._load_activations import check_activations, if_suitable
from ._operators import GATES, narrowed, weight_in, x_dtype_for
from ._state import check_bias
from ._store import Store
from ._tensors import aligned, as_stored, from_array

_STORED_PARTS = (_stored.DESCRIPTION, *_stored.PARTS)


class Linear(torch.nn.Module):
    """`kachel.linear` in the place of a torch.nn.Linear. Gradients reach x and the bias, and the weight is frozen.

    A float32 x is first rounded to bfloat16, or to float16 for an fp16 weight, and gives a float32 result. Under
    autocast both have autocast's type.

    Args:
        weight: an [N, K] weight from `kachel.pack` or `kachel.load`. It is shared, not copied.
        bias: a tensor or parameter of [N], on the weight's device.
        activation: as in `kachel.linear`.
        activations: "int8", "fp8" or "bf8" to quantise each row of x to that first, where x has so many rows that
            it pays. The attribute `static_scale` holds a checkpoint's static scale for that, or None.
    """

    activations: str | None = None
    static_scale: float | None = None

    def __init__(
        self, weight: PackedWeight, bias: Any = None, *, activation: str | None = None, activations: str | None = None
    ) -> None:
        super().__init__()
        check_layer(weight, bias, activation)
        parse_activations(activations)
        self.activations = activations
        self.out_features, self.in_features = weight.shape
        self.activation = activation
        # `fuse` may put some `Rows` of a larger store in its place.
        self._store: Any = Store(weight, x_dtype_for(weight) if bias is None else bias.dtype)
        check_activations("weight", self.weight._weight, activations)
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias.detach(), False)
        if bias is not None and (values := aligned(bias)) is not bias:
            bias.data = values
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> LayerWeight:
        weight: LayerWeight = self._store.weight
        return weight

    def forward(self, x: Any) -> Any:
        store = self._store
        x, out_dtype = narrowed(x, store.x_dtype)
        return store.multiply(x, self.bias, self.activation, out_dtype, self.activations, self.static_scale)

    def __setattr__(self, name: str, value: Any) -> None:
        """torch.func.functional_call sets the names of a state_dict as attributes, where they would have no effect."""
        if name == "weight" or name in _STORED_PARTS:
            raise RuntimeError(
                f"{name} of a kachel.nn.Linear is packed, and cannot be assigned: use load_state_dict(), or give "
                "torch.func.functional_call another converted model's named_buffers()"
            )
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        plain = unpack_plain(self.weight._packed, TORCH)
        for part, array in _stored.encode(plain, self.activations, self.static_scale).items():
            destination[prefix + part] = from_array(array)
        destination[f"{prefix}weight"] = from_array(_stored.PLACEHOLDER)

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
            check_bias(self.bias, f"{prefix}bias", state_dict.get(f"{prefix}bias"))
            if prefix + _stored.DESCRIPTION in state_dict:
                layer = _stored_layer(state_dict, prefix)
                self._check_shape(layer.shape)
                self._check_can_take(layer)
                self._store.load(layer)
                self._take_activations(layer)
                taken = [prefix + name.rpartition(".")[2] for name in layer.tensors]
                if (values := state_dict.get(f"{prefix}weight")) is not None and not values.numel():
                    taken.append(f"{prefix}weight")
            elif (values := state_dict.get(f"{prefix}weight")) is not None:
                values = values.t() if self._store.transposed else values
                self._check_shape(tuple(values.shape))
                self._store.quantise(values)
                taken = [f"{prefix}weight"]
            else:
                missing_keys.append(prefix + _stored.DESCRIPTION)
        except ValueError as error:
            error_msgs.append(f"{prefix}weight was not loaded: {error}")
            return
        if self._store.is_captured:  # then the graph also holds the bias's address
            local_metadata = {**local_metadata, "assign_to_params_buffers": False}
        rest = {key: tensor for key, tensor in state_dict.items() if key not in taken}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _take_activations(self, layer: Layer) -> None:
        """A static scale belongs to the checkpoint that it came with, so it never outlasts that one's weight."""
        self.activations = if_suitable(layer.activations or self.activations, weight_in(self._store.memory))
        self.static_scale = layer.static_scale if self.activations else None

    def _check_can_take(self, layer: Layer) -> None:
        if self.activation in GATES and self.weight.gated and not layer.gated:
            raise ValueError(
                f"activation is {self.activation!r}, and the stored weight of {layer.name or 'the layer'} is not "
                "gated: pack it with gated=True"
            )
        if self._store.is_captured and layer.static_scale != self.static_scale:
            raise ValueError(
                f"a CUDA graph has captured the static_scale {self.static_scale}, and {layer.name} has "
                f"{layer.static_scale}: load into a new model or a copy.deepcopy of this one, and capture that"
            )

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self.weight.shape:
            raise ValueError(f"it has shape {shape} in the state_dict, and {self.weight.shape} in the model")

    def __repr__(self) -> str:
        optional = {"activation": self.activation, "activations": self.activations, "static_scale": self.static_scale}
        options = "".join(f", {name}={value!r}" for name, value in optional.items() if value)
        return f"kachel.nn.{type(self).__name__}({self.weight!r}, bias={self.bias is not None}{options})"


def check_layer(weight: PackedWeight, bias: Any, activation: str | None) -> None:
    if not isinstance(weight, PackedWeight):
        raise not_packed("weight", weight)
    if len(weight.shape) != 2:
        raise ValueError(f"weight has shape {weight.shape}, so it holds experts: use kachel.grouped_linear")
    parse_activation(activation)
    if activation in GATES and not weight.gated:
        raise ValueError(f"activation is {activation!r}, and weight is not gated: pack it with gated=True")
    if bias is not None and not isinstance(bias, torch.Tensor):
        raise TypeError(f"bias is of type {type(bias).__name__}: pass a tensor of PyTorch, or None")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}: it must be ({weight.shape[0]},), like the weight's N")


def _stored_layer(state_dict: dict[str, Any], prefix: str) -> Layer:
    name = prefix.removesuffix(".")
    parts = [part for part in _STORED_PARTS if prefix + part in state_dict]
    tensors = [as_stored(f"{name}.{part}", "state_dict", state_dict[prefix + part]) for part in parts]
    return _stored.Stored().layers({tensor.name: tensor for tensor in tensors})[name]
