"""A way of storing quantised layers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from ._layer import Layer, LayerTensors
from ._tensor import Tensor


class Scheme(ABC):
    marks: tuple[str, ...]  # a tensor whose name ends in one of these belongs to a quantised layer

    @abstractmethod
    def layer(self, tensors: LayerTensors) -> Layer:
        """Raises ValueError if the tensors do not fit the scheme."""

    def layers(self, tensors: Mapping[str, Tensor]) -> dict[str, Layer]:
        found = {
            name.removesuffix(mark): tensor
            for name, tensor in tensors.items()
            for mark in self.marks
            if name.endswith(mark)
        }
        return {name: self.layer(LayerTensors(tensors, name, tensor)) for name, tensor in found.items()}
