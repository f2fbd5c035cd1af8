"""Activations as 8-bit codes and their scales."""

import dataclasses
from numbers import Integral
from typing import Any

from ._native import Type

CODE_TYPES = {"fp8": Type.fp8, "bf8": Type.bf8, "int8": Type.int8}
WHOLE_ROW = -1


def parse_code_type(format: object) -> Type:
    if isinstance(format, str) and format in CODE_TYPES:
        return CODE_TYPES[format]
    raise ValueError(f"format is {format!r}: use one of {', '.join(map(repr, CODE_TYPES))}")


def parse_group_size(group_size: object) -> int:
    if group_size is None:
        return WHOLE_ROW
    if isinstance(group_size, int | Integral):
        size = int(group_size)
        if size == WHOLE_ROW or (0 < size < 2**31 and size % 32 == 0):
            return size
    raise ValueError(f"group_size is {group_size!r}: use a positive multiple of 32 below 2^31, or -1 for a whole row")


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
        parse_code_type(self.format)
        object.__setattr__(self, "group_size", parse_group_size(self.group_size))
