"""Attention under PyTorch's autograd."""

import itertools
from typing import Any

import torch

from .._call import OPERATORS, call
from ._torch_autograd import distinct

# Both passes start with the same parameters. These are their places.
_SHARED = list(itertools.takewhile(lambda each: each.name != "return_lse", OPERATORS["attention"].parameters))
_PLACES = {each.name: place for place, each in enumerate(_SHARED)}
_ARRAYS = tuple(_PLACES[each.name] for each in _SHARED if each.role == "input")
_BIAS, _SINKS = _PLACES["bias"], _PLACES["sinks"]


def draw_seed(q: Any) -> Any:
    """It is drawn on the device, so checkpointing draws it again, and each replay of a graph draws another."""
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=q.device)


def _of_codes(gradient: Any, scales: Any) -> Any:
    """The operator gives the gradient of the values that a cache in fp8 stands for."""
    return gradient if scales is None else gradient * scales.reshape(-1, 1)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Any, k: Any, v: Any, bias: Any, sinks: Any, others: Any, return_lse: bool, config: Any
    ) -> Any:
        inputs = [q, k, v, *others]
        inputs[_BIAS], inputs[_SINKS] = bias, sinks
        y, lse = call("attention", *inputs, True, None, None, config=config)
        ctx.save_for_backward(y, lse, *(inputs[place] for place in _ARRAYS))
        ctx.values = [None if place in _ARRAYS else each for place, each in enumerate(inputs)]
        return (y, lse) if return_lse else y

    @staticmethod
    def backward(ctx: Any, dy: Any, dlse: Any = None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("attention has no gradients of its gradients: leave out create_graph=True")
        y, lse, *arrays = ctx.saved_tensors
        inputs = list(ctx.values)
        for place, array in zip(_ARRAYS, arrays, strict=True):
            inputs[place] = array
        of_bias, of_sinks = ctx.needs_input_grad[3:5]
        dq, dk, dv, dbias, dsinks = call("attention_backward", *inputs, dy, y, lse, dlse, of_bias, of_sinks)
        dk, dv = _of_codes(dk, inputs[_PLACES["k_scale"]]), _of_codes(dv, inputs[_PLACES["v_scale"]])
        return dq, dk, dv, dbias if of_bias else None, dsinks if of_sinks else None, None, None, None


def differentiable_attention(inputs: tuple[Any, ...], return_lse: bool, out: Any, config: Any) -> Any:
    if out is not None:
        raise ValueError("out is given, but autograd cannot follow it: leave it out, or call under torch.no_grad()")
    if inputs[_PLACES["block_table"]] is not None:
        raise ValueError("a paged cache has no gradients: gather its pages first, or call under torch.no_grad()")
    for name in ("alibi_slopes", "k_scale", "v_scale"):
        if getattr(inputs[_PLACES[name]], "requires_grad", False):
            raise ValueError(f"{name} requires a gradient, but only q, k, v, bias and sinks get one: detach it")
    others = tuple(None if place in (_BIAS, _SINKS) else each for place, each in enumerate(inputs))[3:]
    return Attention.apply(*distinct(*inputs[:3], inputs[_BIAS], inputs[_SINKS]), others, return_lse, config)
