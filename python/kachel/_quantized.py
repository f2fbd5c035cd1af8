"""Activations as 8-bit codes and their scales."""

import dataclasses
from typing import Any

from ._native import Type

CODE_TYPES = {"fp8": Type.fp8, "bf8": Type.bf8, "int8": Type.int8}
WHOLE_ROW = -1


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Quantized:
    """What `quantize` returns, and `linear` takes as x. A value is its code times its group's scale.

    Attributes:
        codes: [..., K] of float8_e4m3fn, float8_e5m2 or int8, or uint8 that holds a float8 type's bits.
        scales: [..., ceil(K / group_size)] of float32, or [..., 1] for whole rows.
        format: "fp8", "bf8" or "int8".
        group_size: how many neighbours in a row share a scale: a multiple of 32, or -1 for all.
    """

    __module__ = "kachel"  # so that a pickle does not name a private module

    codes: Any
    scales: Any
    format: str
    group_size: int = WHOLE_ROW

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in CODE_TYPES:
            raise ValueError(f"format is {self.format!r}: use one of {', '.join(map(repr, CODE_TYPES))}")
        if self.group_size is None:
            object.__setattr__(self, "group_size", WHOLE_ROW)  # type: ignore[unreachable, unused-ignore]
