"""A layer of experts step by step, for gradients and for what `kachel.moe` does not compute."""

from typing import TYPE_CHECKING, Any

import torch

from .. import _native
from .._call import OPERATORS
from .._dtypes import dtype_spelling
from .._frameworks._torch_weights import packed_in
from .._ops.linear import parts_of
from .._ops.moe import moe_sort
from .._ops.row import quantize
from ._operators import ACTIVATIONS, _straight_through, weight_in
from ._store import Store

if TYPE_CHECKING:
    from ._experts import Experts

_GROUPED_LINEAR = OPERATORS["grouped_linear"]


def unfused(layer: "Experts", x: Any, ids: Any, weights: Any, x_format: str | None, model_dtype: Any) -> Any:
    """Takes [T, K], int32 [T, slots] and [T, slots], and gives the sums in float32. Nothing waits for the device."""
    (tokens, slots), experts = ids.shape, layer.num_experts
    order, offsets = moe_sort(ids, experts)
    places = order.clamp(min=0).long()
    # Each slot reads its own element of the expanded x, so the gradient sums a token's slots in a fixed order.
    rows = x.unsqueeze(1).expand(-1, slots, -1)[places // max(slots, 1), places % max(slots, 1)]
    first = _Product(layer._store1, offsets, layer.bias1, x_format)
    if callable(layer.activation):
        hidden = layer.activation(first(rows, None, model_dtype)).to(x.dtype)
    else:
        hidden = first(rows, layer.activation, x.dtype)
    second = _Product(layer._store2, offsets, layer.bias2, None)
    results = second(hidden, None, torch.float32 if layer.norm is None else model_dtype)
    if layer.norm is not None:
        owners = ids.flatten()[places].clamp(0, experts - 1).long() + layer._first_expert
        results = layer.norm(results, owners).float()
    # The rows of no expert all go to one more place, which is dropped.
    by_slot = results.new_zeros(tokens * slots + 1, results.shape[1])
    by_slot = by_slot.index_copy(0, torch.where(order < 0, tokens * slots, places), results)[:-1]
    factors = torch.where((ids >= 0) & (ids < experts), weights.float(), 0)
    return (by_slot.reshape(tokens, slots, results.shape[1]) * factors.unsqueeze(-1)).sum(1)


def needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


class _Product:
    """kachel.grouped_linear, by the quickest way that serves autograd and the compiler where they are at work."""

    def __init__(self, store: Store, offsets: Any, bias: Any, x_format: str | None) -> None:
        self._memory, self._form, self._offsets, self._bias = store.memory, store.form, offsets, bias
        self._x_format = x_format

    def __call__(self, x: Any, activation: str | None, out_dtype: Any) -> Any:
        if needs_gradient(x, self._bias):
            x = x if self._x_format is None else _straight_through(x, self._x_format)
            sums = _differentiable(x, self._memory, self._form, self._offsets, self._bias)
            return ACTIVATIONS[activation](sums).to(out_dtype)
        parts = parts_of(x if self._x_format is None else quantize(x, self._x_format))
        routed = (self._offsets, self._bias, activation)
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            weight = (self._memory, self._form)
            return torch.ops.kachel.grouped_linear(*parts, *weight, *routed, dtype_spelling(out_dtype), False, "")
        return _native.run(_GROUPED_LINEAR, (*parts, packed_in(self._memory), *routed, None, out_dtype, False), "")


def _in_float32(x: Any, memory: Any, form: str, offsets: Any, bias: Any) -> Any:
    return torch.ops.kachel.grouped_linear(x, None, None, None, memory, form, offsets, bias, None, "float32", False, "")


@torch.library.custom_op("kachel::grouped_linear_with_gradient", mutates_args=())
def _differentiable(
    x: torch.Tensor, memory: torch.Tensor, form: str, offsets: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return _in_float32(x, memory, form, offsets, bias)


@torch.library.custom_op("kachel::grouped_linear_backward", mutates_args=())
def _gradients(
    gradient: torch.Tensor, memory: torch.Tensor, offsets: torch.Tensor, k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of x and of the bias."""
    values, ends = weight_in(memory).unpack(), offsets.tolist()
    of_x, of_bias = gradient.new_zeros(len(gradient), k), gradient.new_empty(values.shape[:2])
    for expert, rows in enumerate(map(slice, [0, *ends], ends)):
        of_x[rows], of_bias[expert] = gradient[rows] @ values[expert], gradient[rows].sum(0)
    return of_x, of_bias


@_gradients.register_fake
def _(gradient: Any, memory: Any, offsets: Any, k: int) -> tuple[Any, Any]:
    return gradient.new_empty(gradient.shape[0], k), gradient.new_empty(offsets.shape[0], gradient.shape[1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, memory, _, offsets, bias = inputs
    ctx.save_for_backward(offsets)
    # Hooks on saved tensors would copy the weight to offload it, and would no longer see it change.
    ctx.memory, ctx.version = memory, memory._version
    ctx.k, ctx.x_dtype, ctx.bias_dtype = x.shape[-1], x.dtype, None if bias is None else bias.dtype


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    if ctx.memory._version != ctx.version:
        raise RuntimeError(
            "these experts' packed weight was modified by an inplace operation, such as update or load_state_dict, "
            "after the forward pass: run backward first, or run the forward pass again"
        )
    of_x, of_bias = _gradients(gradient, ctx.memory, *ctx.saved_tensors, ctx.k)
    return of_x.to(ctx.x_dtype), None, None, None, None if ctx.bias_dtype is None else of_bias.to(ctx.bias_dtype)


_differentiable.register_fake(_in_float32)
_differentiable.register_autograd(_backward, setup_context=_remember)
