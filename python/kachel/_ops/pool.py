"""The operators that slide a window over x[N, C, ...], with one to three spatial dimensions."""

from typing import Any

from .._arguments import Padding, PerDimension, both_sides, per_dimension
from .._call import call
from .._config import Config


def pool(
    x: Any,
    reduction: str,
    size: PerDimension,
    *,
    stride: PerDimension | None = None,
    padding: Padding = 0,
    dilation: PerDimension = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    return_indices: bool = False,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """The "max", "mean", "sum" or "absmax" of each window, as in PyTorch's pooling. A NaN is passed on.

    Args:
        x: [N, C, ...]. The result is channels-last if x is.
        reduction: "absmax" is the largest magnitude.
        size: the window's. This and the next three are a number for each spatial dimension, or one for all.
        stride: the default is `size`.
        padding: a pair in a number's place has the padding before and after.
        dilation: the distance between a window's elements.
        ceil_mode: a last window may hang over the end, if it starts before the padding there.
        count_include_pad: a mean counts the padding.
        return_indices: also returns each maximum's place among the spatial elements, in row-major order, as int32.
        out: of the result's shape, to be written and returned.
        config: constraints on the plan.
    """
    window = (per_dimension(size), per_dimension(stride), *both_sides(padding), per_dimension(dilation))
    results = call("pool", x, reduction, *window, ceil_mode, count_include_pad, return_indices, out, config=config)
    return results if return_indices else results[0]


def im2col(
    x: Any,
    size: PerDimension,
    *,
    stride: PerDimension = 1,
    padding: Padding = 0,
    dilation: PerDimension = 1,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """Copies each window of x, of any type that Kachel knows, to a column of [N, C * taps, windows]: torch's `unfold`.

    The other arguments are those of `pool`, and the padding is zeros.
    """
    window = (per_dimension(size), per_dimension(stride), *both_sides(padding), per_dimension(dilation))
    return call("im2col", x, *window, out, config=config)
