"""Convolution under PyTorch's autograd. Each of its three operators has the other two as its gradients."""

from typing import Any

import torch

from .._call import call
from ._torch_activations import PLAIN_ACTIVATIONS
from ._torch_autograd import distinct


def _remember(ctx: Any, first: Any, second: Any, window: Any, config: Any) -> None:
    ctx.save_for_backward(first, second)
    ctx.settings = window, config


def _of_x(ctx: Any, place: int, dy: Any, w: Any, x: Any) -> Any:
    return InputGradient.apply(dy, w, tuple(x.shape[2:]), *ctx.settings) if ctx.needs_input_grad[place] else None


def _of_w(ctx: Any, place: int, x: Any, dy: Any, w: Any) -> Any:
    return WeightGradient.apply(x, dy, tuple(w.shape[2:]), *ctx.settings) if ctx.needs_input_grad[place] else None


def _of_dy(ctx: Any, place: int, x: Any, w: Any) -> Any:
    return Convolution.apply(x, w, None, *ctx.settings) if ctx.needs_input_grad[place] else None


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, w: Any, bias: Any, window: Any, config: Any) -> Any:
        y = call("conv", x, w, bias, *window, None, None, config=config)
        _remember(ctx, x, w, window, config)
        ctx.bias_dtype = None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        x, w = ctx.saved_tensors
        of_bias = None
        if ctx.needs_input_grad[2]:
            of_bias = dy.sum([0, *range(2, dy.ndim)], dtype=torch.float32).to(ctx.bias_dtype)
        return _of_x(ctx, 0, dy, w, x), _of_w(ctx, 1, x, dy, w), of_bias, None, None


class InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dy: Any, w: Any, input_size: Any, window: Any, config: Any) -> Any:
        dx = call("conv_backward_input", dy, w, input_size, *window, None, config=config)
        _remember(ctx, dy, w, window, config)
        return dx

    @staticmethod
    def backward(ctx: Any, like_x: Any) -> tuple[Any, ...]:
        dy, w = ctx.saved_tensors
        return _of_dy(ctx, 0, like_x, w), _of_w(ctx, 1, like_x, dy, w), None, None, None


class WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, dy: Any, size: Any, window: Any, config: Any) -> Any:
        dw = call("conv_backward_weight", x, dy, size, *window, None, config=config)
        _remember(ctx, x, dy, window, config)
        return dw

    @staticmethod
    def backward(ctx: Any, like_w: Any) -> tuple[Any, ...]:
        x, dy = ctx.saved_tensors
        return _of_x(ctx, 0, dy, like_w, x), _of_dy(ctx, 1, x, like_w), None, None, None


def differentiable_conv(x: Any, w: Any, bias: Any, window: Any, activation: str | None, config: Any) -> Any:
    """The activation's gradient needs the plain sum, so PyTorch applies it."""
    if activation is not None and activation not in PLAIN_ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}: use one of {', '.join(map(repr, PLAIN_ACTIVATIONS))} or None")
    y = Convolution.apply(*distinct(x, w, bias), window, config)
    return y if activation is None else PLAIN_ACTIVATIONS[activation](y)
