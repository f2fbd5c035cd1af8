"""The calls that a fused model makes, in pieces that `warm_up` can rehearse side by side.

An operator's rehearsal covers every number of rows. Those here lie on each side of the choices that come before it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._ops.decoder import MOST_ROWS
from .._operators import MOST_ROWS_UNQUANTISED
from ._decoder import Decoder, path_to_layers, why_no_decoder
from ._families import SIXTEEN_BITS, why_tree_changed
from ._forward import FusedForward, places_of_their_own
from ._generate import FastGenerate, likeliest
from ._layer import Layer, Mixture
from ._steps import MOST_ROWS_OF_OWN_MATMUL, Norm, Places, product_to_cache

_FEW = (1, MOST_ROWS)
_MANY = (MOST_ROWS + 1,)
_EACH_OF_A_MATMUL = tuple(range(1, MOST_ROWS_OF_OWN_MATMUL + 1))  # Its rehearsal covers only its own number of rows.
_QUANTISED = (MOST_ROWS_UNQUANTISED + 1,)


def runs_fused(module: Any) -> bool:
    """Then its rehearsals stand for those of its linear layers."""
    is_fused = isinstance(module, FusedForward) and not why_tree_changed(module, "", type(module).__module__)
    return is_fused and module.input_layernorm.weight.dtype in SIXTEEN_BITS


def rehearsals_of(module: Any) -> Iterator[tuple[Any, Callable[[], object]]]:
    """Those of the module itself, and not of its children. Each comes with the module that it concerns."""
    if runs_fused(module):
        like = module.input_layernorm.weight
        layer = _without_experts(Layer(module, like.dtype))
        for rows in _FEW + _MANY + _if_quantising(module):
            yield module, functools.partial(_through, layer, like, rows, None)
        if isinstance(layer.feed_forward, Mixture):
            yield module, functools.partial(_router, layer.feed_forward, like)
    elif isinstance(module, FastGenerate) and not why_no_decoder(module):
        decoder, (*_, stack) = Decoder(module), path_to_layers(module).values()
        for rows in _FEW + _if_quantising(module) + (_EACH_OF_A_MATMUL if decoder.has_float_head else ()):
            yield module, functools.partial(_head, decoder, rows)
        for index, each in enumerate(stack.layers):
            yield from ((each, functools.partial(_attention, decoder, index, kind)) for kind in (False, True))
            for rows in _FEW + _if_quantising(each):
                yield each, functools.partial(_into_the_next, decoder, index, rows)


def _if_quantising(module: Any) -> tuple[int, ...]:
    return _QUANTISED if any(getattr(each, "activations", None) for each in module.modules()) else ()


def _places(layer: Layer, x: Any) -> Places:
    table = x.new_zeros(1, len(x), layer.head_size)
    return places_of_their_own(layer, x[None], (table, table))


def _without_experts(layer: Layer) -> Layer:
    """Those have their own rehearsal."""
    if isinstance(layer.feed_forward, Mixture):
        layer.feed_forward.experts = lambda x, ids, weights: x
    return layer


def _through(layer: Layer, like: Any, rows: int, next_norm: Norm | None) -> tuple[Any, Any]:
    x = like.new_zeros(rows, len(layer.first_norm.weight))
    return layer(x, layer.first_norm(x), _places(layer, x), lambda q: q.flatten(1).contiguous(), next_norm)


def _into_the_next(decoder: Decoder, index: int, rows: int) -> None:
    """In `generate` a layer's last step also begins the next norm."""
    layer = _without_experts(decoder.layers[index])
    if index + 1 == len(decoder.layers):
        decoder.logits(_through(layer, decoder.like, rows, decoder.last_norm)[1])
        return
    following = decoder.layers[index + 1]
    x, normed = _through(layer, decoder.like, rows, following.first_norm)
    product_to_cache(normed, following.qkv, following.q_norm, following.k_norm, _places(following, x))


def _router(mixture: Mixture, like: Any) -> None:
    for rows in _EACH_OF_A_MATMUL:
        mixture.logits(like.new_empty(rows, len(like)))


def _head(decoder: Decoder, rows: int) -> None:
    x = decoder.like.new_zeros(rows, len(decoder.last_norm.weight))
    likeliest(decoder.logits(decoder.last_norm(x)).float())


def _attention(decoder: Decoder, index: int, of_a_prompt: bool) -> None:
    layer = decoder.layers[index]
    q = decoder.like.new_empty(2, layer.heads, layer.head_size)
    keys = decoder.like.new_empty(2, 16, layer.kv_heads, layer.head_size)
    indices = q.new_zeros(3, dtype=torch.int32)
    decoder.attend(index, q, keys, keys, indices[:-1], indices if of_a_prompt else None)
