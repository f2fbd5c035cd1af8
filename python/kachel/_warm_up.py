"""Compiles kernels ahead of their first call."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, overload

from . import _native
from ._arguments import parse_activation
from ._call import OPERATORS, outside_graphs
from ._config import Config, config_text
from ._dtypes import DTYPE_NAMES, parse_dtype
from ._kernel import Kernel
from ._native import Type
from ._quantized import CODE_TYPES, WHOLE_ROW
from ._weight import PackedWeight, not_packed


@overload
def warm_up(
    w: PackedWeight,
    dtype: Any,
    *,
    group_size: int | None = None,
    activation: str | None = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> int: ...


@overload
def warm_up(operator: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> int: ...


@outside_graphs
def warm_up(*arguments: Any, **keywords: Any) -> int:
    """Compiles kernels in parallel, runs none of them, and returns how many that is.

    `warm_up(w, dtype)` covers `linear` or `grouped_linear` with the weight `w` at every M, for contiguous x and out.
    `dtype` is that of x. For a `Quantized` x it is the format, and `group_size` is as given to `quantize`.

    `warm_up(kachel.rms_norm, x, weight)` covers that call of any operator. Except for the two matmuls, it also covers
    the same call with any other number of rows.
    """
    if not arguments or not callable(arguments[0]):
        return _warm_up_weight(*arguments, **keywords)
    operator, *rest = arguments
    if not isinstance(operator, Kernel) and (
        not getattr(operator, "__module__", "").startswith("kachel.")
        or getattr(operator, "__name__", "") not in OPERATORS
    ):
        raise TypeError(
            f"the first argument is {operator!r}: pass a packed weight, or an operator such as kachel.softmax"
        )
    return _native.warm_up_calls(lambda: operator(*rest, **keywords))


def _warm_up_weight(
    w: PackedWeight,
    dtype: Any,
    *,
    group_size: int | None = None,
    activation: str | None = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> int:
    if not isinstance(w, PackedWeight):
        raise not_packed("w", w)
    x_type = parse_dtype("dtype", dtype)
    is_quantized = x_type in CODE_TYPES.values()
    if group_size is not None and not is_quantized:
        raise ValueError(f"group_size is {group_size!r}, and an x of {DTYPE_NAMES[x_type]} has none: leave it out")
    if not isinstance(group_size, Integral | None) or abs(int(group_size or 0)) >= 2**63:
        raise ValueError(f"group_size is {group_size!r}: use an integer that has at most 64 bits")
    default = Type.bf16 if is_quantized else x_type
    return w._packed.warm_up(
        x_type,
        WHOLE_ROW if group_size is None else int(group_size),
        default if out_dtype is None else parse_dtype("out_dtype", out_dtype),
        parse_activation(activation),
        bool(fast_math),
        "" if config is None else config_text(config),
    )
