"""Checks that a layer of transformers computes what `Layer` takes it for, which a patch or a release may have changed.

The layer's own code runs in float32 on the CPU, with small random stand-ins for its weights. That compiles no kernel,
and can be strict: with the real weights, rounding alone changes some trained layers by several percent.
"""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch.nn import functional

from .._linear import Linear
from .._operators import GATES
from ._families import is_packed
from ._layer import Layer, Mixture
from ._steps import Norm, Product

_TOKENS, _RANK, _TOLERANCE = 5, 8, 1e-3


def why_different(module: Any, width: int) -> str | None:
    """None if the layer passes."""
    generator = torch.Generator().manual_seed(0)
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            twin = _stand_in(module, generator)
            layer = Layer(twin, torch.float32)
            # The smallest rows show a norm's epsilon.
            x = _random(generator, _TOKENS, width) * torch.logspace(-3, 0, _TOKENS, dtype=torch.float32)[:, None]
            angles = _random(generator, _TOKENS, layer.head_size // 2)
            ours, theirs = _as_fused(layer, x, angles), _as_written(twin, x, angles)
            error = float((ours - theirs).norm() / (theirs - x).norm())
    except Exception as failure:  # the code may be anyone's, and fail in any way
        return f"a trial of it failed with {failure!r}"
    return None if error < _TOLERANCE else f"it computes something else than its family's layer, by {error:.1%}"


def _random(generator: Any, *shape: int) -> Any:
    return torch.randn(shape, generator=generator, dtype=torch.float32)


class _LowRank(torch.nn.Module):
    def __init__(self, layer: Any, generator: Any) -> None:
        super().__init__()
        self.out_features = layer.out_features
        self.first = _random(generator, layer.in_features, _RANK) * layer.in_features**-0.5
        self.second = _random(generator, _RANK, layer.out_features) * _RANK**-0.5

    def forward(self, x: Any) -> Any:
        return x @ self.first @ self.second


class _AnyExperts(torch.nn.Module):
    def forward(self, x: Any, ids: Any, weights: Any) -> Any:
        return (weights[..., None] * (x[:, None] + ids[..., None]).sin()).sum(1)


def _stand_in(module: Any, generator: Any) -> Any:
    if isinstance(module, Linear | torch.nn.Linear):
        return _LowRank(module, generator)
    if is_packed(module):
        return _AnyExperts()
    twin = copy.copy(module)
    twin._forward_hooks = OrderedDict()
    twin._modules = {name: _stand_in(child, generator) for name, child in module._modules.items()}
    twin._parameters = {
        name: _random(generator, *each.shape) * (each.shape[1] ** -0.5 if each.ndim == 2 else 0.5)
        for name, each in module._parameters.items()
        if each is not None
    }
    if hasattr(module, "config"):
        twin.config = copy.copy(module.config)
        twin.config._attn_implementation = "eager"
    return twin


def _causal_mask() -> Any:
    return torch.full((_TOKENS, _TOKENS), -torch.inf, dtype=torch.float32).triu(1)


def _as_written(twin: Any, x: Any, angles: Any) -> Any:
    """Most families' tables hold each angle twice, and gpt-oss's once."""
    angles = angles if type(twin).__name__.startswith("GptOss") else angles.repeat(1, 2)
    tables = angles.cos()[None], angles.sin()[None]
    return twin.forward(x[None], attention_mask=_causal_mask()[None, None], position_embeddings=tables)[0]


def _as_fused(layer: Layer, x: Any, angles: Any) -> Any:
    """What the kernels make of the layer."""
    x = x + _normed(layer.out(_attended(layer, _normed(x, layer.first_norm), angles)), layer.after_attention)
    return x + _normed(_fed_forward(layer.feed_forward, _normed(x, layer.second_norm)), layer.after_feed_forward)


def _normed(x: Any, norm: Norm | None) -> Any:
    return x if norm is None else functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def _parts(product: Product, x: Any) -> list[Any]:
    return [each(x) for each in product.layers]


def _attended(layer: Layer, x: Any, angles: Any) -> Any:
    def turned(heads: Any) -> Any:
        pairs = torch.complex(*heads.chunk(2, -1)) * (angles * 1j).exp()
        return torch.cat([pairs.real, pairs.imag], -1)

    q, k, v = (each.unflatten(1, (-1, layer.head_size)).transpose(0, 1) for each in _parts(layer.qkv, x))
    k, v = (each.repeat_interleave(len(q) // layer.kv_heads, 0) for each in (k, v))
    # `linear_qkv` has one epsilon for both norms.
    k_norm = layer.k_norm and layer.q_norm and layer.k_norm._replace(eps=layer.q_norm.eps)
    scores = turned(_normed(q, layer.q_norm)) @ turned(_normed(k, k_norm)).mT * layer.scale + _causal_mask()
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, _TOKENS, 1)], -1)
    return (scores.softmax(-1)[..., :_TOKENS] @ v).transpose(0, 1).flatten(1)


def _fed_forward(part: Any, x: Any) -> Any:
    if isinstance(part, Mixture):
        weights, ids = functional.linear(x, part.weight, part.bias).softmax(-1).topk(part.k)
        return part.experts(x, ids, weights / weights.sum(-1, keepdim=True) if part.renormalize else weights)
    gate, up = _parts(part.reader, x)
    return part.down(part.act_fn(gate) * up if part.gate is None else GATES[part.gate](gate, up))
