"""The gradient of kachel::linear, which reaches x and the bias."""

import math
from typing import Any

import torch

from .._ops.matmul import matmul
from .._weight import PackedWeight
from ._torch import FRAMEWORK
from ._torch_weights import packed_in

_MOST_SLAB_BYTES = 64 << 20
_SMALL_WEIGHT_BYTES = 1 << 20  # in 16 bits
_SLAB_MULTIPLE = 256  # columns, which are whole tiles of the product


@torch.library.custom_op("kachel::unpack", mutates_args=())
def unpack(memory: torch.Tensor, n: int, k: int) -> torch.Tensor:
    return PackedWeight(packed_in(memory), FRAMEWORK)._unpack_for(FRAMEWORK)


@unpack.register_fake
def _(memory: Any, n: int, k: int) -> Any:
    return memory.new_empty((n, k), dtype=torch.float32)


@torch.library.custom_op("kachel::times_weight", mutates_args=())
def times_weight(gradient: torch.Tensor, memory: torch.Tensor, form: str, k: int) -> torch.Tensor:
    """gradient @ weight, on the tensor cores.

    The weight goes through 16 bits in slabs of whole columns. So each element of the result is one product's sum.
    """
    packed, n = packed_in(memory), gradient.shape[-1]
    rows = gradient.reshape(math.prod(gradient.shape[:-1]), n)
    is_permuted = packed.columns_offset is not None
    result = rows.new_empty((len(rows), packed.packed_k if is_permuted else k))
    width = _slab_width(n, packed.packed_k)
    scratch, stream = rows.new_empty((n, width)), FRAMEWORK.stream(packed.device)
    for first in range(0, packed.packed_k if len(rows) else 0, width):
        slab, out = scratch[:, : packed.packed_k - first], result[:, first : first + width]
        packed.dequantize(FRAMEWORK.view("slab", slab), first, stream)
        matmul(rows, slab[:, : out.shape[1]], out=out)
    if is_permuted:
        # The table has -1 for a column of padding, which goes to a spare last place.
        plain = memory[packed.columns_offset :][: 4 * packed.packed_k].view(torch.int32).long() % (k + 1)
        places = plain.new_empty(k + 1).scatter_(0, plain, torch.arange(len(plain), device=plain.device))
        result = result.index_select(1, places[:k])
    return result.view(*gradient.shape[:-1], k)


def _slab_width(n: int, packed_k: int) -> int:
    """Equal slabs of at most half the weight, unless that is small."""
    most = min(max(n * packed_k, _SMALL_WEIGHT_BYTES), _MOST_SLAB_BYTES)
    slabs = -(-packed_k // max(most // max(2 * n * _SLAB_MULTIPLE, 1) * _SLAB_MULTIPLE, _SLAB_MULTIPLE))
    return min(-(-packed_k // max(slabs * _SLAB_MULTIPLE, 1)) * _SLAB_MULTIPLE, packed_k) or _SLAB_MULTIPLE


@times_weight.register_fake
def _(gradient: Any, memory: Any, form: str, k: int) -> Any:
    return gradient.new_empty((*gradient.shape[:-1], k))


def _remember_weight(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, ctx.memory, ctx.form, _ = inputs
    ctx.version = ctx.memory._version


def _check_unchanged(ctx: Any) -> None:
    if ctx.memory._version != ctx.version:
        raise RuntimeError(
            "this layer's packed weight was modified by an inplace operation, such as update or load_state_dict, "
            "after the forward pass: run backward first, or run the forward pass again"
        )


def _backward_again(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    _check_unchanged(ctx)
    of_first = torch.ops.kachel.linear(gradient, None, None, None, ctx.memory, ctx.form, None, None, None, False, "")
    return of_first, None, None, None


times_weight.register_autograd(_backward_again, setup_context=_remember_weight)


def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, _, _, _, memory, ctx.form, bias, ctx.activation, *_ = inputs
    # Not save_for_backward, whose hooks would copy the weight to offload it, and would no longer see it change.
    ctx.memory, ctx.version = memory, memory._version
    ctx.k, ctx.x_dtype, ctx.bias_dtype = x.shape[-1], x.dtype, None if bias is None else bias.dtype


def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    if ctx.activation is not None:
        raise RuntimeError("kachel::linear has no gradient through a fused activation: use kachel.nn.Linear")
    _check_unchanged(ctx)
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = times_weight(gradient.to(ctx.x_dtype), ctx.memory, ctx.form, ctx.k)
    if ctx.bias_dtype is not None:
        of_bias = gradient.float().unsqueeze(0).flatten(0, -2).sum(0).to(ctx.bias_dtype)
    return of_x, None, None, None, None, None, of_bias, None, None, None, None
