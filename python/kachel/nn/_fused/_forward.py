"""A fused layer inside transformers' own forward, with the model's masks, cache and attention function."""

import sys
from typing import Any

import torch

from ._families import SIXTEEN_BITS, has_global_hooks, why_tree_changed
from ._layer import Layer
from ._steps import Places

# transformers has renamed the argument.
CACHE_NAMES = ("cache", "past_key_values")
_PLAIN_CACHES = ("NoneType", "DynamicCache", "StaticCache")
_OUTPUTS_FROM_INSIDE = ("output_attentions", "output_router_logits")


def cache_in(keywords: dict[str, Any]) -> Any:
    return next((keywords[name] for name in CACHE_NAMES if keywords.get(name) is not None), None)


class FusedForward:
    """Goes before a decoder layer's own class, which still serves every call that this cannot."""

    def forward(self, hidden_states: Any, *arguments: Any, **keywords: Any) -> Any:
        if arguments or not _can_serve(self, hidden_states, keywords):
            return super().forward(hidden_states, *arguments, **keywords)  # type: ignore[misc]
        return _forward(self, hidden_states, keywords)


def _can_serve(module: Any, x: Any, keywords: dict[str, Any]) -> bool:
    if x.dtype not in SIXTEEN_BITS or x.ndim != 3 or not x.numel() or keywords.get("position_embeddings") is None:
        return False
    if torch.is_grad_enabled() and (x.requires_grad or any(each.requires_grad for each in module.parameters())):
        return False
    if any(keywords.get(name, getattr(module.self_attn.config, name, False)) for name in _OUTPUTS_FROM_INSIDE):
        return False
    is_changed = has_global_hooks() or why_tree_changed(module, "", type(module).__module__)
    return not is_changed and type(cache_in(keywords)).__name__ in _PLAIN_CACHES


def places_of_their_own(layer: Layer, x: Any, tables: tuple[Any, Any]) -> Places:
    """For x [B, S, width], with a cache that holds just its keys and values."""
    batch, length, _ = x.shape
    cos, sin = (each[..., : layer.head_size // 2].expand(batch, length, -1).flatten(0, 1) for each in tables)
    keys, values = (x.new_empty(batch, length, layer.kv_heads, layer.head_size) for _ in range(2))
    rows = torch.arange(batch * length, dtype=torch.int32, device=x.device)
    return Places(cos, sin, rows, keys, values, rows)


def _forward(module: Any, x: Any, keywords: dict[str, Any]) -> Any:
    layer, attention, cache = Layer(module, x.dtype), module.self_attn, cache_in(keywords)
    places = places_of_their_own(layer, x, keywords["position_embeddings"])

    def attend(q: Any) -> Any:
        q, k, v = (each.transpose(1, 2) for each in (q.unflatten(0, x.shape[:2]), places.keys, places.values))
        if cache is not None:
            k, v = cache.update(k, v, attention.layer_idx)
        return _attend_as_the_model(attention, q, k, v, keywords).reshape(len(places.slots), -1).contiguous()

    rows = x.flatten(0, 1).contiguous()
    return layer(rows, layer.first_norm(rows), places, attend, None)[0].view(x.shape)


def _attend_as_the_model(attention: Any, q: Any, k: Any, v: Any, keywords: dict[str, Any]) -> Any:
    home, config = sys.modules[type(attention).__module__], attention.config
    function = home.ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, home.eager_attention_forward)
    taken = (*CACHE_NAMES, "attention_mask", "position_embeddings")
    options = {name: value for name, value in keywords.items() if name not in taken}
    if not type(attention).__name__.startswith("Llama"):
        options["sliding_window"] = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
    if "sinks" in attention._parameters:
        options["s_aux"] = attention.sinks
    mask = keywords.get("attention_mask")
    return function(attention, q, k, v, mask, dropout=0.0, scaling=attention.scaling, **options)[0]
