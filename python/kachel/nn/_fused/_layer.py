"""One decoder layer, for all families. It only refers to a layer's modules, and is read anew for each use."""

from collections.abc import Callable
from typing import Any

from ..._ops.row import topk_softmax
from ._families import FAMILIES, GATES, Family
from ._steps import Norm, Places, Product, add_norm, float_product, product_add_norm, product_to_cache

QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")


def norm_of(module: Any, family: Family, reader: Product | None = None) -> Norm:
    weight = module.weight.float() + family.norm_offset if family.norm_offset else module.weight
    return Norm(weight, module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps, reader)


class GatedFeedForward:
    def __init__(self, mlp: Any, dtype: Any) -> None:
        self.reader = Product([getattr(mlp, name) for name in GATE_UP], dtype)
        self.down, self.act_fn = Product([mlp.down_proj], dtype), mlp.act_fn
        self.gate = GATES.get(type(self.act_fn).__name__)

    def hidden(self, x: Any) -> Any:
        if self.gate is not None and self.reader.store is not None and self.reader.store.gated:
            return self.reader(x, self.gate)
        gate, up = self.reader(x).chunk(2, -1)
        return self.act_fn(gate) * up

    def __call__(self, x: Any, after: Norm | None, residual: Any, next_norm: Norm | None) -> tuple[Any, Any]:
        return product_add_norm(self.hidden(x), self.down, after, residual, next_norm)


class Mixture:
    reader = None  # Both the router and the experts read x.

    def __init__(self, mlp: Any, family: Family) -> None:
        router = getattr(mlp, family.router)
        self.weight, self.bias, self.experts = router.weight, getattr(router, "bias", None), mlp.experts
        self.k, self.renormalize = router.top_k, getattr(router, "norm_topk_prob", True)

    def logits(self, x: Any) -> Any:
        return float_product(x, self.weight, self.bias)

    def __call__(self, x: Any, after: Norm | None, residual: Any, next_norm: Norm | None) -> tuple[Any, Any]:
        weights, ids = topk_softmax(self.logits(x), self.k, renormalize=self.renormalize)
        y = self.experts(x, ids, weights)
        return add_norm(y if after is None else after(y), residual, next_norm)


class Layer:
    """Its rows are [T, width], of any sequences."""

    def __init__(self, module: Any, dtype: Any) -> None:
        family, attention, mlp = FAMILIES[type(module).__module__], module.self_attn, module.mlp
        self.qkv = Product([getattr(attention, name) for name in QKV], dtype)
        self.out = Product([attention.o_proj], dtype)
        self.feed_forward = Mixture(mlp, family) if "experts" in mlp._modules else GatedFeedForward(mlp, dtype)
        self.head_size, self.scale = attention.head_dim, attention.scaling
        self.heads, self.kv_heads = (each.out_features // self.head_size for each in self.qkv.layers[:2])
        self.sinks = attention._parameters.get("sinks")

        def optional_norm(parent: Any, name: str | None) -> Norm | None:
            return norm_of(parent._modules[name], family) if name in parent._modules else None

        first, after_attention, second, after_feed_forward = family.norms
        self.first_norm = norm_of(getattr(module, first), family, self.qkv)
        self.second_norm = norm_of(getattr(module, second), family, self.feed_forward.reader)
        self.after_attention = optional_norm(module, after_attention)
        self.after_feed_forward = optional_norm(module, after_feed_forward)
        self.q_norm, self.k_norm = optional_norm(attention, "q_norm"), optional_norm(attention, "k_norm")

    def __call__(
        self, residual: Any, normed: Any, places: Places, attend: Callable[[Any], Any], next_norm: Norm | None
    ) -> tuple[Any, Any]:
        """Gives the new residual and its `next_norm`, as it has got the old one and its `first_norm`.

        `attend` takes the queries [T, H, D] once the keys and values are in their places, and gives [T, H * D].
        """
        attended = attend(product_to_cache(normed, self.qkv, self.q_norm, self.k_norm, places))
        residual, normed = product_add_norm(attended, self.out, self.after_attention, residual, self.second_norm)
        return self.feed_forward(normed, self.after_feed_forward, residual, next_norm)
