"""A layer of experts as a module."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._arguments import parse_activation
from .._call import OPERATORS
from .._checkpoints import _stored
from .._checkpoints._layer import Layer
from .._dtypes import dtype_spelling
from .._frameworks._torch import FRAMEWORK as TORCH
from .._frameworks._torch_weights import packed_in
from .._ops.linear import parts_of
from .._ops.row import quantize
from .._pack_arguments import parse_activations
from .._weight import PackedWeight, not_packed
from ._float_experts import BIAS_OF, WEIGHTS, FloatLayout
from ._load_activations import check_activations, if_suitable
from ._operators import GATES, narrowed, x_dtype_for
from ._state import check_bias, check_shape, save_store, stored_layer
from ._store import Store
from ._tensors import aligned
from ._unfused import needs_gradient, unfused

Activation = str | Callable[[Any], Any] | None
Norm = Callable[[Any, Any], Any] | None

_MOE = OPERATORS["moe"]


class Experts(torch.nn.Module):
    """`kachel.moe` as a module, called as transformers calls its experts: `experts(x, ids, weights)`.

    Gradients reach x, the router's weights and the biases. The types of x and the result are as for `Linear`.

    Args:
        w1: an [E, N, K] weight from `kachel.pack`, `kachel.stack` or `kachel.load`. It is shared, not copied.
        w2: likewise, and its K is the width of the activation's result.
        bias1: a tensor or parameter of [E, N], with a gate's half first.
        bias2: likewise, for w2.
        activation: as in `kachel.moe`, or a function of the first product's rows, which then runs unfused.
        norm: a function of the second product's rows and their experts' ids, which also runs unfused.
        activations: "int8", "fp8" or "bf8" to quantise each row of x to that first, where an expert gets so many rows
            on average that it pays.
    """

    def __init__(
        self,
        w1: PackedWeight,
        w2: PackedWeight,
        bias1: Any = None,
        bias2: Any = None,
        *,
        activation: Activation = "swiglu",
        norm: Norm = None,
        activations: str | None = None,
    ) -> None:
        super().__init__()
        _check_weight("w1", w1, bias1)
        _check_weight("w2", w2, bias2)
        _check_pair(w1, w2, activation)
        if norm is not None and not callable(norm):
            raise TypeError(f"norm is {norm!r}: pass a function of rows and their experts' ids, or None")
        parse_activations(activations)
        self.activation, self.norm, self.activations = activation, norm, activations
        self.num_experts = w1.shape[0]
        self._layout = FloatLayout(w1.gated)
        self._first_expert = 0  # of a rank's share
        self._store1, self._store2 = Store(w1, x_dtype_for(w1)), Store(w2, x_dtype_for(w2))
        check_activations("w1", self.w1, activations)
        self.register_parameter("bias1", _as_parameter(bias1))
        self.register_parameter("bias2", _as_parameter(bias2))

    @property
    def w1(self) -> PackedWeight:
        return self._store1.weight._weight

    @property
    def w2(self) -> PackedWeight:
        return self._store2.weight._weight

    @property
    def _stores(self) -> tuple[Store, Store]:
        return self._store1, self._store2

    @property
    def _is_one_operator(self) -> bool:
        return self.norm is None and not callable(self.activation)

    def forward(self, x: Any, ids: Any, weights: Any) -> Any:
        x, model_dtype = narrowed(x, self._store1.x_dtype)
        return self._compute(x, ids, weights, model_dtype, model_dtype)

    def _compute(self, x: Any, ids: Any, weights: Any, model_dtype: Any, out_dtype: Any) -> Any:
        """A function that the model has brought gets its input in `model_dtype`."""
        _check_routing(x, ids, weights)
        TORCH.refuse_tangent("x", x)
        if ids.dtype is torch.int64:  # narrowing alone would wrap a large id into the range
            ids = ids.clamp(-1, self.num_experts).int()
        x_format = self.activations and self._store1.x_format(self.activations, ids.numel() // self.num_experts)
        if self._is_one_operator and not needs_gradient(x, weights, self.bias1, self.bias2):
            return self._fused(parts_of(x if x_format is None else quantize(x, x_format)), ids, weights, out_dtype)
        rows, ids, weights = (each.unsqueeze(0).flatten(0, -2) for each in (x, ids, weights))
        sums = unfused(self, rows, ids, weights, x_format, model_dtype)
        return sums.to(out_dtype).reshape(*x.shape[:-1], sums.shape[-1])

    def _fused(self, x: tuple[Any, ...], ids: Any, weights: Any, out_dtype: Any) -> Any:
        first, second = self._store1, self._store2
        others = (ids, weights, self.activation, self.bias1, self.bias2)
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            in_graph = (first.memory, first.form, second.memory, second.form)
            return torch.ops.kachel.moe(*x, *in_graph, *others, dtype_spelling(out_dtype), "")
        # PyTorch's dispatch of an operator takes longer than all the rest.
        return _native.run(_MOE, (*x, packed_in(first.memory), packed_in(second.memory), *others, None, out_dtype), "")

    def __setattr__(self, name: str, value: Any) -> None:
        """Under these names a value would have no effect."""
        if name in WEIGHTS or name.removesuffix("_bias") in ("gate_up_proj", "up_proj", "down_proj"):
            raise RuntimeError(
                f"{name} of a kachel.nn.Experts cannot be assigned: use load_state_dict(), or give "
                "torch.func.functional_call another converted model's named_buffers()"
            )
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, store in zip(WEIGHTS, self._stores, strict=True):
            save_store(store, destination, f"{prefix}{name}.", prefix + self._layout.float_name(name), self.activations)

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
        rest, name = dict(state_dict), WEIGHTS[0]
        try:
            sources = {}
            for name, store in zip(WEIGHTS, self._stores, strict=True):
                self._rename_bias(name, rest, prefix)
                sources[name] = self._take_weight(name, store, rest, prefix)
            # Only packing shows whether values are good, so w2 is tried on a copy before w1 is written.
            _rehearse(self._store2, sources["w2"])
            for name, store in zip(WEIGHTS, self._stores, strict=True):
                _write(store, sources[name])
        except ValueError as error:
            error_msgs.append(f"{prefix}{name} was not loaded: {error}")
            return
        missing_keys += [f"{prefix}{name}.{_stored.DESCRIPTION}" for name in WEIGHTS if sources[name] is None]
        if isinstance(sources["w1"], Layer):
            self._take_activations(sources["w1"])
        if any(store.is_captured for store in self._stores):  # then the graph also holds the biases' addresses
            local_metadata = {**local_metadata, "assign_to_params_buffers": False}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _rename_bias(self, name: str, state_dict: dict[str, Any], prefix: str) -> None:
        bias, key = getattr(self, BIAS_OF[name]), prefix + BIAS_OF[name]
        if (values := state_dict.pop(prefix + self._layout.float_name(BIAS_OF[name]), None)) is not None:
            state_dict[key] = self._layout.gate_first(name, values, -1)
        check_bias(bias, key, state_dict.get(key))

    def _take_weight(self, name: str, store: Store, state_dict: dict[str, Any], prefix: str) -> Any:
        """Takes the weight's tensors out of the state_dict, and gives a stored layer, float values or None."""
        values = state_dict.pop(prefix + self._layout.float_name(name), None)
        if f"{prefix}{name}.{_stored.DESCRIPTION}" in state_dict:
            layer = stored_layer(state_dict, f"{prefix}{name}.")
            check_shape(store, layer.shape)
            if layer.gated != store.weight.gated:
                raise ValueError(f"gated is {layer.gated} in the state_dict, and {not layer.gated} in the model")
            for key in layer.tensors:
                state_dict.pop(key, None)
            return layer
        if values is None:
            return None
        check_shape(store, tuple(self._layout.as_rows(values).shape))
        return self._layout.gate_first(name, self._layout.as_rows(values), -2)

    def _take_activations(self, w1: Layer) -> None:
        self.activations = if_suitable(w1.activations or self.activations, self.w1)

    def __repr__(self) -> str:
        optional: dict[str, object] = {
            "activation": self.activation,
            "norm": self.norm,
            "activations": self.activations,
        }
        optional |= {name: getattr(self, name) is not None for name in BIAS_OF.values()}
        options = "".join(f", {name}={value!r}" for name, value in optional.items() if value)
        return f"kachel.nn.{type(self).__name__}({self.w1!r}, {self.w2!r}{options})"


def _write(store: Store, source: Any) -> None:
    if isinstance(source, Layer):
        store.load(source)
    elif source is not None:
        store.quantise(source)


def _rehearse(store: Store, source: Any) -> None:
    """Raises what `_write` would, and changes nothing."""
    if isinstance(source, Layer) and store.is_captured:
        store.check_can_load(source.read())
    if source is not None:
        _write(copy.deepcopy(store), source)


def _check_weight(name: str, weight: PackedWeight, bias: Any) -> None:
    if not isinstance(weight, PackedWeight):
        raise not_packed(name, weight)
    if len(weight.shape) != 3:
        raise ValueError(f"{name} has shape {weight.shape}: it must be [E, N, K], as kachel.stack makes it")
    if bias is not None and not isinstance(bias, torch.Tensor):
        raise TypeError(f"{BIAS_OF[name]} is of type {type(bias).__name__}: pass a tensor of PyTorch, or None")
    if bias is not None and bias.shape != weight.shape[:2]:
        raise ValueError(f"{BIAS_OF[name]} has shape {tuple(bias.shape)}: it must be {weight.shape[:2]}, like {name}")


def _check_pair(w1: PackedWeight, w2: PackedWeight, activation: Activation) -> None:
    if w1.shape[0] != w2.shape[0]:
        raise ValueError(f"w1 has {w1.shape[0]} experts and w2 has {w2.shape[0]}: give each expert both weights")
    if callable(activation):
        return
    parse_activation(activation)
    is_gate = activation in GATES
    if is_gate and not w1.gated:
        raise ValueError(f"activation is {activation!r}, and w1 is not gated: pack it with gated=True")
    if (width := w1.shape[1] // (1 + is_gate)) != w2.shape[2]:
        raise ValueError(f"w2 has shape {w2.shape}: its K must be {width}, the columns that w1 and {activation!r} give")


def _check_routing(x: Any, ids: Any, weights: Any) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"ids has dtype {ids.dtype}: use int32 or int64")
    if not ids.ndim or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, ids {tuple(ids.shape)} and weights {tuple(weights.shape)}: they must be "
            "[..., K], [..., slots] and [..., slots]"
        )


def _as_parameter(bias: Any) -> Any:
    if bias is not None and not isinstance(bias, torch.nn.Parameter):
        bias = torch.nn.Parameter(bias.detach(), False)
    if bias is not None and (values := aligned(bias)) is not bias:
        bias.data = values
    return bias
