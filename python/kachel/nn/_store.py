"""Where a layer keeps its packed weight."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._checkpoints._layer import Layer
from .._devices import parse_device
from .._frameworks._torch import FRAMEWORK as TORCH
from .._place import Place
from .._plain import Plain
from .._weight import PackedWeight, from_plain
from ._layer_weight import LayerWeight
from ._operators import multiply, rows_worth_quantising, weight_in
from ._tensors import aligned


class Store(torch.nn.Module):
    """Tied layers share one, so that they stay tied when the weight is moved, copied or replaced.

    `dtype` and `transposed` describe the float tensor that the weight stands for, which may be [K, N].
    """

    def __init__(self, weight: PackedWeight, dtype: Any, transposed: bool = False) -> None:
        super().__init__()
        self.transposed = transposed
        self._hold(weight._weight if isinstance(weight, LayerWeight) else weight, dtype)

    def _hold(self, weight: PackedWeight, dtype: Any) -> None:
        self._own = LayerWeight(weight, dtype, self.transposed)
        # A buffer, so that PyTorch's CUDA graphs use it where it lies, and tools count its size.
        self.register_buffer("memory", weight._tensor, persistent=False)
        self.form, self.x_dtype, self.gated = weight._form, self._own._x_dtype, weight.gated
        self._rows_worth_quantising = rows_worth_quantising(weight)

    @property
    def weight(self) -> LayerWeight:
        """It follows the buffer, which torch.func.functional_call may have exchanged."""
        if self.memory is self._own._tensor:
            return self._own
        return LayerWeight(weight_in(self.memory), self._own.dtype, self.transposed)

    @property
    def is_captured(self) -> bool:
        return self._own._packed.captured

    def x_format(self, activations: str | None, rows: int) -> str | None:
        """What a layer with these `activations` quantises so many rows to."""
        return activations if activations is not None and rows >= self._rows_worth_quantising else None

    def multiply(
        self,
        x: Any,
        bias: Any,
        activation: str | None,
        out_dtype: Any,
        activations: str | None,
        static_scale: float | None = None,
    ) -> Any:
        x_format = activations and self.x_format(activations, math.prod(x.shape[:-1]))
        return multiply(x, self.memory, self.form, bias, activation, out_dtype, x_format, static_scale)

    def load(self, layer: Layer) -> None:
        self.load_plain(layer.read())

    def load_plain(self, plain: Plain) -> None:
        """In place where the two differ only in their values, so that a captured graph sees the new ones."""
        packed = self._own._packed
        self.check_can_load(plain)
        if plain.can_update(packed):
            place = Place(TORCH, packed.device)
            self._own._write(plain.source(place), place)
        else:
            self._hold(from_plain(plain, TORCH, packed.device), self._own.dtype)

    def check_can_load(self, plain: Plain) -> None:
        if self.is_captured and not plain.can_update(self._own._packed):
            raise ValueError(
                f"a CUDA graph has captured {self._own!r}, and the new weight differs from it in more than its values "
                "(in its format, groups, zero points, group_index or type of scales), so the graph could not follow: "
                "load into a new model or a copy.deepcopy of this one, and capture that"
            )

    def quantise(self, values: Any) -> None:
        self._own.update(aligned(values.detach().to(self.memory.device)))

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> "Store":
        """Behind .to(), .cuda(), .half() and the like. Only a change of device concerns the packed values."""
        sample = fn(self.memory.new_empty(0, dtype=self._own.dtype))
        device = parse_device(sample.device, TORCH.current_gpu)
        if device != self._own._packed.device:
            self._hold(self._own._copy_for(TORCH, device), sample.dtype)
        self._own.dtype = sample.dtype
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Behind pickle and copy.deepcopy. A copy of the buffer would be no weight."""
        return Store, (self._own._weight, self._own.dtype, self.transposed), {"training": self.training}
