"""Where a layer keeps its packed weight."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from .._checkpoints._layer import Layer
from .._devices import parse_device
from .._frameworks._torch import FRAMEWORK as TORCH
from .._place import Place
from .._weight import PackedWeight, from_plain
from ._operators import register


class Store(torch.nn.Module):
    """Tied layers share one, so that they stay tied when the weight is moved, copied or replaced."""

    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        self.hold(weight)

    def hold(self, weight: PackedWeight) -> None:
        self.weight = weight
        # A buffer, so that PyTorch's CUDA graphs use it where it lies, and tools count its size.
        self.register_buffer("memory", register(weight), persistent=False)
        self.x_dtype = torch.float16 if weight.format == "fp16" else torch.bfloat16

    def load(self, layer: Layer) -> None:
        """In place where the two differ only in their values, so that a captured graph sees the new ones."""
        plain, packed = layer.read(), self.weight._packed
        if not plain.can_update(packed):
            self.hold(from_plain(plain, TORCH, packed.device))
            return
        place = Place(TORCH, packed.device)
        packed.update(*plain.source(place), place.stream, place.allocate)
        torch.autograd.graph.increment_version(self.memory)

    def quantise(self, values: Any) -> None:
        self.weight.update(values.detach().to(self.weight.device))
        torch.autograd.graph.increment_version(self.memory)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> "Store":
        """Behind .to(), .cuda(), .half() and the like. Only a change of device concerns a packed weight."""
        device = parse_device(fn(self.memory.new_empty(0)).device, TORCH.current_gpu)
        if device != self.weight._packed.device:
            self.hold(self.weight._copy_for(TORCH, device))
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "Store":
        return Store(copy.deepcopy(self.weight, memo)).train(self.training)  # type: ignore[no-any-return]
