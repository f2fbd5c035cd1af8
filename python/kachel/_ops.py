"""The operators around a product. Each is one kernel, on the current stream of x's framework.

Unless a docstring says otherwise, arrays are bfloat16, float16 or float32 with any strides, a row is the last
dimension, and the arithmetic is float32. `out` is written and returned, and must not overlap an input. `out_dtype`
defaults to the type of `out`, else of x.
"""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np

from . import _native
from ._arguments import view_beside, view_of_out
from ._dtypes import parse_dtype
from ._frameworks import Framework, framework_of
from ._native import Reduction, Type, View
from ._overlap import refuse_overlap
from ._quantized import WHOLE_ROW, Quantized, parse_code_type, parse_group_size

_CK_ROWS = 16
_REDUCTIONS = {each.name: each for each in Reduction}
_LARGEST_EPS = float(np.finfo(np.float32).max)


def quantize(x: Any, format: str, group_size: int | None = None) -> Quantized:
    """Rounds x to 8-bit codes, with a float32 scale for each group. `linear` takes the result as its x.

    A scale is its group's largest magnitude over 448, 57344 or 127, and at least 2^-126. A NaN or an infinity in the
    group makes it NaN.

    Args:
        x: [..., K].
        format: "fp8", "bf8" or "int8".
        group_size: how many neighbours in a row share a scale: a multiple of 32, or None or -1 for all. The last group
            may be short.
    """
    code_type, group = parse_code_type(format), parse_group_size(group_size)
    framework, view = _view_of_x(x)
    codes, scales = _empty_quantized(framework, view, code_type, group)
    rows = _rows_of(framework, "x", view)
    _native.quantize(rows, code_type, codes, scales, group, framework.stream(view.device))
    framework.finish(view.device)
    return Quantized(codes.array, scales.array, format, group)


def transpose(x: Any, *, out: Any = None) -> Any:
    """Copies x[..., M, N], of any type that Kachel knows, to [..., N, M]."""
    framework, view = _view_of_x(x, rank=2)
    *batch, rows, cols = view.shape
    result = _result(framework, view, (*batch, cols, rows), out, None)
    return _write(framework, _native.transpose, view, result, out, _as_batch)


def ck_shuffle(x: Any) -> Any:
    """The weight x[..., N, K] in the (16, 16) shuffle of CK and AITER. N is a multiple of 16, and K of 16 bytes."""
    return _reorder(_native.ck_shuffle, x)


def ck_unshuffle(x: Any) -> Any:
    """The plain weight, as `pack` takes it, of one in that shuffle."""
    return _reorder(_native.ck_unshuffle, x)


def _reorder(run: Callable[[View, View, int], None], x: Any) -> Any:
    framework, view = _view_of_x(x, rank=2)
    if view.shape[-2] % _CK_ROWS != 0:
        raise ValueError(f"x has {view.shape[-2]} rows in a matrix: pad them to a multiple of {_CK_ROWS}")
    return _write(framework, run, view, _result(framework, view, view.shape, None, None), None, _as_rows)


def reduce(x: Any, reduction: str, *, out: Any = None, out_dtype: Any = None) -> Any:
    """The "sum", "mean", "max" or "min" of each row of x[..., N], as [...]. A NaN is passed on."""
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}: use one of {', '.join(map(repr, _REDUCTIONS))}")
    framework, view = _view_of_x(x)
    result = _result(framework, view, view.shape[:-1], out, out_dtype)

    def run(rows: View, column: View, stream: int) -> None:
        _native.reduce(rows, column, _REDUCTIONS[reduction], stream)

    return _write(framework, run, view, _reshaped(result, (*result.shape, 1), (*result.strides, 1)), out, _as_rows)


def softmax(x: Any, *, out: Any = None, out_dtype: Any = None) -> Any:
    """The softmax of each row of x[..., N]. A row with a NaN or +inf, or of -inf alone, gives NaN."""
    framework, view = _view_of_x(x)
    return _write(framework, _native.softmax, view, _result(framework, view, view.shape, out, out_dtype), out, _as_rows)


def topk_softmax(x: Any, k: int, *, renormalize: bool = False) -> tuple[Any, Any]:
    """The k largest values of each row's softmax, in falling order, and their columns: a router's choice of experts.

    Among equal elements the first comes first. With `renormalize` the k values are divided by their sum.

    Returns:
        float32 values and int32 indices, each [..., k].
    """
    framework, view = _view_of_x(x)
    *leading, cols = view.shape
    if not isinstance(k, int | Integral) or not 0 <= int(k) <= cols:
        raise ValueError(f"k is {k!r}: use an integer from 0 to the length of x's rows, {cols}")
    values, indices = (framework.empty((*leading, int(k)), type_, view.device) for type_ in (Type.fp32, Type.int32))
    rows = _rows_of(framework, "x", view)
    _native.topk_softmax(rows, values, indices, bool(renormalize), framework.stream(view.device))
    framework.finish(view.device)
    return values.array, indices.array


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5, out: Any = None, out_dtype: Any = None
) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias for each row of x[..., N]. weight and bias are [N]."""
    return _norm(_native.layer_norm, x, weight, bias, eps, out, out_dtype)


def rms_norm(x: Any, weight: Any = None, *, eps: float = 1e-5, out: Any = None, out_dtype: Any = None) -> Any:
    """x / sqrt(mean(x * x) + eps) * weight for each row of x[..., N]. weight is [N]."""
    return _norm(_native.rms_norm, x, weight, None, eps, out, out_dtype)


def add_rms_norm_quantize(
    x: Any, residual: Any, weight: Any, format: str, group_size: int | None = None, *, eps: float = 1e-5
) -> tuple[Quantized, Any]:
    """quantize(rms_norm(x + residual, weight), format, group_size), and x + residual.

    The sum is rounded to x's type, and the norm stays in float32. residual has x's shape and type, and weight is [K]
    or None. Whole rows and groups of 32, 64 or 128 are the fast ones.
    """
    code_type, group, epsilon = parse_code_type(format), parse_group_size(group_size), _parse_eps(eps)
    framework, view = _view_of_x(x)
    addend = view_beside("x", framework, "residual", residual)
    if addend.shape != view.shape:
        raise ValueError(f"residual has shape {addend.shape}: it must have the shape of x, {view.shape}")
    factors = _optional_view(framework, "weight", weight)
    codes, scales = _empty_quantized(framework, view, code_type, group)
    total = framework.empty(view.shape, view.type, view.device)
    rows, addend = _rows_of(framework, "x", view), _rows_of(framework, "residual", addend)
    stream = framework.stream(view.device)
    _native.add_rms_norm_quantize(rows, addend, factors, total, code_type, codes, scales, group, epsilon, stream)
    framework.finish(view.device)
    return Quantized(codes.array, scales.array, format, group), total.array


def _norm(
    native: Callable[[View, View, View | None, View | None, float, int], None],
    x: Any,
    weight: Any,
    bias: Any,
    eps: float,
    out: Any,
    out_dtype: Any,
) -> Any:
    epsilon = _parse_eps(eps)
    framework, view = _view_of_x(x)
    factors, addends = _optional_view(framework, "weight", weight), _optional_view(framework, "bias", bias)
    result = _result(framework, view, view.shape, out, out_dtype)

    def run(rows: View, to: View, stream: int) -> None:
        native(rows, to, factors, addends, epsilon, stream)

    return _write(framework, run, view, result, out, _as_rows, weight=factors, bias=addends)


def _parse_eps(eps: object) -> float:
    if isinstance(eps, float | int | Real) and 0 <= float(eps) <= _LARGEST_EPS:
        return float(eps)
    raise ValueError(f"eps is {eps!r}: use a plain number that is not negative and is finite in float32, such as 1e-5")


def _view_of_x(x: Any, rank: int = 1) -> tuple[Framework, View]:
    """Refuses a wrong shape before anything is allocated for it."""
    framework = framework_of("x", x)
    framework.refuse_gradient("x", x)
    view = framework.view("x", x)
    shape = view.shape
    if len(shape) < rank:
        raise ValueError(f"x has shape {shape}: it must have {rank} or more dimensions")
    if max(math.prod(shape[:-rank]), *shape[-rank:]) >= 2**31:
        raise ValueError(f"x has shape {shape}, which is 2^31 or more rows, columns or matrices: split it")
    return framework, view


def _optional_view(framework: Framework, name: str, array: Any) -> View | None:
    return None if array is None else view_beside("x", framework, name, array)


def _result(framework: Framework, x: View, shape: tuple[int, ...], out: Any, out_dtype: Any) -> View:
    if out is not None:
        return view_of_out("x", framework, out, shape, out_dtype)
    return framework.empty(shape, x.type if out_dtype is None else parse_dtype("out_dtype", out_dtype), x.device)


def _empty_quantized(framework: Framework, x: View, code_type: Type, group: int) -> tuple[View, View]:
    shape = x.shape
    try:
        codes = framework.empty(shape, code_type, x.device)
    except (RuntimeError, TypeError, ValueError):  # the framework has no such type. Any other failure comes again
        codes = framework.empty(shape, Type.uint8, x.device)
    if group == WHOLE_ROW:
        return codes, framework.empty((*shape[:-1], 1), Type.fp32, x.device)
    # A product reads one group's scales for all rows at once.
    return codes, framework.empty_by_columns((*shape[:-1], -(-shape[-1] // group)), Type.fp32, x.device)


def _rows_of(framework: Framework, name: str, view: View) -> View:
    return view if view.collapses else framework.view(name, framework.contiguous(view.array))


def _reshaped(view: View, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> View:
    return View(view.array, view.address, view.type, view.device, shape, strides)


def _as_rows(view: View) -> View | None:
    return view if view.collapses else None


def _as_batch(view: View) -> View | None:
    """With three dimensions, if one stride walks through all the matrices."""
    shape, strides = view.shape, view.strides
    if 0 not in shape and not _reshaped(view, shape[:-1], strides[:-1]).collapses:
        return None
    steps = [stride for extent, stride in zip(shape[:-2], strides[:-2], strict=True) if extent > 1]
    return _reshaped(view, (math.prod(shape[:-2]), *shape[-2:]), (steps[-1] if steps else 0, *strides[-2:]))


def _write(
    framework: Framework,
    run: Callable[[View, View, int], None],
    x: View,
    result: View,
    out: Any,
    flatten: Callable[[View], View | None],
    **other_inputs: View | None,
) -> Any:
    """Runs an operator from x to result. One whose leading dimensions `flatten` cannot merge goes through a copy."""
    source, target = flatten(x), flatten(result)
    if source is not None and target is not None:
        run(source, target, framework.stream(x.device))
        framework.finish(x.device)
    else:
        refuse_overlap(result, x=x, **other_inputs)
        dense_x = x if source is not None else framework.view("x", framework.contiguous(x.array))
        dense = result if target is not None else framework.empty(result.shape, result.type, result.device)
        _write(framework, run, dense_x, dense, None, flatten)
        if dense is not result:
            framework.assign(result.array, dense.array.reshape(result.array.shape))
    if out is not None:
        framework.mark_written(out)
    return result.array
