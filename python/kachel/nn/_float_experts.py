"""How a module of transformers holds its experts' float tensors."""

import dataclasses
from typing import Any

import torch

WEIGHTS = ("w1", "w2")
BIAS_OF = {"w1": "bias1", "w2": "bias2"}


@dataclasses.dataclass(frozen=True)
class FloatLayout:
    """Its methods take a tensor's name in `Experts`.

    Attributes:
        gated: w1 has a gate's rows too.
        transposed: the weights are [E, K, N].
        interleaved: each of the gate's rows comes just before the one that it gates.
    """

    gated: bool
    transposed: bool = False
    interleaved: bool = False

    def float_name(self, name: str) -> str:
        weight = "down_proj" if name.endswith("2") else "gate_up_proj" if self.gated else "up_proj"
        return weight if name in WEIGHTS else f"{weight}_bias"

    def float_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], shape[2], shape[1]) if self.transposed and len(shape) == 3 else shape

    def as_rows(self, values: Any) -> Any:
        """A view of a float weight, as [E, N, K]."""
        return values.mT if self.transposed and values.ndim == 3 else values

    def reorders(self, name: str) -> bool:
        return self.interleaved and name.endswith("1")

    def gate_first(self, name: str, values: Any, dim: int) -> Any:
        """Brings the outputs, which lie along that dimension, into the order of a gated weight."""
        if not self.reorders(name):
            return values
        along = values.movedim(dim, 0)
        return torch.cat([along[0::2].movedim(0, dim), along[1::2].movedim(0, dim)], dim)
