"""The launches of a decoder layer. Each step is one fused kernel where that applies, or else its parts in turn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._normalized import Normalized
from ..._ops.decoder import linear_add_norm, linear_qkv
from ..._ops.elementwise import elementwise
from ..._ops.kv_cache import append_kv, rope
from ..._ops.linear import linear
from ..._ops.matmul import matmul
from ..._ops.row import add_rms_norm_quantize, quantize, rms_norm
from .._joined import joined_store

# For a few rows cuBLAS is slower, and takes no part in programmatic dependent launch. But it compiles for no size.
MOST_ROWS_OF_OWN_MATMUL = 16


def float_product(x: Any, weight: Any, bias: Any) -> Any:
    """A linear layer whose weight is not packed."""
    if len(x) <= MOST_ROWS_OF_OWN_MATMUL and type(weight) in (torch.Tensor, torch.nn.Parameter):
        return matmul(x, weight.T, bias=bias)
    return torch.nn.functional.linear(x, weight, bias)


class Product:
    """Linear layers that read the same rows, with their results side by side."""

    def __init__(self, layers: Sequence[Any], dtype: Any) -> None:
        self.layers, self.dtype = layers, dtype
        self.store = joined_store(layers)
        if self.store is not None and len({(each.activations, each.bias is None) for each in layers}) > 1:
            self.store = None
        if self.store is not None:
            self.weight, self.activations = self.store.weight._weight, layers[0].activations
            self.bias = None if layers[0].bias is None else _side_by_side([each.bias for each in layers])

    def x_format(self, rows: int) -> str | None:
        return None if self.store is None else self.store.x_format(self.activations, rows)

    def taken(self, x: Any) -> Any:
        """x as the kernel should get it. The step before may have quantised it already."""
        x_format = self.x_format(len(x)) if isinstance(x, torch.Tensor) else None
        return x if x_format is None else quantize(x, x_format)

    def __call__(self, x: Any, activation: str | None = None) -> Any:
        """An activation needs a `store`."""
        if self.store is None:
            return _side_by_side([layer(x) for layer in self.layers])
        return linear(self.taken(x), self.weight, self.bias, activation=activation, out_dtype=self.dtype)


def _side_by_side(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class Norm(NamedTuple):
    """An RMS norm. If one product alone reads its result, that may have any form which the product takes."""

    weight: Any
    eps: float
    reader: Product | None = None

    def __call__(self, x: Any) -> Any:
        return rms_norm(x, self.weight, eps=self.eps)

    def x_format(self, rows: int) -> str | None:
        return None if self.reader is None else self.reader.x_format(rows)


class Places(NamedTuple):
    """How each row's heads turn, and where its key and value go, in the order of `linear_qkv`'s arguments."""

    cos: Any
    sin: Any
    positions: Any
    keys: Any
    values: Any
    slots: Any


def add_norm(y: Any, residual: Any, norm: Norm | None) -> tuple[Any, Any]:
    """Gives the new residual, and its norm if there is one."""
    if norm is not None and (x_format := norm.x_format(len(y))):
        normed, total = add_rms_norm_quantize(y, residual, norm.weight, x_format, eps=norm.eps)
        return total, normed
    total = elementwise("a + b", a=y, b=residual)
    return total, None if norm is None else norm(total)


def product_add_norm(
    x: Any, product: Product, between: Norm | None, residual: Any, norm: Norm | None
) -> tuple[Any, Any]:
    """`add_norm` of a product, which Gemma first puts through the norm `between`."""
    if product.store is None or between is not None or norm is None or norm.x_format(len(x)):
        y = product(x)
        return add_norm(y if between is None else between(y), residual, norm)
    total, normed = linear_add_norm(product.taken(x), product.weight, residual, norm.weight, product.bias, eps=norm.eps)
    can_finish = norm.reader is not None and norm.reader.store is not None
    return total, norm(total) if isinstance(normed, Normalized) and not can_finish else normed


def product_to_cache(x: Any, qkv: Product, q_norm: Norm | None, k_norm: Norm | None, places: Places) -> Any:
    """Writes the keys and values of x into the cache, and gives its queries as [T, H, D]."""
    norms: Any = {}
    if q_norm is not None and k_norm is not None:
        norms = {"q_norm": q_norm.weight, "k_norm": k_norm.weight, "eps": q_norm.eps}
    if qkv.store is not None:
        return linear_qkv(qkv.taken(x), qkv.weight, *places, qkv.bias, **norms)
    q, k, v = (layer(x).unflatten(1, (-1, places.keys.shape[3])) for layer in qkv.layers)
    q, k = (
        rope(heads if norm is None else norm(heads), places.cos, places.sin, places.positions)
        for heads, norm in [(q, q_norm), (k, k_norm)]
    )
    append_kv(k, v, places.keys, places.values, places.slots)
    return q
