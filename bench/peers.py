"""PyTorch's nearest call to each operator, and the device copy that bandwidth is measured against."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import kachel
import timing
from kachel.nn._operators import ACTIVATIONS as UNFUSED
from kachel.nn._operators import GATES

COPY_CALLS = 4
CODES = {"fp8": (torch.float8_e4m3fn, 448), "bf8": (torch.float8_e5m2, 57344), "int8": (torch.int8, 127)}
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda y: y,
    "relu": functional.relu,
    "gelu": functional.gelu,
    **{name: UNFUSED[name] for name in GATES},
}
EXPRESSIONS: dict[str, Callable[..., Any]] = {
    "a + b": lambda a, b: a + b,
    "silu(a) * b": lambda a, b: functional.silu(a) * b,
    "a > 0 ? a * b : b - 1": lambda a, b: torch.where(a > 0, a * b, b - 1),
}


class NoPeerError(Exception):
    """PyTorch has nothing near this call."""


def device_copies(x: Any, calls: int) -> dict[str, timing.Walk]:
    """The driver's copy and an elementwise kernel's. The faster one counts."""
    return {copy.__name__: timing.Walk(copy, [x], calls) for copy in (torch.clone, torch.neg)}


def copy_bytes_a_second() -> float:
    x = timing.random_bf16(timing.FEWEST_BYTES // 2)
    times = timing.race({key: walk.microseconds for key, walk in device_copies(x, COPY_CALLS).items()})
    return float(2e6 * x.nbytes / min(times.values()))


def quantize(x: Any, format: str, group_size: int, smooth: Any = None, ids: Any = None) -> kachel.Quantized:
    if x.shape[-1] % group_size != 0:
        raise NoPeerError  # It has no short last group.
    if smooth is not None:
        x = x * smooth if ids is None else (x.unsqueeze(-2) if ids.ndim == x.ndim else x) * smooth[ids]
    dtype, top = CODES[format]
    groups = x.unflatten(-1, (-1, group_size if group_size > 0 else x.shape[-1]))
    scales = groups.abs().amax(-1, keepdim=True).float() / top
    codes = groups / scales if dtype.is_floating_point else (groups / scales).round()
    return kachel.Quantized(codes.to(dtype).flatten(-2), scales[..., 0], format, group_size)


def rms_norm(x: Any, weight: Any, eps: float, **_: Any) -> Any:
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def add_rms_norm_quantize(
    x: Any, residual: Any, weight: Any, format: str, group_size: int, eps: float, **_: Any
) -> tuple[kachel.Quantized, Any]:
    total = x + residual
    return quantize(rms_norm(total, weight, eps), format, group_size), total


def topk_softmax(
    x: Any, k: int, renormalize: bool, scoring: str, bias: Any, groups: int, top_groups: int, **_: Any
) -> tuple[Any, Any]:
    scores = x.float().sigmoid() if scoring == "sigmoid" else x.softmax(-1, dtype=torch.float32)
    choice = scores if bias is None else scores + bias
    if groups > 1:
        grouped = choice.unflatten(-1, (groups, -1))
        merits = grouped.amax(-1) if bias is None else grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
        dropped = torch.ones_like(merits, dtype=torch.bool).scatter_(-1, merits.topk(top_groups).indices, False)
        choice = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
    values, indices = choice.topk(k)
    values = values if bias is None else scores.gather(-1, indices)
    return values / values.sum(-1, keepdim=True) if renormalize else values, indices


def pool(x: Any, reduction: str, size: Any, stride: Any, padding: Any, dilation: Any, **rest: Any) -> Any:
    """It has neither a sum nor an absmax, so it does less for those."""
    if list(padding) != list(rest["padding_after"]) or (reduction in ("mean", "sum") and max(dilation) > 1):
        raise NoPeerError
    if reduction in ("mean", "sum"):
        average = getattr(functional, f"avg_pool{x.ndim - 2}d")
        return average(x, size, stride, padding, rest["ceil_mode"], rest["count_include_pad"])
    largest = getattr(functional, f"max_pool{x.ndim - 2}d")
    return largest(x, size, stride, padding, dilation, rest["ceil_mode"], rest["return_indices"])


def im2col(x: Any, size: Any, stride: Any, padding: Any, padding_after: Any, dilation: Any, **_: Any) -> Any:
    if x.ndim != 4 or not x.is_floating_point() or list(padding) != list(padding_after):
        raise NoPeerError
    return functional.unfold(x, size, dilation, padding, stride)


def convolve(x: Any, w: Any, dy: Any, wanted: int | None, **window: Any) -> Any:
    """`wanted` is 0 for the gradient of x, 1 for that of w, and None for the result."""
    if list(window["padding"]) != list(window["padding_after"]):
        raise NoPeerError
    settings = [
        *(window[name] for name in ("stride", "padding", "dilation")),
        False,
        [0] * (x.ndim - 2),
        window["groups"],
    ]
    if wanted is None:
        return ACTIVATIONS[window["activation"]](torch.convolution(x, w, window["bias"], *settings))
    return torch.ops.aten.convolution_backward(dy, x, w, None, *settings, [wanted == 0, wanted == 1, False])[wanted]


def empty_in_layout_of(like: Any, shape: list[int]) -> Any:
    order = [0, *range(2, like.ndim), 1] if like.stride(1) == 1 else list(range(like.ndim))
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def conv_backward_input(dy: Any, w: Any, input_size: Any, **window: Any) -> Any:
    x = empty_in_layout_of(dy, [len(dy), w.shape[1] * window["groups"], *input_size])
    return convolve(x, w, dy, 0, **window)


def conv_backward_weight(x: Any, dy: Any, size: Any, **window: Any) -> Any:
    return convolve(x, empty_in_layout_of(x, [dy.shape[1], x.shape[1] // window["groups"], *size]), dy, 1, **window)


def linear(x: Any, w: Any, bias: Any, activation: str | None, **_: Any) -> Any:
    return ACTIVATIONS[activation](functional.linear(x, w, bias))


def grouped_linear(x: Any, w: Any, offsets: Any, activation: str | None, **_: Any) -> Any:
    """It has no bias, so PyTorch does less."""
    return ACTIVATIONS[activation](torch._grouped_mm(x, w.mT, offsets))


def ck_shuffle(x: Any, shuffles: bool) -> Any:
    run = 16 // x.element_size()
    blocks = (16, x.shape[-1] // run) if shuffles else (x.shape[-1] // run, 16)
    return x.view(-1, *blocks, run).transpose(1, 2).reshape(x.shape)


def attention(q: Any, k: Any, v: Any, causal: bool, window_left: int | None, **_: Any) -> Any:
    """PyTorch has no window, so it takes a mask for one."""
    queries, keys = q.shape[1], k.shape[1]
    mask = None
    if window_left is not None:
        behind = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
        mask = (behind <= window_left) & (behind >= (0 if causal else -keys))
    return torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(1, 2) for each in (q, k, v)),
        attn_mask=mask,
        is_causal=causal and mask is None and queries > 1,
        enable_gqa=q.shape[2] != k.shape[2],
    )


def attention_backward(
    dy: Any, q: Any, k: Any, v: Any, y: Any, lse: Any, causal: bool, window_left: int | None, **_: Any
) -> Any:
    """This is cuDNN's, which PyTorch offers alone only under this name."""
    if window_left is not None or not q.is_cuda:
        raise NoPeerError
    heads, no_seed = (each.transpose(1, 2) for each in (dy, q, k, v, y)), q.new_empty((), dtype=torch.int64)
    sizes = (None, None, None, q.shape[1], k.shape[1])
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *heads, lse[..., None], no_seed, no_seed, *sizes, 0.0, causal
    )


def rope(x: Any, cos: Any, sin: Any, positions: Any, interleaved: bool, **_: Any) -> Any:
    turned = 2 * cos.shape[1]
    rows = slice(x.shape[-3]) if positions is None else positions
    cos, sin = (table[rows].to(x.dtype).unsqueeze(-2) for table in (cos, sin))
    a, b = x[..., :turned].unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x[..., :turned].chunk(2, -1)
    halves = [a * cos - b * sin, b * cos + a * sin]
    return torch.cat([*([torch.stack(halves, -1).flatten(-2)] if interleaved else halves), x[..., turned:]], -1)


def append_kv(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, k_scale: Any = None, v_scale: Any = None) -> None:
    """It neither saturates nor skips a slot, so PyTorch does less."""
    for rows, cache, scale in [(k, k_cache, k_scale), (v, v_cache, v_scale)]:
        stored = (rows if scale is None else rows / scale[:, None]).to(cache.dtype)
        bits = torch.uint8 if cache.element_size() == 1 else cache.dtype
        cache.view(bits).flatten(0, 1)[slots] = stored.view(bits)


def merge_attention(outs: Any, lses: Any, stacked: bool = False, **_: Any) -> tuple[Any, Any]:
    all_lses = lses[0] if stacked else torch.stack(lses)
    weights = all_lses.softmax(0).mT[..., None].to(outs[0].dtype)
    parts = outs[0] if stacked else outs
    out = parts[0] * weights[0]
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        out.addcmul_(part, weight)
    return out, all_lses.logsumexp(0)


def moe_sort(ids: Any, experts: int) -> tuple[Any, Any]:
    """It keeps the ids that are out of range, so PyTorch does less."""
    ordered, order = ids.flatten().sort(stable=True)
    every = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    return order, torch.searchsorted(ordered, every, right=True, out_int32=True)


def moe(x: Any, w1: Any, w2: Any, ids: Any, weights: Any, activation: str | None, **_: Any) -> Any:
    """It has no biases, so PyTorch does less."""
    order, offsets = moe_sort(ids, len(w1))
    hidden = grouped_linear(x.reshape(-1, x.shape[-1])[order // ids.shape[-1]], w1, offsets, activation)
    rows = grouped_linear(hidden, w2, offsets, None)[order.argsort()]
    return (rows.view(*ids.shape, -1) * weights[..., None].to(rows)).sum(-2)


def normalized(x: Any, x_squares: Any, x_eps: float) -> Any:
    """A whole norm stands in for the half that the product finishes."""
    return x if x_squares is None else functional.rms_norm(x, x.shape[-1:], None, x_eps)


def linear_add_norm(x: Any, w: Any, bias: Any, residual: Any, **_: Any) -> Any:
    """The next product finishes the norm, so that counts there."""
    return functional.linear(x, w, bias) + residual


def linear_qkv(x: Any, w: Any, bias: Any, k_cache: Any, v_cache: Any, slots: Any, **rest: Any) -> Any:
    """It leaves out the heads' norms, so PyTorch does less."""
    kv_heads, size = k_cache.shape[2:]
    heads = functional.linear(normalized(x, rest["x_squares"], rest["x_eps"]), w, bias).unflatten(1, (-1, size))
    turned = rope(heads[:, :-kv_heads], rest["cos"], rest["sin"], rest["positions"], interleaved=False)
    append_kv(turned[:, -kv_heads:], heads[:, -kv_heads:], k_cache, v_cache, slots)
    return turned[:, :-kv_heads]


def adapted(arguments: dict[str, Any]) -> dict[str, Any]:
    """Makes, before any timing, what PyTorch needs: bf16 to multiply a weight by, and no offset past the last row."""
    if "x_format" in arguments:
        arguments["x"] = arguments["x"].bfloat16()
    if "offsets" in arguments:
        arguments["offsets"] = arguments["offsets"].clamp(max=len(arguments["x"]))
    return arguments


# Each takes the operator's arguments by name, and a weight in bf16.
PEERS: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "grouped_linear": grouped_linear,
    "matmul": lambda a, b, **_: a @ b,  # Without alpha and the bias, PyTorch does less.
    "grouped_matmul": lambda list_of_a, list_of_b, **_: [a @ b for a, b in zip(list_of_a, list_of_b, strict=True)],
    "softmax": lambda x, **_: x.softmax(-1),
    "rms_norm": rms_norm,
    "layer_norm": lambda x, weight, bias, eps, **_: functional.layer_norm(x, x.shape[-1:], weight, bias, eps),
    "reduce": lambda x, reduction, dim, **_: REDUCTIONS[reduction](x, dim),
    "topk": lambda x, k: x.topk(k),
    "pool": pool,
    "im2col": im2col,
    "einsum": lambda equation, a, b, **_: torch.einsum(equation, a, b),
    "topk_softmax": topk_softmax,
    "quantize": quantize,
    "add_rms_norm_quantize": add_rms_norm_quantize,
    "permute": lambda x, dims, **_: x.permute(dims).clone(memory_format=torch.contiguous_format),
    "transpose": lambda x, **_: x.mT.clone(memory_format=torch.contiguous_format),
    "elementwise": lambda expression, arrays, **_: EXPRESSIONS[expression](**arrays),
    "ck_shuffle": lambda x, **_: ck_shuffle(x, shuffles=True),
    "ck_unshuffle": lambda x, **_: ck_shuffle(x, shuffles=False),
    "attention": attention,
    "attention_backward": attention_backward,
    "rope": rope,
    "append_kv": append_kv,
    "merge_attention": merge_attention,
    "moe_sort": moe_sort,
    "moe": moe,
    "conv": lambda x, w, **rest: convolve(x, w, None, None, **rest),
    "conv_backward_input": conv_backward_input,
    "conv_backward_weight": conv_backward_weight,
    "linear_normalized": lambda x, x_squares, x_eps, **rest: linear(normalized(x, x_squares, x_eps), **rest),
    "linear_add_norm": linear_add_norm,
    "linear_qkv": linear_qkv,
}
