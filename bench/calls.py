"""The small operators, and awkward shapes of the others, as a share of a device copy's bandwidth and beside PyTorch."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import kachel
import ops
import peers
import timing

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "int8": torch.int8}
FEWEST_COPIES = 4
MOST_COPIES = 16


@dataclass
class Call:
    """An array is written as its type and shape, and then perhaps "channels-last" or "transposed"."""

    name: str
    arrays: list[str]
    ours: Callable[..., Any]
    pytorch: Callable[..., Any]
    is_bound_by_memory: bool = True

    def inputs(self) -> list[Any]:
        return [random_array(text) for text in self.arrays]


def random_array(text: str) -> Any:
    dtype, *words = text.replace(",", "").split()
    shape = [int(word) for word in words if word.isdigit()]
    x = timing.random_bf16(*shape, scale=10 if dtype == "int8" else 1).to(DTYPES[dtype])
    if "channels-last" in words:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.T.contiguous().T if "transposed" in words else x


def pool(x: str, reduction: str, size: int, stride: int, indices: bool = False) -> Call:
    window: dict[str, Any] = {"stride": stride, "padding": (size - 1) // 2 if size > stride else 0}
    more: dict[str, Any] = {"return_indices": True} if indices else {}

    def pytorch(x: Any) -> Any:
        return getattr(functional, f"{'max' if reduction == 'max' else 'avg'}_pool{x.ndim - 2}d")(
            x, size, **window, **more
        )

    name = f"`pool`, {reduction} of {size}, stride {stride}{', with indices' if indices else ''}"
    return Call(name, [x], lambda x: kachel.pool(x, reduction, size, **window, **more), pytorch)


def im2col(x: str, stride: int) -> Call:
    return Call(
        f"`im2col` of 3, stride {stride}",
        [x],
        lambda x: kachel.im2col(x, 3, stride=stride, padding=1),
        lambda x: functional.unfold(x, 3, stride=stride, padding=1),
    )


def smoothquant(rows: int, cols: int) -> Call:
    return Call(
        "smoothquant to int8",
        [f"bf16 {rows} x {cols}", f"fp32 {cols}"],
        lambda x, smooth: kachel.quantize(x, "int8", smooth=smooth),
        lambda x, smooth: peers.quantize(x, "int8", -1, smooth),
    )


def topk(x: str, k: int) -> Call:
    return Call(f"`topk`, k={k}", [x], lambda x: kachel.topk(x, k), lambda x: tuple(x.topk(k)), False)


def topk_softmax(x: str, k: int) -> Call:
    def pytorch(x: Any) -> Any:
        return tuple(x.softmax(-1, dtype=torch.float32).topk(k))

    return Call(f"`topk_softmax`, k={k}", [x], lambda x: kachel.topk_softmax(x, k), pytorch, False)


def einsum(equation: str, a: str, b: str) -> Call:
    ours, pytorch = (functools.partial(library.einsum, equation) for library in (kachel, torch))
    return Call(f"`einsum`, `{equation}`", [f"bf16 {a}", f"bf16 {b}"], ours, pytorch, False)


def reduce(x: str, *dims: int) -> Call:
    name = f"`reduce` over {dims if len(dims) > 1 else dims[0]}"
    return Call(name, [x], lambda x: kachel.reduce(x, "sum", dims), lambda x: x.sum(dims))


def permute(x: str, *dims: int) -> Call:
    return Call(f"`permute` by {dims}", [x], lambda x: kachel.permute(x, dims), lambda x: x.permute(dims).contiguous())


def add(*arrays: str) -> Call:
    return Call("`a + b`", list(arrays), lambda a, b: kachel.elementwise("a + b", a=a, b=b), torch.add)


TABLES = {
    "Small operator": [
        pool("bf16 128 x 64 x 112 x 112, channels-last", "max", 3, 2),
        pool("bf16 128 x 64 x 112 x 112, channels-last", "max", 3, 2, indices=True),
        pool("bf16 128 x 64 x 112 x 112, channels-last", "mean", 2, 2),
        pool("bf16 128 x 128 x 56 x 56, channels-last", "max", 3, 1),
        pool("bf16 128 x 128 x 56 x 56, channels-last", "mean", 3, 1),
        pool("bf16 8 x 64 x 32 x 56 x 56, channels-last", "max", 2, 2),
        pool("bf16 64 x 64 x 112 x 112", "max", 3, 2),
        pool("bf16 128 x 128 x 56 x 56", "max", 3, 1),
        im2col("bf16 32 x 64 x 56 x 56, channels-last", 1),
        im2col("bf16 32 x 64 x 112 x 112, channels-last", 2),
        im2col("bf16 16 x 96 x 70 x 70, channels-last", 1),
        im2col("bf16 32 x 64 x 56 x 56", 1),
        im2col("bf16 32 x 64 x 57 x 57", 1),
        smoothquant(16384, 4096),
        smoothquant(4096, 14336),
        topk("bf16 64 x 128256", 50),
        topk("bf16 16 x 128256", 50),
        topk("bf16 4096 x 4096", 8),
        topk("bf16 64 x 128256", 1000),
        einsum("gmk,gnk->gmn", "16 x 1024 x 1024", "16 x 1024 x 1024"),
        einsum("bqhd,bkhd->bhqk", "8 x 1024 x 16 x 128", "8 x 1024 x 16 x 128"),
        einsum("bhqk,bkhd->bqhd", "8 x 16 x 1024 x 1024", "8 x 1024 x 16 x 128"),
        einsum("bhsd,hdo->bso", "8 x 32 x 512 x 128", "32 x 128 x 4096"),
        einsum("glmk,lnk->gmn", "8 x 8 x 512 x 256", "8 x 1024 x 256"),
        einsum("aebf,dfce->abcd", "64 x 64 x 64 x 64", "64 x 64 x 64 x 64"),
    ],
    "Odd shape": [
        permute("bf16 256 x 50176 x 3", 0, 2, 1),
        permute("bf16 65536 x 33 x 23", 0, 2, 1),
        permute("bf16 77 x 91 x 83 x 75", 2, 0, 3, 1),
        permute("fp32 57 x 91 x 83 x 75", 3, 1, 0, 2),
        permute("int8 96 x 24 x 23 x 48 x 33", 1, 3, 0, 2, 4),
        permute("bf16 88 x 144 x 98 x 131", 3, 1, 2, 0),
        permute("bf16 331 x 345 x 401", 2, 1, 0),
        permute("int8 77 x 91 x 83 x 151", 3, 2, 1, 0),
        add("bf16 256 x 256 x 31 x 31", "bf16 256 x 1 x 1"),
        add("bf16 6001 x 7001", "bf16 6001 x 7001, transposed"),
        add("int8 6001 x 7001", "int8 6001 x 7001, transposed"),
        reduce(f"bf16 1 x {2**26}", 1),
        reduce("bf16 60000 x 1068", 1),
        reduce("bf16 8192 x 8192", 0),
        reduce("bf16 128 x 128 x 56 x 56", 0, 2, 3),
        reduce("bf16 64 x 1000 x 30 x 31", 1, 3),
        topk_softmax("bf16 16 x 128256", 50),
        topk_softmax("bf16 64 x 128256", 50),
        Call("`ck_shuffle`", ["bf16 8192 x 8192"], kachel.ck_shuffle, lambda x: peers.ck_shuffle(x, True)),
    ],
}


def parts_of(result: Any) -> list[Any]:
    return [result] if isinstance(result, kachel.Quantized) else tree_leaves(result)


def row_of(call: Call, copy_rate: float) -> list[object]:
    inputs = call.inputs()
    read = sum(x.nbytes for x in inputs)
    count = min(max(timing.FEWEST_BYTES // read + 1, FEWEST_COPIES), MOST_COPIES)
    copies = [[x.clone() for x in inputs] for _ in range(count)]
    ours = timing.Walk(lambda copy: call.ours(*copy), copies, count)
    theirs = timing.Walk(lambda copy: call.pytorch(*copy), copies, count)
    results, expected = parts_of(ours.result()), parts_of(theirs.result())
    if not (error := timing.relative_error(ops.values_of(results[0]), ops.values_of(expected[0]))) < ops.ALLOWED_ERROR:
        raise SystemExit(f"{call.name} is wrong on {call.arrays}: its relative error is {error:.2g}")
    times = timing.race({"ours": ours.microseconds, "theirs": theirs.microseconds})
    moved = read + sum(map(ops.bytes_of, results))
    share = f"{moved / times['ours'] / copy_rate:.2f}" if call.is_bound_by_memory else ""
    return [
        call.name,
        " and ".join(call.arrays),
        f"{times['ours']:.0f}",
        share,
        f"{times['theirs'] / times['ours']:.2f}",
    ]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(timing.describe_machine(), end="\n\n", flush=True)
    torch.manual_seed(0)
    copy_rate = peers.copy_bytes_a_second() / 1e6
    for title, calls in TABLES.items():
        head = [title, "Inputs", "Microseconds", "Of a copy", "Over PyTorch"]
        print(timing.markdown_table(head, [row_of(call, copy_rate) for call in calls]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
