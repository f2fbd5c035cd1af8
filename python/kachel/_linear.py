"""The linear layer. A warm call's host time counts, so the common case takes few steps."""

from typing import Any

from ._arguments import parse_activation, reshaped, view_beside, view_of_indices, view_of_out, with_even_rows
from ._config import Config, config_text
from ._dtypes import DTYPE_NAMES, parse_dtype
from ._frameworks import Framework, framework_of
from ._native import Type, View
from ._overlap import refuse_overlap
from ._quantized import CODE_TYPES, WHOLE_ROW, Quantized, parse_group_size
from ._weight import PackedWeight, not_packed

_QUANTIZED_RESULT = Type.bf16


def linear(
    x: Any,
    w: PackedWeight,
    bias: Any = None,
    *,
    activation: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> Any:
    """Computes activation(x @ w.unpack().T + bias) with float32 sums, on the current stream of x's framework.

    Args:
        x: [..., K] of bfloat16 or float16, with any strides; for a bf16 or fp16 weight, of the weight's type. Or a
            `Quantized`: int8 for an int8 weight, and fp8 or bf8 for the other weights of 8 bits or fewer.
        w: an [N, K] weight from `pack`, on x's device.
        bias: [N] of float32, float16 or bfloat16.
        activation: "relu", "gelu", "gelu_tanh", "silu" or None. Or for a gated weight "swiglu", which is
            silu(gate) * up and has N / 2 columns.
        out: [..., N], to be written and returned. It must not overlap an input.
        out_dtype: bfloat16, float16 or float32. The default is the type of `out`, else of x, or bfloat16 for codes.
        fast_math: allows sums of fp8 products in the tensor cores' own, shorter format.
        config: constraints on the plan, such as {"async": False, "stages": 3}.

    Returns:
        [..., N], an array of x's framework.
    """
    if not isinstance(w, PackedWeight):
        raise not_packed("w", w)
    if len(w._shape) != 2:
        raise ValueError(f"w has shape {w._shape}, so it holds experts: use grouped_linear")
    return _multiply(x, w, None, bias, activation, out, out_dtype, fast_math, config)


def grouped_linear(
    x: Any,
    w: PackedWeight,
    offsets: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> Any:
    """`linear` in one launch, with expert e's matrix for the rows from offsets[e - 1] (or 0) up to offsets[e].

    Rows past the last offset are neither read nor written: `out` keeps its values there, and a new result holds
    whatever its memory held, as an array from `empty` does.

    Args:
        x: [M, K], sorted by expert.
        w: an [E, N, K] weight from `pack`.
        offsets: int32 [E] on x's device. Only the kernel reads it, so it may change between the replays of a graph. An
            offset counts as at least the one before it, and at most M.
        bias: [N], or [E, N] for one of each expert's own.
    """
    if not isinstance(w, PackedWeight):
        raise not_packed("w", w)
    if len(w._shape) != 3:
        raise ValueError(f"w has shape {w._shape}, with no experts: pack an [E, N, K] weight, or use linear")
    if offsets is None:
        raise TypeError("offsets is None: pass an int32 array with the end row of each expert")
    return _multiply(x, w, offsets, bias, activation, out, out_dtype, fast_math, config)


def warm_up(
    w: PackedWeight,
    dtype: Any,
    *,
    group_size: int | None = None,
    activation: str | None = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> int:
    """Compiles, in parallel, the kernels that `linear` or `grouped_linear` needs for `w` at every M.

    `dtype` is that of x. For a `Quantized` x it is the format, and `group_size` is as given to `quantize`. This covers
    contiguous x and out; other strides may need a kernel of their own.

    Returns:
        How many kernels that is.
    """
    if not isinstance(w, PackedWeight):
        raise not_packed("w", w)
    x_type = parse_dtype("dtype", dtype)
    is_quantized = x_type in CODE_TYPES.values()
    if group_size is not None and not is_quantized:
        raise ValueError(f"group_size is {group_size!r}, and an x of {DTYPE_NAMES[x_type]} has none: leave it out")
    default = _QUANTIZED_RESULT if is_quantized else x_type
    return w._packed.warm_up(
        x_type,
        parse_group_size(group_size),
        default if out_dtype is None else parse_dtype("out_dtype", out_dtype),
        parse_activation(activation),
        bool(fast_math),
        "" if config is None else config_text(config),
    )


def _multiply(
    x: Any,
    w: PackedWeight,
    offsets: Any,
    bias: Any,
    activation: str | None,
    out: Any,
    out_dtype: Any,
    fast_math: bool,
    config: Config | None,
) -> Any:
    packed = w._packed
    function = parse_activation(activation)
    constraints = "" if config is None else config_text(config)
    if isinstance(x, Quantized):
        framework, x_view, scales = _read_quantized(x)
        group, out_type = x.group_size, _QUANTIZED_RESULT
    else:
        framework = framework_of("x", x)
        framework.refuse_gradient("x", x)
        x_view, scales = framework.view("x", x), None
        group, out_type = WHOLE_ROW, x_view.type
    bias_view = None if bias is None else view_beside("x", framework, "bias", bias)
    shape, device = packed.result_shape(x_view, function), x_view.device
    if out is None:
        out_view = framework.empty(
            shape, out_type if out_dtype is None else parse_dtype("out_dtype", out_dtype), device
        )
    else:
        out_view = view_of_out("x", framework, out, shape, out_dtype)
    if offsets is not None:
        offsets, bias_view = _read_for_experts(framework, w, x_view, offsets, bias_view)

    result = out_view
    if not (x_view.collapses and out_view.collapses and (scales is None or scales.collapses)):
        refuse_overlap(out_view, **{"x": x_view, "x.scales": scales, "bias": bias_view})
        x_view = with_even_rows(framework, "x", x_view)
        scales = scales and with_even_rows(framework, "x.scales", scales)
        result = out_view if out_view.collapses else framework.empty(shape, out_view.type, device)

    stream, fast_math = framework.stream(device), bool(fast_math)
    # The scratch goes back to the allocator on return, which is safe once `finish` has put the work in order.
    _scratch = packed.linear(
        x_view, scales, group, offsets, bias_view, result, function, fast_math, constraints, stream, framework.empty
    )
    framework.finish(device)
    if out is not None:
        if result is not out_view:
            framework.assign(out, result.array)
        framework.mark_written(out)
    return out_view.array


def _read_quantized(x: Quantized) -> tuple[Framework, View, View]:
    framework = framework_of("x.codes", x.codes)
    framework.refuse_gradient("x.codes", x.codes)
    codes, scales = framework.view("x.codes", x.codes), view_beside("x.codes", framework, "x.scales", x.scales)
    code_type = CODE_TYPES[x.format]
    if codes.type is Type.uint8 and code_type is not Type.int8:
        codes = View(codes.array, codes.address, code_type, codes.device, codes.shape, codes.strides)
    elif codes.type is not code_type:
        raise ValueError(
            f"x.codes has dtype {DTYPE_NAMES[codes.type]} and x.format is {x.format!r}: "
            f"give codes of {DTYPE_NAMES[code_type]}"
        )
    if scales.shape in ((), (1,), (1, 1)) and x.group_size == WHOLE_ROW:
        return framework, codes, reshaped(scales, (1, 1), None)
    if codes.shape:  # any other is refused as x
        groups = 1 if x.group_size == WHOLE_ROW else -(-codes.shape[-1] // x.group_size)
        if scales.shape != (*codes.shape[:-1], groups):
            raise ValueError(
                f"x.scales has shape {scales.shape}: for codes of shape {codes.shape} and a group_size of "
                f"{x.group_size} it must be {(*codes.shape[:-1], groups)}"
            )
    return framework, codes, scales


def _read_for_experts(
    framework: Framework, w: PackedWeight, x: View, offsets: Any, bias: View | None
) -> tuple[View, View | None]:
    """The offsets, and the bias as one vector."""
    experts, n, _ = w._shape
    if len(x.shape) != 2:
        raise ValueError(f"x has shape {x.shape}: it must be [M, K], with the rows sorted by expert")
    offsets_view = view_of_indices("x", framework, "offsets", offsets)
    if bias is None or bias.shape == (n,):
        return offsets_view, bias
    if bias.shape != (experts, n):
        raise ValueError(f"bias has shape {bias.shape} and w has shape {w._shape}: it must be ({n},) or {experts, n}")
    if bias.strides != (n, 1):
        bias = framework.view("bias", framework.contiguous(bias.array))
    return offsets_view, reshaped(bias, (experts * n,), None)
