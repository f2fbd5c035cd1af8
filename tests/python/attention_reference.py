"""Attention in fp64, and the bound on a right result's error. It takes the arguments of kachel.attention."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch

MOST_SCORES = 2**23  # at a time, so that many processes can share a GPU


class Sequence(NamedTuple):
    """One sequence's q [Sq, H, D], and its k and v [Sk, Hk, D] as true values, all in fp64."""

    number: int
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor


class Expected(NamedTuple):
    """These have the shapes of the result and, with a last dimension of 1, of its rows."""

    out: torch.Tensor
    lse: torch.Tensor
    baseline_error: float  # the largest of an explicit 16-bit softmax(q @ k.mT) @ v


def spans(cumulative):
    return [slice(*pair) for pair in itertools.pairwise(cumulative.tolist())]


def keys_of(number, array, scale, options):
    """Gives what the sequence has of k or v."""
    bits = array.view(torch.uint8) if array.element_size() == 1 else array  # PyTorch cannot index fp8 everywhere.
    if (cumulative := options.get("cu_seqlens_k")) is not None:
        bits = bits[spans(cumulative)[number]]
    else:
        length = None if options.get("seqlens_k") is None else int(options["seqlens_k"][number])
        if (table := options.get("block_table")) is not None:
            pages = table[number, : math.ceil(length / array.shape[1])].long()
            bits = bits[pages.clamp(0, len(array) - 1)].flatten(0, 1)[:length]
        else:
            bits = bits[number, :length]
    values = bits.view(array.dtype).double()
    return values if scale is None else values * scale.double().reshape(-1, 1)


def distances(queries, sequence, align):
    """Gives j - (i + o) as [queries, Sk]."""
    offset = len(sequence.k) - len(sequence.q) if align == "bottom_right" else 0
    device = sequence.q.device
    rows = torch.arange(len(sequence.q), device=device)[queries]
    return torch.arange(len(sequence.k), device=device) - (rows[:, None] + offset)


def in_window(distance, options):
    left, right = options.get("window") or (None, None)
    right = 0 if options.get("causal") else right
    return (distance >= (-math.inf if left is None else -left)) & (distance <= (math.inf if right is None else right))


def bias_of(bias, sequence, head, queries):
    bias = bias[(None,) * (4 - bias.dim())]
    bias = bias[sequence.number if len(bias) > 1 else 0]
    bias = bias[head if len(bias) > 1 else 0]
    return (bias[queries] if len(bias) > 1 else bias)[:, : len(sequence.k)]


def split_mix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def dropout_words(seed, sequence, heads, queries, keys):
    """Gives dropout's random words as [heads, queries, keys]. They are the same on every target."""

    def folded_product(a, b):
        return (a * b >> 32 ^ a * b) % 2**32

    key = split_mix(split_mix(int(seed)) + sequence)
    of_head = np.array([split_mix(key + head) % 2**32 for head in heads], np.uint64)
    of_query = (of_head[:, None, None] + np.array(queries, np.uint64)[:, None] * 0x9E3779B1) % 2**32
    of_key = ((key >> 32) + np.array(keys, np.uint64) * 0x85EBCA77) % 2**32
    return folded_product(folded_product(of_query, of_key) ^ of_key, 0xC2B2AE3D)


def attend(sequence, heads, queries, options, rounded):
    """Gives [heads, queries, Dv] and its log-sum-exp, for heads of one group. Each step goes through `rounded`."""
    kv_head = heads.start * sequence.k.shape[1] // sequence.q.shape[1]
    q, k, v = sequence.q[queries, heads].transpose(0, 1), rounded(sequence.k[:, kv_head]), sequence.v[:, kv_head]
    scale = options.get("scale")
    scores = rounded(q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale))
    if softcap := options.get("softcap"):
        scores = rounded(softcap * rounded(torch.tanh(scores / softcap)))
    distance = distances(queries, sequence, options.get("align", "bottom_right"))
    visible = in_window(distance, options)
    if (bias := options.get("bias")) is not None:
        bias = torch.stack([bias_of(bias, sequence, head, queries) for head in range(heads.start, heads.stop)])
        if bias.dtype == torch.bool:
            visible = visible & bias
        else:
            scores = rounded(scores + bias.double())
    if (slopes := options.get("alibi_slopes")) is not None:
        slopes = slopes[sequence.number] if slopes.dim() == 2 else slopes
        scores = rounded(scores - slopes[heads, None, None].double() * distance.abs())
    scores = scores.masked_fill(~visible, -math.inf)
    sinks = options.get("sinks")
    sink = torch.full((len(q), 1, 1), -math.inf, device=q.device) if sinks is None else sinks[heads, None, None]
    scores = torch.cat([scores, sink.double().expand(-1, q.shape[1], 1)], -1)
    # A softmax of nothing would put NaN into the gradients.
    is_empty = scores.amax(-1, keepdim=True) == -math.inf
    scores = scores.masked_fill(is_empty, 0)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(is_empty, -math.inf)
    weights = rounded(scores.softmax(-1).masked_fill(is_empty, 0))[..., :-1]
    if dropout := options.get("dropout"):
        rows = range(len(sequence.q))[queries]
        words = dropout_words(options["seed"], sequence.number, range(heads.start, heads.stop), rows, range(len(k)))
        kept = torch.from_numpy(words >= int(np.float32(dropout) * 2.0**32)).to(q.device)
        weights = rounded(weights * kept * (1 / (1 - dropout) if dropout < 1 else 0))
    # A key that none of these queries sees may hold anything.
    v = v.masked_fill(~visible.flatten(0, -2).any(0)[:, None], 0)
    return rounded(weights @ rounded(v)), lse


def expect(q, k, v, *, only=None, **options):
    """`only` lists the sequences that count. The rows of the others, and of none, expect 0 and -inf."""
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=torch.float64)
    lse = torch.full_like(out[..., :1], -math.inf)
    worst = out.new_zeros(())
    group = q.shape[-2] // k.shape[-2]
    places = range(len(q)) if options.get("cu_seqlens_q") is None else spans(options["cu_seqlens_q"])
    for number, place in enumerate(places):
        if only is not None and number not in only:
            continue
        sides = [
            keys_of(number, k, options.get("k_scale"), options),
            keys_of(number, v, options.get("v_scale"), options),
        ]
        sequence = Sequence(number, q[place].double(), *sides)
        step = max(MOST_SCORES // (group * max(len(sequence.k), 1)), 1)
        for head, row in itertools.product(range(0, q.shape[-2], group), range(0, len(sequence.q), step)):
            heads, queries = slice(head, head + group), slice(row, row + step)
            exact, exact_lse = attend(sequence, heads, queries, options, lambda x: x)
            explicit, _ = attend(sequence, heads, queries, options, lambda x: x.to(q.dtype).double())
            worst = worst.maximum((explicit - exact).abs().nan_to_num(0, 0, 0).max())
            out[place][queries, heads], lse[place][queries, heads] = exact.transpose(0, 1), exact_lse.transpose(0, 1)
    return Expected(out, lse, float(worst))


def last_place(values, dtype):
    """Gives the unit in the last place that each value has in that type."""
    info = torch.finfo(dtype)
    return torch.exp2(values.abs().clamp(min=info.tiny).log2().floor()) * info.eps


def refuse(name, wrong, found, wanted, allowed):
    if not wrong.any():
        return
    first = tuple(wrong.nonzero()[0].tolist())
    rows = wrong.any(-1)
    raise AssertionError(
        f"{name} is wrong in {int(rows.sum())} of {rows.numel()} rows, such as {rows.nonzero()[:6].tolist()}. "
        f"At {first} it is {float(found[first])}, and must be {float(wanted[first])} "
        f"+- {float(allowed.expand_as(wanted)[first]):.3g}"
    )


def assert_rows(out, expected, rows=True, allowed=None):
    """Holds each row to the documented bound, or each element to `allowed`. `rows` is false for those that are free."""
    assert out.shape == expected.out.shape
    if out.numel() == 0:
        return
    if allowed is None:
        allowed = 2 * expected.baseline_error + last_place(expected.out.abs().amax(-1, keepdim=True), out.dtype)
    allowed = allowed.masked_fill(expected.lse == -math.inf, 0)
    refuse("out", ~((out.double() - expected.out).abs() <= allowed) & rows, out, expected.out, allowed)


def assert_lse(lse, expected, rows=True, is_capped=False):
    """The sums are fp32. Only the hardware's tanh is as coarse as a 16-bit number."""
    assert lse.dtype == torch.float32
    found = lse.mT[..., None].double()
    assert found.shape == expected.lse.shape
    allowed = 2.0 ** (-9 if is_capped else -15) * (1 + expected.lse.abs().nan_to_num(posinf=0))
    is_right = (found == expected.lse) | ((found - expected.lse).abs() <= allowed)
    refuse("lse", ~is_right & rows, found, expected.lse, allowed)
