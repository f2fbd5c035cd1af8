"""An RMS norm that the next product finishes."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Normalized:
    """What `linear_add_norm` returns for a few rows, and `linear` and `linear_qkv` take as x.

    It stands for values / sqrt(squares.sum(-1, keepdims=True) / N + eps).

    Attributes:
        values: bfloat16 [M, N], which the norm's weight has multiplied.
        squares: float32 [M, any number], the partial sums of each row's squares.
    """

    __module__ = "kachel"  # so that a pickle does not name a private module

    values: Any
    squares: Any
    eps: float
