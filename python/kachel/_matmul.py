"""Products of arrays that are not packed."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from . import _native
from ._arguments import is_finite_in_fp32, parse_activation, view_beside, view_of_out
from ._config import Config, config_text
from ._dtypes import parse_dtype
from ._frameworks import Framework, framework_of
from ._native import Activation, Product, Type, View, product_shape
from ._overlap import refuse_overlap

# For two operands of 8 bits. Otherwise the result has the wider one's type.
_RESULT_TYPES = {Type.int8: Type.int32} | dict.fromkeys((Type.fp8, Type.bf8, Type.fp8_fnuz, Type.bf8_fnuz), Type.bf16)


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Any = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> Any:
    """Computes activation(alpha * a @ b + beta * out + bias), on the current stream of a's framework.

    Shapes and broadcasting are those of numpy.matmul, and every array may have any strides.

    Args:
        a: [..., M, K] or [K], of bfloat16, float16, float32, int8, float8_e4m3fn or float8_e5m2.
        b: [..., K, N] or [K], of a's type. The two float8 types may be mixed, and so may a 16-bit float with an
            8-bit type, either way round.
        bias: [N] of float32, float16 or bfloat16.
        activation: "relu", "gelu", "gelu_tanh", "silu" or None.
        alpha: the product's factor.
        beta: the factor of out's old values. With 0 they are not read.
        out: of the result's shape, to be written and returned. It must not overlap an input.
        out_dtype: bfloat16, float16, float32, or for two int8 also int32, with no alpha, beta, bias or activation.
            The default is the type of `out`, else int32 for two int8, bfloat16 for two float8, or the wider type.
        fast_math: allows tf32 for float32, and sums of float8 products in the tensor cores' own, shorter format.
        config: constraints on the plan, such as {"persistent": True, "stages": 3}.

    Returns:
        [..., M, N] without the dimension that a vector lacks, an array of a's framework.
    """
    constraints = "" if config is None else config_text(config)
    epilogue = _parse_epilogue(activation, alpha, beta, out)
    framework = framework_of("a", a)
    framework.refuse_gradient("a", a)
    a_view, b_view = framework.view("a", a), view_beside("a", framework, "b", b)
    bias_view = None if bias is None else view_beside("a", framework, "bias", bias)
    shape, device = product_shape(a_view, b_view), a_view.device
    out_view = _result_view(framework, a_view, b_view, shape, out, out_dtype)

    stream = framework.stream(device)
    product = Product(a_view, b_view, bias_view, out_view, *epilogue, bool(fast_math), constraints, stream)
    if out is not None and product.calls > 1:
        refuse_overlap(out_view, a=a_view, b=b_view, bias=bias_view)
    elif out is not None and len(shape) > 2:
        refuse_overlap(out_view)  # with itself, which the library would report in the terms of its merged dimensions
    _run(framework, product, device)
    if out is not None:
        framework.mark_written(out)
    return out_view.array


def grouped_matmul(
    list_of_a: Sequence[Any],
    list_of_b: Sequence[Any],
    *,
    bias: Sequence[Any] | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Sequence[Any] | None = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> list[Any]:
    """`matmul` for each pair of matrices, in few launches. Each pair has its own M, N and K, which may be 0.

    `bias` and `out` are lists too, with an array for each pair. No `out` may overlap any other array.
    """
    constraints = "" if config is None else config_text(config)
    epilogue = _parse_epilogue(activation, alpha, beta, out)
    for name, arrays in {"list_of_a": list_of_a, "list_of_b": list_of_b, "bias": bias, "out": out}.items():
        if arrays is None and name in ("bias", "out"):
            continue
        if not isinstance(arrays, list | tuple):
            raise TypeError(f"{name} is a {type(arrays).__name__}: pass a list with an array for each group")
        if len(arrays) != len(list_of_a):
            raise ValueError(f"{name} has {len(arrays)} arrays and list_of_a {len(list_of_a)}: give one for each group")
        if any(array is None for array in arrays):
            raise TypeError(f"{name} holds None: give an array for each group")
    if not list_of_a:
        return []
    framework = framework_of("list_of_a[0]", list_of_a[0])

    def views(name: str, arrays: Sequence[Any], rank: int) -> list[View]:
        result = [view_beside("list_of_a[0]", framework, f"{name}[{i}]", array) for i, array in enumerate(arrays)]
        for i, view in enumerate(result):
            if len(view.shape) != rank:
                raise ValueError(f"{name}[{i}] has shape {view.shape}: it must have {rank} dimensions")
        return result

    a_views, b_views, biases = (
        views("list_of_a", list_of_a, 2),
        views("list_of_b", list_of_b, 2),
        views("bias", bias or [], 1),
    )
    results = [
        _result_view(framework, a, b, (a.shape[0], b.shape[1]), given, out_dtype)
        for a, b, given in zip(a_views, b_views, out or [None] * len(a_views), strict=True)
    ]
    device = a_views[0].device
    _native.grouped_matmul(
        a_views, b_views, biases, results, *epilogue, bool(fast_math), constraints, framework.stream(device)
    )
    framework.finish(device)
    for array in out or []:
        framework.mark_written(array)
    return [view.array for view in results]


def _parse_epilogue(activation: str | None, alpha: float, beta: float, out: object) -> tuple[Activation, float, float]:
    epilogue = parse_activation(activation), _parse_factor("alpha", alpha), _parse_factor("beta", beta)
    if out is None and beta != 0:
        raise ValueError(f"beta is {beta!r}, and there is no out for it to scale: pass out, or leave beta out")
    return epilogue


def _result_view(framework: Framework, a: View, b: View, shape: tuple[int, ...], out: Any, out_dtype: Any) -> View:
    if out is None:
        return framework.empty(shape, _result_type(a, b, out_dtype), a.device)
    return view_of_out("a", framework, out, shape, out_dtype)


def _parse_factor(name: str, factor: object) -> float:
    if isinstance(factor, float | int | Real) and is_finite_in_fp32(factor):
        return float(factor)
    raise ValueError(f"{name} is {factor!r}: use a plain number that is finite in float32")


def _result_type(a: View, b: View, out_dtype: Any) -> Type:
    if out_dtype is not None:
        return parse_dtype("out_dtype", out_dtype)
    wider = b.type if a.type in _RESULT_TYPES and b.type not in _RESULT_TYPES else a.type
    return _RESULT_TYPES.get(wider, wider)


def _run(framework: Framework, product: Product, device: int) -> None:
    """The scratch goes back to the allocator on return, which is safe once `finish` has put the work in order."""
    size = product.workspace_bytes()
    workspace = framework.empty((size,), Type.uint8, device) if size else None
    product.run(workspace)
    framework.finish(device)
