"""The operators that work on each row.

With `config={"batch_invariant": True}`, a row's bits depend neither on its place nor on the other rows.
"""

from typing import Any

from .._arguments import PerDimension, per_dimension
from .._call import call
from .._config import Config
from .._quantized import WHOLE_ROW, Quantized


def softmax(x: Any, *, out: Any = None, out_dtype: Any = None, config: Config | None = None) -> Any:
    """The softmax of each row of x[..., N]. A row with a NaN or +inf, or of -inf alone, gives NaN."""
    return call("softmax", x, out, out_dtype, config=config)


def topk_softmax(
    x: Any,
    k: int,
    *,
    renormalize: bool = False,
    scoring: str = "softmax",
    bias: Any = None,
    groups: int = 1,
    top_groups: int = 1,
    config: Config | None = None,
) -> tuple[Any, Any]:
    """The k largest values of each row's softmax, in falling order, and their columns: a router's choice of experts.

    Among equal elements the first comes first. With `renormalize` the k values are divided by their sum.

    Args:
        scoring: "softmax" or "sigmoid". This and the next three make DeepSeek's router, for up to 1024 experts, 32
            groups and a k of 32.
        bias: [N], added to the scores for the choice and its order alone.
        groups: the experts form so many groups of neighbours. A group counts by the sum of its two best experts with a
            bias, and by its best without.
        top_groups: only the experts of so many of the best groups can be chosen.

    Returns:
        float32 values and int32 indices, each [..., k].
    """
    results: tuple[Any, Any] = call("topk_softmax", x, k, renormalize, scoring, bias, groups, top_groups, config=config)
    return results


def topk(x: Any, k: int, *, config: Config | None = None) -> tuple[Any, Any]:
    """The k largest values of each row of x[..., N], in falling order, and their columns as int32. Each is [..., k].

    NaN is the largest, and among equal elements the first comes first.
    """
    results: tuple[Any, Any] = call("topk", x, k, config=config)
    return results


def reduce(
    x: Any,
    reduction: str,
    dim: PerDimension | None = -1,
    *,
    out: Any = None,
    out_dtype: Any = None,
    config: Config | None = None,
) -> Any:
    """The "sum", "mean", "max" or "min" over one dimension, several, or with None all. The result lacks those.

    A NaN is passed on.
    """
    return call("reduce", x, reduction, per_dimension(dim), out, out_dtype, config=config)


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    out: Any = None,
    out_dtype: Any = None,
    config: Config | None = None,
) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias for each row of x[..., N]. weight and bias are [N]."""
    return call("layer_norm", x, weight, bias, eps, out, out_dtype, config=config)


def rms_norm(
    x: Any,
    weight: Any = None,
    *,
    eps: float = 1e-5,
    out: Any = None,
    out_dtype: Any = None,
    config: Config | None = None,
) -> Any:
    """x / sqrt(mean(x * x) + eps) * weight for each row of x[..., N]. weight is [N]."""
    return call("rms_norm", x, weight, eps, out, out_dtype, config=config)


def quantize(
    x: Any,
    format: str,
    group_size: int | None = None,
    *,
    smooth: Any = None,
    ids: Any = None,
    config: Config | None = None,
) -> Quantized:
    """Rounds x to 8-bit codes, with a float32 scale for each group. `linear` takes the result as its x.

    A scale is its group's largest magnitude over 448, 57344 or 127, and at least 2^-126. A NaN or an infinity in the
    group makes it NaN.

    Args:
        x: [..., K].
        format: "fp8", "bf8" or "int8".
        group_size: how many neighbours in a row share a scale: a multiple of 32, or None or -1 for all. The last group
            may be short.
        smooth: for smoothquant, x is first multiplied by a factor for each column: [K], or with `ids` [experts, K].
        ids: int32 [...], each row's expert. With [..., slots], the result is [..., slots, K]. An id that is no expert's
            gives a row of zeros.
    """
    codes, scales = call("quantize", x, format, group_size, smooth, ids, config=config)
    return Quantized(codes, scales, format, WHOLE_ROW if group_size is None else group_size)


def add_rms_norm_quantize(
    x: Any,
    residual: Any,
    weight: Any,
    format: str,
    group_size: int | None = None,
    *,
    eps: float = 1e-5,
    config: Config | None = None,
) -> tuple[Quantized, Any]:
    """quantize(rms_norm(x + residual, weight), format, group_size), and x + residual.

    The sum is rounded to x's type, and the norm stays in float32. residual has x's shape and type, and weight is [K]
    or None. Whole rows and groups of 32, 64 or 128 are the fast ones.
    """
    codes, scales, total = call("add_rms_norm_quantize", x, residual, weight, format, group_size, eps, config=config)
    return Quantized(codes, scales, format, WHOLE_ROW if group_size is None else group_size), total
