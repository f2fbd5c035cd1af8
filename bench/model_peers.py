"""The peers of a whole model, which run it as engines do.

Q, K and V are one product, and so are gate and up. torch.compile makes a kernel of each run of steps between the
products, attention is PyTorch's, and the caller captures all in a CUDA graph.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import entrants
import kachel
import peers as operator_peers
import vllm_kernels

BASELINE = entrants.BASELINE
Product = Callable[[Any, int], Any]  # It takes x and the layer's number.

_compiled: Callable[[Any], Any] = functools.partial(torch.compile, dynamic=False, fullgraph=True)


def _norm(x: Any, norm: Any) -> Any:
    return x if norm is None else functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


@_compiled
def _add_norm(y: Any, residual: Any, norm: Any) -> tuple[Any, Any]:
    return y + residual, _norm(y + residual, norm)


@_compiled
def _gate(sums: Any) -> Any:
    gate, up = sums.chunk(2, -1)
    return functional.silu(gate) * up


@_compiled
def _turn_and_store(qkv: Any, norms: Any, cos: Any, sin: Any, keys: Any, values: Any, slots: Any) -> Any:
    def turned(heads: Any) -> Any:
        low, high = heads.chunk(2, -1)
        return heads * cos + torch.cat([-high, low], -1) * sin

    batch, kv_heads, _, size = keys.shape
    q, k, v = qkv.view(batch, len(slots), -1, size).transpose(1, 2).tensor_split([-2 * kv_heads, -kv_heads], 1)
    keys.index_copy_(2, slots, turned(_norm(k, norms[1])))
    values.index_copy_(2, slots, v)
    return turned(_norm(q, norms[0]))


def _product(make: Callable[[Any], entrants.Entrant], x_format: str | None, *layers: Any) -> Product:
    """The model's layers take the entrant's copies in turn."""
    weight = torch.cat([each.weight for each in layers])
    entrant = make(weight)
    bound: Any = entrant.prepare(weight[:1])[0]
    multiply, copies = bound.func, entrant.copies
    return lambda x, index: multiply(kachel.quantize(x, x_format) if x_format else x, copies[index % len(copies)])


class Peer:
    """`model` is a bf16 model of `random_models`, whose layers differ only in their routers."""

    def __init__(self, model: Any, make: Any, x_format: str | None = None, experts: Any = None) -> None:
        self._model, self._experts = model, experts
        attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
        product = functools.partial(_product, make, x_format)
        self._qkv, self._out = product(attention.q_proj, attention.k_proj, attention.v_proj), product(attention.o_proj)
        self._head_norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        if experts is None:
            self._gate_up, self._down = product(mlp.gate_proj, mlp.up_proj), product(mlp.down_proj)

    def forward(self, tokens: Any, context: int) -> Callable[[], Any]:
        """Gives what finds the last logits of the tokens, which end a context of that length.

        They are one token for each sequence, or the whole context.
        """
        stack, config, (batch, length) = self._model.model, self._model.config, tokens.shape
        slots, like = torch.arange(context - length, context, device=tokens.device), stack.norm.weight
        tables = [each[:, None] for each in stack.rotary_emb(like, slots[None])]
        shape = (batch, config.num_key_value_heads, context, config.head_dim)
        caches = [[like.new_empty(shape).normal_() for _ in range(2)] for _ in stack.layers]

        def logits() -> Any:
            residual = stack.embed_tokens(tokens.flatten())
            x = _norm(residual, stack.layers[0].input_layernorm)
            for index, (layer, cache) in enumerate(zip(stack.layers, caches, strict=True)):
                q = _turn_and_store(self._qkv(x, index), self._head_norms, *tables, *cache, slots)
                x = functional.scaled_dot_product_attention(q, *cache, is_causal=length > 1, enable_gqa=True)
                x = self._out(x.transpose(1, 2).reshape(batch * length, -1), index)
                residual, x = _add_norm(x, residual, layer.post_attention_layernorm)
                next_norm = stack.layers[index + 1].input_layernorm if index + 1 < len(caches) else stack.norm
                residual, x = _add_norm(self._feed_forward(x, layer.mlp, index), residual, next_norm)
            return self._model.lm_head(x[length - 1 :: length])

        return logits

    def _feed_forward(self, x: Any, mlp: Any, index: int) -> Any:
        if self._experts is None:
            return self._down(_gate(self._gate_up(x, index)), index)
        layer, copies = self._experts
        return layer(x, functional.linear(x, mlp.gate.weight), copies[index % len(copies)])


def _pytorch_experts(mlp: Any) -> tuple[Any, list[Any]]:
    def layer(x: Any, logits: Any, weights: Any) -> Any:
        best = logits.topk(mlp.gate.top_k)
        return operator_peers.moe(
            x, weights[0], weights[1], best.indices.int(), best.values.softmax(-1, dtype=torch.float32), "swiglu"
        )

    return layer, [(mlp.experts.gate_up_proj, mlp.experts.down_proj)]


def peers_of(model: Any) -> dict[str, tuple[Peer, bool, bool]]:
    """Each with whether it is worth timing in decoding, and on a prompt. Those of vLLM are there if it is."""
    config, mlp, has_vllm = model.config, model.model.layers[0].mlp, vllm_kernels.operators() is not None
    if hasattr(mlp, "experts"):
        peers = {BASELINE: (Peer(model, entrants.cublas, experts=_pytorch_experts(mlp)), True, True)}
        sizes = config.num_experts, config.num_experts_per_tok, config.hidden_size, config.moe_intermediate_size
        if has_vllm and (experts := vllm_kernels.marlin_mixture(*sizes)):
            peers["Marlin int4"] = Peer(model, vllm_kernels.marlin, experts=experts), True, True
            peers["Marlin's experts, the rest in bf16"] = Peer(model, entrants.cublas, experts=experts), True, True
        return peers
    peers = {BASELINE: (Peer(model, entrants.cublas), True, True)}
    peers["PyTorch int4"] = Peer(model, lambda weight: next(entrants.pytorch_int4(weight))[1]), True, False
    if has_vllm:
        peers["Marlin int4"] = Peer(model, vllm_kernels.marlin), True, True
        peers["Machete int4"] = Peer(model, vllm_kernels.machete), True, True
        peers["CUTLASS int4 x fp8"] = Peer(model, vllm_kernels.cutlass_int4_by_fp8, "fp8"), False, True
    return peers
