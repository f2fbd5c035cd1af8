"""kachel.linear as a PyTorch operator, for torch.compile and autograd.

An operator takes only tensors and numbers, so a weight goes as the tensor of its packed bytes. That makes it an input
of the compiled graph: layers of one shape share their code, and a CUDA graph notices when the memory is another. The
kernel is chosen inside, so that no graph depends on M.
"""

import weakref
from typing import Any

import torch

from .. import _linear
from .._frameworks._torch import FRAMEWORK as TORCH
from .._weight import PackedWeight

_weights: weakref.WeakValueDictionary[int, PackedWeight] = weakref.WeakValueDictionary()


def register(weight: PackedWeight) -> torch.Tensor:
    """The tensor that stands for the weight, for as long as that lives."""
    with torch.inference_mode(False):  # or it could not be saved for a backward pass
        memory = weight._packed.memory_as_tensor()
    _weights[memory.data_ptr()] = weight
    return memory


def _weight_in(memory: torch.Tensor) -> PackedWeight:
    weight = _weights.get(memory.data_ptr())
    if weight is None:
        raise RuntimeError(
            "this layer's packed weight is gone, or its buffer was copied apart from it: keep the kachel.nn.Linear "
            "alive, move it with .to(), and save it with state_dict()"
        )
    return weight


@torch.library.custom_op("kachel::linear", mutates_args=())
def linear(
    x: torch.Tensor,
    memory: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    columns: int,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    with torch.no_grad():
        return _linear.linear(x, _weight_in(memory), bias, activation=activation, out_dtype=out_dtype)


@linear.register_fake
def _(x: Any, memory: Any, bias: Any, activation: str | None, columns: int, out_dtype: Any) -> Any:
    return x.new_empty((*x.shape[:-1], columns), dtype=out_dtype)


@torch.library.custom_op("kachel::unpack", mutates_args=())
def _unpack(memory: torch.Tensor, n: int, k: int) -> torch.Tensor:
    return _weight_in(memory)._unpack_for(TORCH)


@_unpack.register_fake
def _(memory: Any, n: int, k: int) -> Any:
    return memory.new_empty((n, k), dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, memory, bias, ctx.activation, _, _ = inputs
    ctx.save_for_backward(memory)
    ctx.k, ctx.x_dtype, ctx.bias_dtype = x.shape[-1], x.dtype, None if bias is None else bias.dtype


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    if ctx.activation is not None:
        raise RuntimeError("kachel::linear has no gradient through a fused activation: use kachel.nn.Linear")
    (memory,), n = ctx.saved_tensors, gradient.shape[-1]
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = (gradient.float() @ _unpack(memory, n, ctx.k)).to(ctx.x_dtype)
    if ctx.bias_dtype is not None:
        of_bias = gradient.float().unsqueeze(0).flatten(0, -2).sum(0).to(ctx.bias_dtype)
    return of_x, None, of_bias, None, None, None


linear.register_autograd(_backward, setup_context=_remember)
