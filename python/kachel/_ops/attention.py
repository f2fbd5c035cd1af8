"""Fused attention."""

from collections.abc import Sequence
from typing import Any

from .._call import call
from .._config import Config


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
    return_lse: bool = False,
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
        return_lse: also returns the natural log-sum-exps, as float32 [B, H, Sq] or [H, T].
        out: of the result's shape, to be written and returned.
        config: constraints on the plan, such as {"batch_invariant": True}.

    Returns:
        q's shape with v's head size, or with `return_lse` that and the log-sum-exps.
    """
    if window is None:
        left = right = None
    elif isinstance(window, tuple | list) and len(window) == 2:
        left, right = window
    else:
        raise ValueError(f"window is {window!r}: pass (left, right), where None is no bound")
    if bias is not None:
        bias = _mask_as_bytes(bias)
    scores = (scale, causal, left, right, align, softcap, bias, alibi_slopes, sinks)
    keys = (cu_seqlens_q, cu_seqlens_k, seqlens_k, block_table, k_scale, v_scale)
    results = call("attention", q, k, v, *scores, *keys, return_lse, out, config=config)
    return results if return_lse else results[0]


def _mask_as_bytes(bias: Any) -> Any:
    """The operator takes a mask as uint8, and every framework can view its bools so."""
    spelling = str(getattr(bias, "dtype", ""))
    if spelling == "torch.bool":
        import torch

        return bias.to(torch.uint8) if torch.compiler.is_compiling() else bias.view(torch.uint8)
    return bias.view("uint8") if spelling == "bool" else bias
