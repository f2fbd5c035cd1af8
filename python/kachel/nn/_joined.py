"""Layers that read the same input and keep their rows in one packed weight, so that one launch serves them all.

Each stays a `Linear` under its own name, and saves, loads and moves as before.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._checkpoints._layer import Layer
from .._frameworks._torch import FRAMEWORK as TORCH
from .._join import concat
from .._pack_arguments import Source
from .._place import Place
from .._shard import select_rows
from .._weight import PackedWeight, from_plain
from ._layer_weight import LayerWeight, _DeviceName
from ._linear import Linear
from ._operators import ACTIVATIONS
from ._store import Store
from ._tensors import aligned


def join(layers: Sequence[Linear], gated: bool) -> None:
    """Raises ValueError, and changes nothing, if `concat` refuses the weights."""
    weights = [layer.weight._weight for layer in layers]
    whole, start = Store(concat(weights, gated=gated), layers[0].weight.dtype), 0
    for layer in layers:
        layer._store = Rows(whole, start, start + layer.out_features).train(layer.training)
        start += layer.out_features


def joined_store(layers: Sequence[Any]) -> Store | None:
    """The store whose weight is exactly those of the layers in turn, if there is one."""
    if not all(isinstance(layer, Linear) for layer in layers):
        return None
    stores = [layer._store for layer in layers]
    if len(stores) == 1 and isinstance(stores[0], Store):
        return stores[0]
    start = 0
    for store in stores:
        if not isinstance(store, Rows) or store.whole is not stores[0].whole or store.start != start:
            return None
        start = store.stop
    whole: Store = stores[0].whole
    return whole if start == whole.weight.shape[0] else None


class Rows(torch.nn.Module):
    """Takes the place of a layer's `Store`, and stands for some rows of a larger one."""

    transposed = False

    def __init__(self, whole: Store, start: int, stop: int) -> None:
        super().__init__()
        self.whole, self.start, self.stop = whole, start, stop

    @property
    def weight(self) -> LayerWeight:
        return _WeightOfRows(self)

    @property
    def memory(self) -> Any:
        return self.whole.memory

    @property
    def x_dtype(self) -> Any:
        return self.whole.x_dtype

    @property
    def is_captured(self) -> bool:
        return self.whole.is_captured

    def multiply(
        self,
        x: Any,
        bias: Any,
        activation: str | None,
        out_dtype: Any,
        activations: str | None,
        static_scale: float | None = None,
    ) -> Any:
        """The kernels take no part of a weight, so a layer that is called by itself multiplies by all of it."""
        if bias is not None:
            bias = torch.nn.functional.pad(bias, (self.start, self.whole.weight.shape[0] - self.stop))
        sums_dtype = out_dtype if activation is None else torch.float32
        sums = self.whole.multiply(x, bias, None, sums_dtype, activations, static_scale)
        return ACTIVATIONS[activation](sums[..., self.start : self.stop]).to(out_dtype).contiguous()

    def load(self, layer: Layer) -> None:
        self.write(layer.pack(TORCH, self.whole.weight._packed.device))

    def quantise(self, values: Any) -> None:
        self.weight.update(aligned(values.detach().to(self.whole.memory.device)))

    def cut_out(self) -> PackedWeight:
        return self._cut([(self.start, self.stop)])[0]

    def write(self, rows: PackedWeight) -> None:
        """Rows that cannot be joined with their neighbours, such as those of another format, leave them."""
        old = self.whole.weight
        before, after = self._cut([(0, self.start), (self.stop, old.shape[0])])
        try:
            joined = concat([each for each in (before, rows, after) if each.shape[0]], gated=old.gated)
        except ValueError:
            self.whole.check_can_load(rows._plain())
            self.whole, self.start, self.stop = Store(rows, old.dtype), 0, rows.shape[0]
        else:
            self.whole.load_plain(joined._plain())

    def _cut(self, ranges: list[tuple[int, int]]) -> list[PackedWeight]:
        whole = self.whole.weight
        plain = dataclasses.replace(whole._plain(), gated=False)
        return [from_plain(select_rows(plain, np.arange(*each)), TORCH, whole._packed.device) for each in ranges]


def _of_the(owner: Callable[["_WeightOfRows"], Any], name: str) -> Any:
    return property(lambda self: getattr(owner(self), name))


class _WeightOfRows(LayerWeight):
    """Its form is known at once. Whatever needs its values works on a copy of them, and `update` writes that back."""

    def __init__(self, rows: Rows) -> None:
        whole = rows.whole.weight
        self._rows, self._origin, self._transposed = rows, TORCH, False
        self._shape = (rows.stop - rows.start, whole.shape[1])
        self.dtype, self._x_dtype, self._device_name = whole.dtype, whole._x_dtype, _DeviceName(whole._weight.device)
        self._copied: tuple[object, PackedWeight] | None = None

    def _whole(self) -> LayerWeight:
        return self._rows.whole.weight

    def _copy(self) -> PackedWeight:
        state = (self._whole()._packed, self._whole()._tensor._version)
        if self._copied is None or self._copied[0] != state:
            self._copied = state, self._rows.cut_out()
        return self._copied[1]

    _weight = property(_copy)
    _packed, _tensor, _form = _of_the(_copy, "_packed"), _of_the(_copy, "_tensor"), _of_the(_copy, "_form")
    format, group_size, sparse = _of_the(_whole, "format"), _of_the(_whole, "group_size"), _of_the(_whole, "sparse")
    symmetric, activations = _of_the(_whole, "symmetric"), _of_the(_whole, "activations")
    is_cpu, is_cuda, is_meta = _of_the(_whole, "is_cpu"), _of_the(_whole, "is_cuda"), _of_the(_whole, "is_meta")

    @property
    def gated(self) -> bool:
        return False

    def record_stream(self, stream: Any) -> None:
        self._whole().record_stream(stream)

    def _write(self, source: Source, place: Place) -> None:
        copy = self._copy()
        copy._write(source, place)
        self._copied = None
        self._rows.write(copy)
