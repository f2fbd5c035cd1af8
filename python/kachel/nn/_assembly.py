"""Makes one weight of experts out of the rows of a checkpoint's layers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from .._checkpoints._joining import concat_rows, stack_experts
from .._checkpoints._layer import Layer
from .._plain import Array, Plain
from .._shard import select_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Assembly:
    """`rows` is [E, N], and counts through the rows of all sources, which are matrices or one set of experts."""

    sources: Sequence[Layer]
    rows: Array

    @classmethod
    def of_stacked(cls, layer: Layer) -> "Assembly":
        return cls([layer], np.arange(layer.shape[0] * layer.shape[1]).reshape(layer.shape[:2]))

    def error(self, cause: str) -> ValueError:
        first, others = self.sources[0], len(self.sources) - 1
        return ValueError(f"{first.origin}: layer {first.name}{f' with {others} more' if others else ''} {cause}")

    def layer(self, gated: bool) -> Layer:
        first = self.sources[0]
        if len({each.shape[-1] for each in self.sources}) > 1:
            raise self.error("should make one weight of experts, but they differ in K")
        for scales in filter(None, (each.input_scales for each in self.sources)):
            raise scales.error("scales the input of one expert, which Kachel cannot do")
        read = self._stacked().read if len(first.shape) == 3 else self._read_one_by_one
        shape, tensors = (*self.rows.shape, first.shape[-1]), [name for each in self.sources for name in each.tensors]
        return Layer(
            first.name, first.origin, shape, tensors, lambda: dataclasses.replace(read(), gated=gated), gated=gated
        )

    def _stacked(self) -> Layer:
        layer = self.sources[0]
        order = self.rows - self.of_stacked(layer).rows[:, :1] if self.rows.shape == layer.shape[:2] else None
        if order is None or len(self.sources) > 1 or (order != order[:1]).any():
            raise self.error("has rows that the model moves between experts, which Kachel cannot do")
        return layer if (np.diff(order) == 1).all() else layer.rows(order[0])

    @functools.cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(each.shape[0] for each in self.sources)])

    def _read_one_by_one(self) -> Plain:
        return self._join(stack_experts, [self._read_expert(rows) for rows in self.rows])

    def _read_expert(self, rows: Array) -> Plain:
        owners = np.unique(np.searchsorted(self._starts, rows, side="right") - 1)
        used = sorted(owners, key=lambda source: np.argmax(rows == self._starts[source]))
        joined = self._join(concat_rows, [self.sources[source].read() for source in used])
        held = np.concatenate([np.arange(self._starts[source], self._starts[source + 1]) for source in used])
        if np.array_equal(held, rows):
            return joined
        by_number = np.argsort(held)
        return select_rows(joined, by_number[np.searchsorted(held, rows, sorter=by_number)])

    def _join(self, join: Callable[[list[Plain]], Plain], parts: list[Plain]) -> Plain:
        try:
            return join(parts)
        except ValueError as error:
            raise self.error(f"should make one weight of experts, but {error}") from None
