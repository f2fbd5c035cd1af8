"""The operators that only move elements."""

from collections.abc import Sequence
from typing import Any

from .._call import call
from .._config import Config


def permute(x: Any, dims: Sequence[int], *, out: Any = None, config: Config | None = None) -> Any:
    """Copies x, of any type that Kachel knows, so that the result's dimension i is x's dimension dims[i]."""
    return call("permute", x, dims, out, config=config)


def transpose(x: Any, *, out: Any = None) -> Any:
    """Copies x[..., M, N], of any type that Kachel knows, to [..., N, M]."""
    return call("transpose", x, out)


def ck_shuffle(x: Any) -> Any:
    """The weight x[..., N, K] in the (16, 16) shuffle of CK and AITER. N is a multiple of 16, and K of 16 bytes."""
    return call("ck_shuffle", x)


def ck_unshuffle(x: Any) -> Any:
    """The plain weight, as `pack` takes it, of one in that shuffle."""
    return call("ck_unshuffle", x)
