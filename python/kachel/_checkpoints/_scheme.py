"""A way of storing quantised layers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from ._layer import FLOAT8_FORMATS, Layer, LayerTensors
from ._tensor import Tensor

_BYTES = (*FLOAT8_FORMATS, "int8", "uint8")


class Scheme(ABC):
    marks: tuple[str, ...]  # a tensor whose name ends in one of these belongs to a quantised layer

    @abstractmethod
    def layer(self, tensors: LayerTensors) -> Layer:
        """Raises ValueError if the tensors do not fit the scheme."""

    def layers(self, tensors: Mapping[str, Tensor]) -> dict[str, Layer]:
        return {name: self.layer(LayerTensors(tensors, name, found)) for name, found in self.find(tensors).items()}

    def find(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The layers' names, each with a tensor that shows that there is such a layer."""
        return {
            name.removesuffix(mark): tensor
            for name, tensor in tensors.items()
            for mark in self.marks
            if name.endswith(mark)
        }


class InPlaceScheme(Scheme):
    """Its codes bear the float tensor's name: NAME.weight for a matrix, and NAME itself for stacked experts."""

    def find(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        codes = {
            name: tensor
            for name, tensor in tensors.items()
            if tensor.dtype in _BYTES and "scale" not in name.rpartition(".")[2]
        }
        stacked = {name: tensor for name, tensor in codes.items() if len(tensor.shape) == 3}
        matrices = {name.removesuffix(".weight"): tensor for name, tensor in codes.items() if name.endswith(".weight")}
        found = super().find(tensors) | matrices
        return {name: tensor for name, tensor in found.items() if f"{name}.weight" not in stacked} | stacked
