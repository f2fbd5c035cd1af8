"""Grouped convolution in one to three dimensions, and its gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._arguments import Padding, PerDimension, both_sides, per_dimension
from .._call import call, wants_gradient
from .._config import Config


class Window(NamedTuple):
    """The arguments that the three operators share, in their order."""

    stride: Sequence[int]
    padding: Sequence[int]
    padding_after: Sequence[int]
    dilation: Sequence[int]
    groups: int
    fast_math: bool


def _window(
    size: Sequence[int], stride: PerDimension, padding: Padding | str, dilation: PerDimension, groups: int, fast: bool
) -> Window:
    strides, dilations = per_dimension(stride), per_dimension(dilation)
    if not isinstance(padding, str):
        return Window(strides, *both_sides(padding), dilations, groups, fast)
    if padding == "valid":
        return Window(strides, (0,), (), dilations, groups, fast)
    if padding != "same" or any(each != 1 for each in strides):
        raise ValueError(f'padding is {padding!r}: use numbers, "valid", or with a stride of 1 "same"')
    dims = max(len(size), len(dilations))
    totals = [
        (size[dim % len(size)] - 1) * dilations[dim % len(dilations)]
        for dim in range(dims if size and dilations else 0)
    ]
    return Window(
        strides, [each // 2 for each in totals], [(each + 1) // 2 for each in totals], dilations, groups, fast
    )


def _taps(w: Any) -> Sequence[int]:
    return tuple(getattr(w, "shape", ()))[2:]


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: PerDimension = 1,
    padding: Padding | str = 0,
    dilation: PerDimension = 1,
    groups: int = 1,
    activation: str | None = None,
    fast_math: bool = False,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """PyTorch's conv1d, conv2d or conv3d, and then an activation. Under PyTorch it is differentiable.

    Args:
        x: [N, C, ...] of bfloat16, float16 or float32. Channels-last is the fast layout, and the result follows x's.
        w: [K, C / groups, ...] of x's type.
        bias: [K] of any of those types.
        stride: this and the next two are a number for each spatial dimension, or one for all.
        padding: a pair in a number's place has the padding before and after. It may also be "same" or "valid".
        dilation: the distance between a filter's taps.
        groups: how many groups the channels fall into. A filter sees only its own.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        fast_math: allows tf32 for float32.
        out: of the result's shape, to be written and returned.
        config: constraints on the GEMM's plan.
    """
    window = _window(_taps(w), stride, padding, dilation, groups, fast_math)
    if out is None and wants_gradient(x, w, bias):
        from .._frameworks._torch_conv import differentiable_conv

        return differentiable_conv(x, w, bias, window, activation, config)
    return call("conv", x, w, bias, *window, activation, out, config=config)


def conv_backward_input(
    dy: Any,
    w: Any,
    input_size: Sequence[int],
    *,
    stride: PerDimension = 1,
    padding: Padding | str = 0,
    dilation: PerDimension = 1,
    groups: int = 1,
    fast_math: bool = False,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """The gradient of `conv`'s x, from that of its result. `input_size` has the spatial extents of x."""
    window = _window(_taps(w), stride, padding, dilation, groups, fast_math)
    if out is None and wants_gradient(dy, w):
        from .._frameworks._torch_autograd import distinct
        from .._frameworks._torch_conv import InputGradient

        return InputGradient.apply(*distinct(dy, w), per_dimension(input_size), window, config)
    return call("conv_backward_input", dy, w, per_dimension(input_size), *window, out, config=config)


def conv_backward_weight(
    x: Any,
    dy: Any,
    size: PerDimension,
    *,
    stride: PerDimension = 1,
    padding: Padding | str = 0,
    dilation: PerDimension = 1,
    groups: int = 1,
    fast_math: bool = False,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """The gradient of `conv`'s w, from that of its result. `size` has the spatial extents of w, or one for all."""
    window = _window(per_dimension(size), stride, padding, dilation, groups, fast_math)
    if out is None and wants_gradient(x, dy):
        from .._frameworks._torch_autograd import distinct
        from .._frameworks._torch_conv import WeightGradient

        return WeightGradient.apply(*distinct(x, dy), per_dimension(size), window, config)
    return call("conv_backward_weight", x, dy, per_dimension(size), *window, out, config=config)
