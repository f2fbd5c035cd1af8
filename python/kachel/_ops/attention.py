"""Fused attention, and its gradients."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._call import call, wants_gradient
from .._config import Config
from .._weight import PackedWeight


class AttentionGradients(NamedTuple):
    dq: Any
    dk: Any
    dv: Any
    dbias: Any
    dsinks: Any


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    align: str = "bottom_right",
    softcap: float | None = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqlens_k: Any = None,
    block_table: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    return_lse: bool = False,
    prefetch: PackedWeight | None = None,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """softmax(scale * q @ k.T) @ v for each head, with no matrix of scores in memory. A query that sees no key gives 0.

    Args:
        q: [B, Sq, H, D] of bfloat16 or float16, or [T, H, D] with `cu_seqlens_q`. D is at most 256.
        k: [B, Sk, Hk, D] of q's type or float8_e4m3fn, [T, Hk, D] with `cu_seqlens_k`, or [pages, page size, Hk, D]
            with `block_table`. H is a multiple of Hk.
        v: like k, with its own head size.
        scale: the factor of the products. The default is 1 / sqrt(D).
        causal: hides the keys after the one that a query is aligned with.
        window: (left, right), how many keys a query sees on either side of that one. None is no bound.
        align: "bottom_right" aligns the last query with the last key, and "top_left" the first with the first.
        softcap: turns a score s into softcap * tanh(s / softcap).
        bias: broadcasts to [B, H, Sq, Sk], and is added after the cap. A bool array keeps the keys where it is true.
        alibi_slopes: float32 [H] or [B, H]. It adds -slope times the key's distance from the aligned one.
        sinks: float32 [H], one more score in each softmax, whose value is 0.
        cu_seqlens_q: int32 [B + 1], the rows at which the packed sequences start, and where the last ends.
        cu_seqlens_k: the same for k and v.
        seqlens_k: int32 [B], how many keys each sequence has.
        block_table: int32 [B, pages], the pages of each sequence.
        k_scale: float32, one in all or [Hk], the factor of a cache in fp8.
        v_scale: the same for v.
        dropout: the probability with which a weight is set to 0. The others are divided by 1 - dropout.
        seed: of dropout's mask: an integer, or an array with one int64 or int32 that is read on the device. For tensors
            the default comes from PyTorch's generator.
        return_lse: also returns the natural log-sum-exps, as float32 [B, H, Sq] or [H, T].
        prefetch: the weight of a large product that follows. A step of decoding starts to bring it into the L2.
        out: of the result's shape, to be written and returned.
        config: constraints on the plan, such as {"batch_invariant": True}.

    Returns:
        q's shape with v's head size, or with `return_lse` that and the log-sum-exps.
    """
    if dropout and seed is None and hasattr(q, "requires_grad"):
        from .._frameworks._torch_attention import draw_seed

        seed = draw_seed(q)
    scores = (scale, causal, *_sides_of(window), align, softcap, _mask_as_bytes(bias), alibi_slopes, sinks)
    keys = (cu_seqlens_q, cu_seqlens_k, seqlens_k, block_table, k_scale, v_scale)
    inputs = (q, k, v, *scores, *keys, dropout, *_seeds_of(seed))
    if wants_gradient(q, k, v, bias, sinks):
        from .._frameworks._torch_attention import differentiable_attention

        return differentiable_attention(inputs, return_lse, out, config)
    results = call("attention", *inputs, return_lse, _memory_of(prefetch, q), out, config=config)
    return results if return_lse else results[0]


def attention_backward(
    dy: Any,
    q: Any,
    k: Any,
    v: Any,
    y: Any,
    lse: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    align: str = "bottom_right",
    softcap: float | None = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqlens_k: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    dlse: Any = None,
    bias_gradient: bool = False,
    config: Config | None = None,
) -> AttentionGradients:
    """The gradients of `attention`, for frameworks other than PyTorch. The same call gives the same bits.

    Args:
        dy: the gradient of the result y.
        q: as in the forward call, like all that is not listed here.
        y: the forward call's result.
        lse: its log-sum-exps.
        dlse: their gradient, if they have one.
        bias_gradient: also gives dbias, which takes scratch of float32 [B, H, Sq, Sk].

    Returns:
        (dq, dk, dv, dbias, dsinks). The first three have q's type. dbias is None unless it is asked for, and dsinks is
        None without sinks.
    """
    scores = (scale, causal, *_sides_of(window), align, softcap, _mask_as_bytes(bias), alibi_slopes, sinks)
    keys = (cu_seqlens_q, cu_seqlens_k, seqlens_k, None, k_scale, v_scale)
    inputs = (q, k, v, *scores, *keys, dropout, *_seeds_of(seed))
    wanted = (bias_gradient, sinks is not None)
    dq, dk, dv, dbias, dsinks = call("attention_backward", *inputs, dy, y, lse, dlse, *wanted, config=config)
    return AttentionGradients(dq, dk, dv, dbias if bias_gradient else None, None if sinks is None else dsinks)


def _memory_of(weight: PackedWeight | None, like: Any) -> Any:
    if weight is None:
        return None
    if not isinstance(weight, PackedWeight):
        raise TypeError(f"prefetch is of type {type(weight).__name__}: pass a packed weight, or None")
    return weight._tensor if hasattr(like, "requires_grad") else weight._packed.allocation


def _sides_of(window: Any) -> Sequence[int | None]:
    if window is None:
        return None, None
    if isinstance(window, tuple | list) and len(window) == 2:
        return window
    raise ValueError(f"window is {window!r}: pass (left, right), where None is no bound")


def _seeds_of(seed: Any) -> tuple[int | None, Any]:
    """Gives the operator's seed and its device_seed, which is in words of int32."""
    if seed is None:
        return None, None
    if isinstance(seed, numbers.Integral):
        return (int(seed) + 2**63) % 2**64 - 2**63, None
    spelling = str(getattr(seed, "dtype", ""))
    if not spelling.endswith(("int32", "int64")):
        raise TypeError(
            f"seed is of type {spelling or type(seed).__name__}: pass an integer, or an array of int64 or int32"
        )
    if spelling == "torch.int64":
        import torch

        return None, seed.reshape(-1).view(torch.int32)
    return None, seed.reshape(-1).view("int32") if spelling == "int64" else seed


def _mask_as_bytes(bias: Any) -> Any:
    """The operator takes a mask as uint8, and every framework can view its bools so."""
    if bias is None:
        return None
    spelling = str(getattr(bias, "dtype", ""))
    if spelling == "torch.bool":
        import torch

        return bias.to(torch.uint8) if torch.compiler.is_compiling() else bias.view(torch.uint8)
    return bias.view("uint8") if spelling == "bool" else bias
