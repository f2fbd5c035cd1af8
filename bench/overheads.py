"""What Kachel costs beside its kernels: compiling, packing, memory, and the host's time in a call."""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import kachel
import peers
import timing
from kachel._call import OPERATORS

CALL_LAYER = (4096, 4096)
PACK_LAYER = (28672, 4096)
QUEUED_CALLS = 100  # few enough for the launch queue, so that the host never waits for the GPU
HOST_TURNS = 21


def seconds_until_done(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    begin = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - begin


def first_compile() -> str:
    seconds = seconds_until_done(functools.partial(kachel.pack, timing.random_bf16(*CALL_LAYER), "int4"))
    return f"The first pack, which loads NVRTC and compiles its own kernels: {seconds:.2f} s"


def first_call(weight: kachel.PackedWeight, m: int, cache: Path) -> str:
    entries = set(cache.rglob("*"))
    seconds = seconds_until_done(functools.partial(kachel.linear, timing.random_bf16(m, weight.shape[1]), weight))
    return "shares a kernel" if set(cache.rglob("*")) == entries else f"{seconds:.2f}"


def first_calls(cache: Path) -> str:
    rows = []
    for format in timing.FORMATS:
        weight = kachel.pack(timing.random_bf16(*CALL_LAYER), format)
        rows.append([format, *(first_call(weight, m, cache) for m in timing.BATCH_SIZES)])
    head = f"First call on {shape_text(CALL_LAYER)} with a cold cache, seconds"
    return timing.markdown_table([head, *(f"M={m}" for m in timing.BATCH_SIZES)], rows)


def pack_times() -> str:
    weight = timing.random_bf16(*PACK_LAYER)
    rows = []
    for format in timing.FORMATS:
        pack = functools.partial(kachel.pack, weight, format)
        pack()
        median = statistics.median(seconds_until_done(pack) for _ in range(timing.TURNS))
        rows.append([format, f"{median * 1e3:.2f}"])
    return timing.markdown_table([f"Packing {shape_text(PACK_LAYER)} from bf16", "milliseconds"], rows)


def requested_bytes() -> int:
    """Before the allocator's rounding."""
    return int(torch.cuda.memory_stats()["requested_bytes.all.current"])


def size_ratio(format: str, n: int, k: int) -> float:
    weight = timing.random_bf16(n, k)
    before = requested_bytes()
    packed = kachel.pack(weight, format)
    return (requested_bytes() - before) / timing.plain_bytes(packed.format, n, k)


def packed_sizes() -> str:
    rows = [[format, *(f"{size_ratio(format, n, k):.3f}" for n, k in timing.LAYERS)] for format in timing.FORMATS]
    return timing.markdown_table(["Packed size over codes and scales", *map(shape_text, timing.LAYERS)], rows)


def host_microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    begin = time.perf_counter()
    for _ in range(QUEUED_CALLS):
        call()
    return (time.perf_counter() - begin) * 1e6 / QUEUED_CALLS


class Pair(NamedTuple):
    """A small call, and the nearest that PyTorch has. Where that is several calls, they are what a user would write."""

    operator: str
    case: str
    ours: Callable[[], object]
    theirs: Callable[[], object]


def product_pairs() -> list[Pair]:
    weight, bias = timing.random_bf16(*CALL_LAYER), timing.random_bf16(CALL_LAYER[0])
    w = kachel.pack(weight, "int4")
    module, dense = kachel.nn.Linear(w, bias), torch.nn.Linear(*CALL_LAYER[::-1], device="cuda", dtype=weight.dtype)
    x, tokens = timing.random_bf16(1, CALL_LAYER[1]), timing.random_bf16(16, 1, CALL_LAYER[1])
    a, b, batch = timing.random_bf16(64, 512), timing.random_bf16(512, 512), timing.random_bf16(8, 64, 64)
    out = torch.empty_like(a)
    stacked = timing.random_bf16(4, 512, 512)
    experts, columns = kachel.pack(stacked, "int4"), stacked.mT
    offsets = torch.tensor([16, 32, 48, 64], dtype=torch.int32, device=a.device)
    factors, ids = kachel.topk_softmax(timing.random_bf16(len(a), 4), 2)
    return [
        Pair("linear", "1 row", lambda: kachel.linear(x, w), lambda: functional.linear(x, weight)),
        Pair(
            "linear",
            "16 x 1 rows, with a bias",
            lambda: kachel.linear(tokens, w, bias),
            lambda: functional.linear(tokens, weight, bias),
        ),
        Pair("linear", "as kachel.nn.Linear", lambda: module(tokens), lambda: dense(tokens)),
        Pair(
            "grouped_linear",
            "4 experts",
            lambda: kachel.grouped_linear(a, experts, offsets),
            lambda: torch._grouped_mm(a, columns, offsets),
        ),
        Pair(
            "moe",
            "2 of 4 experts",
            lambda: kachel.moe(a, experts, experts, ids, factors, activation="relu"),
            lambda: peers.moe(a, stacked, stacked, ids, factors, "relu"),
        ),
        Pair("matmul", "two matrices", lambda: kachel.matmul(a, b), lambda: torch.matmul(a, b)),
        Pair("matmul", "into out", lambda: kachel.matmul(a, b, out=out), lambda: torch.matmul(a, b, out=out)),
        Pair("matmul", "a batch", lambda: kachel.matmul(batch, batch), lambda: torch.matmul(batch, batch)),
        Pair(
            "einsum",
            "",
            lambda: kachel.einsum("gmk,gnk->gmn", batch, batch),
            lambda: torch.einsum("gmk,gnk->gmn", batch, batch),
        ),
        Pair(
            "grouped_matmul",
            "4 groups",
            lambda: kachel.grouped_matmul([a] * 4, [b] * 4),
            lambda: [torch.matmul(a, b) for _ in range(4)],
        ),
    ]


def quantize_in_pytorch(x: Any) -> tuple[Any, Any]:
    scales = x.abs().amax(-1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn), scales


def row_pairs() -> list[Pair]:
    x, gain, logits = timing.random_bf16(16, 4096), timing.random_bf16(4096), timing.random_bf16(16, 128)
    width, ids = gain.shape, logits.topk(8).indices.int()
    return [
        Pair("softmax", "", lambda: kachel.softmax(x), lambda: torch.softmax(x, -1)),
        Pair("rms_norm", "", lambda: kachel.rms_norm(x, gain), lambda: functional.rms_norm(x, width, gain)),
        Pair(
            "layer_norm",
            "",
            lambda: kachel.layer_norm(x, gain, gain),
            lambda: functional.layer_norm(x, width, gain, gain),
        ),
        Pair("reduce", "", lambda: kachel.reduce(x, "sum"), lambda: torch.sum(x, -1)),
        Pair("topk", "", lambda: kachel.topk(logits, 8), lambda: logits.topk(8)),
        Pair("topk_softmax", "", lambda: kachel.topk_softmax(logits, 8), lambda: logits.softmax(-1).topk(8)),
        Pair("moe_sort", "", lambda: kachel.moe_sort(ids, 128), lambda: peers.moe_sort(ids, 128)),
        Pair("quantize", "", lambda: kachel.quantize(x, "fp8"), lambda: quantize_in_pytorch(x)),
        Pair(
            "add_rms_norm_quantize",
            "",
            lambda: kachel.add_rms_norm_quantize(x, x, gain, "fp8"),
            lambda: quantize_in_pytorch(functional.rms_norm(x + x, width, gain)),
        ),
    ]


def copy_pairs() -> list[Pair]:
    x = timing.random_bf16(256, 256)
    blocks, image = x.view(16, 16, 32, 8), x.view(1, 256, 32, 8)
    return [
        Pair("transpose", "", lambda: kachel.transpose(x), lambda: x.mT.contiguous()),
        Pair("permute", "", lambda: kachel.permute(blocks, (0, 2, 1, 3)), lambda: blocks.transpose(1, 2).contiguous()),
        Pair("elementwise", "one addition", lambda: kachel.elementwise("a + b", a=x, b=x), lambda: torch.add(x, x)),
        Pair("pool", "", lambda: kachel.pool(blocks, "max", 2), lambda: functional.max_pool2d(blocks, 2)),
        Pair("im2col", "", lambda: kachel.im2col(image, 2), lambda: functional.unfold(image, 2)),
        Pair("ck_shuffle", "", lambda: kachel.ck_shuffle(x), lambda: blocks.transpose(1, 2).contiguous()),
        Pair("ck_unshuffle", "", lambda: kachel.ck_unshuffle(x), lambda: blocks.transpose(1, 2).contiguous()),
    ]


def kv_cache_pairs() -> list[Pair]:
    x, table, caches = timing.random_bf16(16, 8, 128), timing.random_bf16(16, 64), timing.random_bf16(2, 4, 16, 8, 128)
    places, lse = torch.arange(16, dtype=torch.int32, device=x.device), torch.zeros(8, 16, device=x.device)
    turned, appended, parts = (x, table, table, places), (x, x, caches[0], caches[1], places), ([x, x], [lse, lse])
    dy = x[None]
    heads = [dy] * 3
    transposed = [each.transpose(1, 2) for each in heads]
    return [
        Pair(
            "attention",
            "",
            lambda: kachel.attention(*heads),
            lambda: torch.nn.functional.scaled_dot_product_attention(*transposed),
        ),
        Pair(
            "attention_backward",
            "",
            lambda: kachel.attention_backward(dy, dy, dy, dy, dy, lse[None]),
            lambda: peers.attention_backward(dy, dy, dy, dy, dy, lse[None], causal=False, window_left=None),
        ),
        Pair("rope", "", lambda: kachel.rope(*turned), lambda: peers.rope(*turned, interleaved=False)),
        Pair("append_kv", "", lambda: kachel.append_kv(*appended), lambda: peers.append_kv(*appended)),
        Pair(
            "merge_attention",
            "two parts",
            lambda: kachel.merge_attention(*parts),
            lambda: peers.merge_attention(*parts),
        ),
    ]


def conv_pairs() -> list[Pair]:
    x, w = (timing.random_bf16(*shape).movedim(-1, 1) for shape in [(2, 8, 8, 64), (64, 3, 3, 64)])
    return [
        Pair("conv", "", lambda: kachel.conv(x, w, padding=1), lambda: functional.conv2d(x, w, padding=1)),
        Pair(
            "conv_backward_input",
            "",
            lambda: kachel.conv_backward_input(x, w, (8, 8), padding=1),
            lambda: torch.nn.grad.conv2d_input(x.shape, w, x, padding=1),
        ),
        Pair(
            "conv_backward_weight",
            "",
            lambda: kachel.conv_backward_weight(x, x, 3, padding=1),
            lambda: torch.nn.grad.conv2d_weight(x, w.shape, x, padding=1),
        ),
    ]


def decoder_pairs() -> list[Pair]:
    x, gain, weight = timing.random_bf16(4, 512), timing.random_bf16(512), timing.random_bf16(512, 512)
    table, caches = timing.random_bf16(4, 32), timing.random_bf16(2, 4, 16, 2, 64)
    w, places = kachel.pack(weight, "int4"), torch.arange(4, dtype=torch.int32, device=x.device)
    steps = {
        "cos": table,
        "sin": table,
        "positions": places,
        "k_cache": caches[0],
        "v_cache": caches[1],
        "slots": places,
    }
    normalized = kachel.linear_add_norm(x, w, x, gain)[1]
    return [
        Pair(
            "linear_add_norm",
            "",
            lambda: kachel.linear_add_norm(x, w, x, gain),
            lambda: functional.rms_norm(functional.linear(x, weight) + x, gain.shape, gain),
        ),
        Pair("linear_normalized", "", lambda: kachel.linear(normalized, w), lambda: functional.linear(x, weight)),
        Pair(
            "linear_qkv",
            "",
            lambda: kachel.linear_qkv(x, w, **steps),
            lambda: peers.linear_qkv(x, weight, None, x_squares=None, x_eps=0, **steps),
        ),
    ]


def host_time_row(pair: Pair) -> list[str]:
    entrants = {"ours": pair.ours, "theirs": pair.theirs}
    for call in entrants.values():
        host_microseconds(call)
    times = timing.race(
        {name: functools.partial(host_microseconds, call) for name, call in entrants.items()}, HOST_TURNS
    )
    name = f"`{pair.operator}`{', ' if pair.case else ''}{pair.case}"
    return [name, f"{times['ours']:.1f}", f"{times['theirs']:.1f}", f"{times['ours'] / times['theirs']:.2f}"]


def host_times() -> str:
    pairs = [*product_pairs(), *row_pairs(), *copy_pairs(), *kv_cache_pairs(), *decoder_pairs(), *conv_pairs()]
    if missing := OPERATORS.keys() - {pair.operator for pair in pairs}:
        raise SystemExit(f"bench/overheads.py has no Pair for {', '.join(sorted(missing))}")
    with torch.no_grad():
        rows = [host_time_row(pair) for pair in pairs]
    return timing.markdown_table(["Host microseconds of a warm call", "Kachel", "PyTorch's nearest", "Ratio"], rows)


def shape_text(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", action="store_true", help="measure only the host's time in a warm call")
    if parser.parse_args().host:
        print(timing.describe_machine(), host_times(), sep="\n\n")
        return
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC keeps results in the driver's cache too, which would warm a second run.
        os.environ.update(KACHEL_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")
        cold_calls = functools.partial(first_calls, Path(cache))
        for section in (timing.describe_machine, first_compile, cold_calls, pack_times, packed_sizes, host_times):
            print(section(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
