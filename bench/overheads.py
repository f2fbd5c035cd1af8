"""What Kachel costs beside its kernels: compiling, packing, memory, and the host's time in a call."""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import kachel
import timing

CALL_LAYER = (4096, 4096)
PACK_LAYER = (28672, 4096)
QUEUED_CALLS = 200  # few enough for the launch queue, so that the host never waits for the GPU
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


def host_microseconds(linear: Callable[..., Any], x: Any, weight: Any, bias: Any) -> float:
    torch.cuda.synchronize()
    begin = time.perf_counter()
    for _ in range(QUEUED_CALLS):
        linear(x, weight, bias)
    return (time.perf_counter() - begin) * 1e6 / QUEUED_CALLS


def host_time_row(weight: Any, leading_shape: tuple[int, ...], with_bias: bool) -> list[str]:
    n, k = weight.shape
    x, bias = timing.random_bf16(*leading_shape, k), timing.random_bf16(n) if with_bias else None
    module = kachel.nn.Linear(kachel.pack(weight, "int4"), bias)
    entrants = {
        "kachel": functools.partial(host_microseconds, kachel.linear, x, module.weight, bias),
        "module": functools.partial(host_microseconds, lambda x, layer, _: layer(x), x, module, bias),
        "torch": functools.partial(host_microseconds, torch.nn.functional.linear, x, weight, bias),
    }
    for warm_up in entrants.values():
        warm_up()
    times = timing.race(entrants, HOST_TURNS)
    case = f"x of {shape_text(x.shape)}{', with bias' if with_bias else ''}"
    return [case, *(f"{each:.1f} ({each / times['torch']:.2f} x)" for each in times.values())]


def host_times() -> str:
    weight = timing.random_bf16(*CALL_LAYER)
    rows = [host_time_row(weight, shape, bias) for shape in [(1,), (16, 1), (256,)] for bias in (False, True)]
    head = ["Host microseconds of a warm call", "kachel.linear, int4", "kachel.nn.Linear", "F.linear"]
    return timing.markdown_table(head, rows)


def shape_text(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC keeps results in the driver's cache too, which would warm a second run.
        os.environ.update(KACHEL_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")
        cold_calls = functools.partial(first_calls, Path(cache))
        for section in (timing.describe_machine, first_compile, cold_calls, pack_times, packed_sizes, host_times):
            print(section(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
