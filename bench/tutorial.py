"""Times the tutorial's last two steps through kachel.kernel: the GEMM beside cuBLAS, and attention beside Kachel's."""

import argparse
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import kachel
from timing import BASELINE_ERROR, Walk, describe_machine, markdown_table, race, random_bf16, relative_error

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
GEMM_SIZES = [4096, 8192]
ATTENTION_SHAPES = [(256, 1024), (64, 4096), (16, 16384)]  # These are heads and tokens.
HEAD_SIZE = 128
COPIES = 4
CALLS = 12

Call = Callable[[Any], Any]


def gemm_call(kernel: kachel.Kernel) -> Call:
    def call(arrays: Any) -> Any:
        a, b = arrays
        c = a.new_empty(len(a), len(b))
        kernel(a, b, c, blocks=math.ceil(len(a) / 128) * math.ceil(len(b) / 256), persistent=True)
        return c

    return call


def attention_call(kernel: kachel.Kernel) -> Call:
    def call(arrays: Any) -> Any:
        out = torch.empty_like(arrays[0])
        heads, tokens, _ = out.shape
        scale = math.log2(math.e) / math.sqrt(HEAD_SIZE)
        kernel(*arrays, out, scale, blocks=heads * math.ceil(tokens / 256), persistent=True)
        return out

    return call


def cublas(arrays: Any) -> Any:
    return arrays[0] @ arrays[1].T


def library_attention(arrays: Any) -> Any:
    """Each head is a sequence of its own."""
    return kachel.attention(*arrays[:, :, :, None], causal=True)[:, :, 0]


def microseconds(calls: Mapping[str, Call], *shape: int) -> dict[str, float]:
    """Ends the program unless each call's result is the first one's."""
    copies = [random_bf16(*shape) for _ in range(COPIES)]
    walks = {name: Walk(call, copies, CALLS) for name, call in calls.items()}
    expected = next(iter(walks.values())).result().float()
    for name, walk in walks.items():
        if not relative_error(walk.result().float(), expected) < BASELINE_ERROR:
            raise SystemExit(f"{name} gives a wrong result at {shape}")
    return race({name: walk.microseconds for name, walk in walks.items()})


def row(case: str, peer: Call, step: Call, *shape: int) -> list[str]:
    times = microseconds({"peer": peer, "step": step}, *shape)
    return [case, f"{times['peer']:.1f}", f"{times['step']:.1f} ({times['peer'] / times['step']:.2f})"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(describe_machine(), end="\n\n")
    gemm = gemm_call(kachel.kernel(EXAMPLES / "6_hopper_gemm.hpp", "HopperGemm"))
    attention = attention_call(kachel.kernel(EXAMPLES / "7_attention.hpp", "CausalAttention"))
    rows = [row(f"GEMM, {size}³", cublas, gemm, 2, size, size) for size in GEMM_SIZES]
    for heads, tokens in ATTENTION_SHAPES:
        case = f"Attention, {heads} heads of {tokens} tokens"
        rows.append(row(case, library_attention, attention, 3, heads, tokens, HEAD_SIZE))
    print(markdown_table(["Step", "cuBLAS or `kachel.attention`", "Tutorial"], rows))


if __name__ == "__main__":
    main()
