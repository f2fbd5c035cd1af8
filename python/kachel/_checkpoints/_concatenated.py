"""transformers saves some models' q, k and v as one layer, by concatenating each of their tensors."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._plain import Plain
from ._layer import ANY, Layer, LayerTensors
from ._tensor import Tensor

# Hands out a layer's tensor by its suffix, if it has one of the dtypes and the shape.
Take = Callable[[str, Sequence[str], Sequence[int | None]], Tensor]


class RowsInTurn:
    """Hands each of the layers its rows of the concatenated tensors."""

    def __init__(self, tensors: LayerTensors) -> None:
        self._tensors = tensors
        self._handed_out = Counter[tuple[str, tuple[str, ...]]]()

    def take(self, suffix: str, dtypes: Sequence[str], shape: Sequence[int | None]) -> Tensor:
        whole, key = self._tensors.take(suffix, dtypes, (ANY, *shape[1:])), (suffix, tuple(dtypes))
        rows, row_bytes = shape[0] or 0, math.prod(whole.shape[1:]) * whole.numpy_dtype().itemsize
        offset = self._handed_out[key] * row_bytes
        self._handed_out[key] += rows
        return dataclasses.replace(
            whole, shape=(rows, *whole.shape[1:]), read_bytes=lambda start, size: whole.read_bytes(offset + start, size)
        )

    def check_lengths(self) -> None:
        for (suffix, dtypes), rows in self._handed_out.items():
            self._tensors.take(suffix, dtypes, (rows,), (rows, ANY))


def concatenated(tensors: LayerTensors, parts: Sequence[Layer]) -> Layer:
    """It can always be cut into its parts again. It is one weight only if they agree in what their rows share."""

    def read() -> Plain:
        first, *others = plains = [part.read() for part in parts]
        if first.group_rows != 1 or not all(_share_alike(first, other) for other in others):
            raise tensors.error(
                f"holds {len(parts)} concatenated layers, whose scales do not make one weight: "
                "load them into their model with kachel.nn.load"
            )
        by_row = (name for name in ("codes", "scales", "zeros") if getattr(first, name) is not None)
        joined: dict[str, Any] = {name: np.concatenate([getattr(each, name) for each in plains]) for name in by_row}
        return dataclasses.replace(first, **joined)

    shape = (sum(part.shape[0] for part in parts), parts[0].shape[1])
    return dataclasses.replace(tensors.layer(shape, read), parts=parts, activations=parts[0].activations)


def _share_alike(a: Plain, b: Plain) -> bool:
    shared = ("global_scale", "group_index")
    return not a.two_level and all(np.array_equal(getattr(a, name), getattr(b, name)) for name in shared)
