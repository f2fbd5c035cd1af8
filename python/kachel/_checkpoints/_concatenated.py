"""transformers saves some models' q, k and v as one layer, by concatenating each of their tensors."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence

from .._plain import Plain
from ._joining import concat_rows
from ._layer import ANY, Layer, LayerTensors
from ._limits import empty_extent
from ._tensor import Tensor

# Hands out a layer's tensor by its suffix, if it has one of the dtypes and one of the shapes.
Take = Callable[..., Tensor]

_JOINING_COST = 8  # about how many values of 4 bytes joining makes for each row or column


class RowsInTurn:
    """Hands each of the layers its rows of the concatenated tensors."""

    def __init__(self, tensors: LayerTensors) -> None:
        self._tensors = tensors
        self._handed_out = Counter[tuple[str, tuple[str, ...]]]()

    def take(self, suffix: str, dtypes: Sequence[str], shape: Sequence[int | None], *_: object) -> Tensor:
        """Only the first of the shapes can be told apart in a concatenation."""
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
    """It can always be cut into its parts again. It is one weight only if they have one group_index."""

    def read() -> Plain:
        plains = [part.read() for part in parts]
        try:
            return concat_rows(plains)
        except ValueError as error:
            cause = f"holds {len(parts)} concatenated layers, and {error}"
            raise tensors.error(f"{cause}: load them into their model with kachel.nn.load") from None

    shape = (sum(part.shape[0] for part in parts), parts[0].shape[1])
    unheld = _JOINING_COST * sum(empty_extent(part.shape) for part in parts)
    static_scale = max((part.static_scale for part in parts if part.static_scale), default=None)
    whole = tensors.layer(shape, read)
    return dataclasses.replace(
        whole, parts=parts, activations=parts[0].activations, static_scale=static_scale, unheld=unheld
    )
