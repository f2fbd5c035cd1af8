"""The gradient of kachel::linear, which reaches x and the bias."""

from typing import Any

import torch

from .._weight import PackedWeight
from ._torch import FRAMEWORK
from ._torch_weights import packed_in


@torch.library.custom_op("kachel::unpack", mutates_args=())
def unpack(memory: torch.Tensor, n: int, k: int) -> torch.Tensor:
    return PackedWeight(packed_in(memory), FRAMEWORK)._unpack_for(FRAMEWORK)


@unpack.register_fake
def _(memory: Any, n: int, k: int) -> Any:
    return memory.new_empty((n, k), dtype=torch.float32)


def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, _, _, _, memory, _, bias, ctx.activation, *_ = inputs
    # Not save_for_backward, whose hooks would copy the weight to offload it, and would no longer see it change.
    ctx.memory, ctx.version = memory, memory._version
    ctx.k, ctx.x_dtype, ctx.bias_dtype = x.shape[-1], x.dtype, None if bias is None else bias.dtype


def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    if ctx.activation is not None:
        raise RuntimeError("kachel::linear has no gradient through a fused activation: use kachel.nn.Linear")
    if ctx.memory._version != ctx.version:
        raise RuntimeError(
            "this layer's packed weight was modified by an inplace operation, such as update or load_state_dict, "
            "after the forward pass: run backward first, or run the forward pass again"
        )
    n = gradient.shape[-1]
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = (gradient.float() @ unpack(ctx.memory, n, ctx.k)).to(ctx.x_dtype)
    if ctx.bias_dtype is not None:
        of_bias = gradient.float().unsqueeze(0).flatten(0, -2).sum(0).to(ctx.bias_dtype)
    return of_x, None, None, None, None, None, of_bias, None, None, None, None
