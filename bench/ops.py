"""The operators' bandwidth on 256 MiB, as a share of a device copy's and beside PyTorch; and quantize's latency."""

import argparse
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

import kachel
import peers
import timing

COLS = [1024, 4096, 5120, 14336, 32768, 50257, 128256, 151936]
SMALL_SHAPES = [(1, 4096), (1, 14336), (1, 28672), (16, 4096), (16, 28672)]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
EPS = 1e-5
GROUP = 128
LARGE_CALLS = 4  # in a graph
SMALL_CALLS = 100
# Of the worst row. Rounding to fp8 alone can cost 1 / 17.
ALLOWED_ERROR = 1e-2
ALLOWED_FP8_ERROR = 6e-2


@dataclass
class Inputs:
    x: Any
    residual: Any
    weight: Any
    bias: Any

    @classmethod
    def random(cls, rows: int, cols: int, dtype: Any) -> "Inputs":
        shapes = [(rows, cols), (rows, cols), (cols,), (cols,)]
        return cls(*(timing.random_bf16(*shape).to(dtype) for shape in shapes))

    def widened(self) -> "Inputs":
        return Inputs(self.x.float(), self.residual.float(), self.weight.float(), self.bias.float())


@dataclass
class Operator:
    """Each function returns an array or a Quantized, or a tuple of them."""

    ours: Callable[[Inputs], Any]
    pytorch: Callable[[Inputs], Any]
    unquantized: Callable[[Inputs], Any] | None = None  # the right values, where PyTorch's are rounded too
    reads: int = 1  # arrays of x's size


def quantizing(group: int) -> Operator:
    return Operator(
        lambda i: kachel.quantize(i.x, "fp8", group), lambda i: peers.quantize(i.x, "fp8", group), lambda i: i.x
    )


def fused(group: int) -> Operator:
    def unquantized(i: Inputs) -> tuple[Any, Any]:
        total = i.x + i.residual
        return peers.rms_norm(total, i.weight, EPS), total

    def pytorch(i: Inputs) -> tuple[kachel.Quantized, Any]:
        return peers.add_rms_norm_quantize(i.x, i.residual, i.weight, "fp8", group, EPS)

    def ours(i: Inputs) -> tuple[kachel.Quantized, Any]:
        return kachel.add_rms_norm_quantize(i.x, i.residual, i.weight, "fp8", group)

    return Operator(ours, pytorch, unquantized, reads=2)


OPERATORS = {
    "transpose": Operator(lambda i: kachel.transpose(i.x), lambda i: i.x.T.contiguous()),
    "quantize": quantizing(-1),
    "quantize/128": quantizing(GROUP),
    "sum": Operator(lambda i: kachel.reduce(i.x, "sum"), lambda i: i.x.sum(-1)),
    "softmax": Operator(lambda i: kachel.softmax(i.x), lambda i: i.x.softmax(-1)),
    "layer_norm": Operator(
        lambda i: kachel.layer_norm(i.x, i.weight, i.bias),
        lambda i: functional.layer_norm(i.x, i.weight.shape, i.weight, i.bias, EPS),
    ),
    "rms_norm": Operator(lambda i: kachel.rms_norm(i.x, i.weight), lambda i: peers.rms_norm(i.x, i.weight, EPS)),
    "fused": fused(-1),
    "fused/128": fused(GROUP),
}


def parts_of(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def bytes_of(part: Any) -> int:
    return int(part.codes.nbytes + part.scales.nbytes if isinstance(part, kachel.Quantized) else part.nbytes)


def values_of(part: Any) -> Any:
    if not isinstance(part, kachel.Quantized):
        return part.float()
    return (part.codes.float().unflatten(-1, (part.scales.shape[-1], -1)) * part.scales[..., None]).flatten(-2)


def check(name: str, result: Any, expected: Any) -> None:
    for part, right in zip(parts_of(result), parts_of(expected), strict=True):
        error = float(((values_of(part) - right).norm(dim=-1) / right.norm(dim=-1)).max())
        if not error < (ALLOWED_FP8_ERROR if isinstance(part, kachel.Quantized) else ALLOWED_ERROR):
            raise SystemExit(f"{name} is wrong: a row has a relative error of {error:.2g}")


def race(name: str, inputs: Inputs, calls: int, others: dict[str, timing.Walk]) -> tuple[dict[str, float], int]:
    """Each entrant's microseconds, and the bytes that the operator has to move."""
    operator = OPERATORS[name]
    walks = {
        "Kachel": timing.Walk(operator.ours, [inputs], calls),
        "PyTorch": timing.Walk(operator.pytorch, [inputs], calls),
    }
    result = walks["Kachel"].result()
    check(f"{name} on {tuple(inputs.x.shape)}", result, (operator.unquantized or operator.pytorch)(inputs.widened()))
    moved = operator.reads * inputs.x.nbytes + sum(map(bytes_of, parts_of(result)))
    return timing.race({key: walk.microseconds for key, walk in (walks | others).items()}), moved


def bandwidth_row(cols: int, dtype: Any, names: Sequence[str]) -> list[object]:
    inputs = Inputs.random(timing.FEWEST_BYTES // dtype.itemsize // cols // 8 * 8, cols, dtype)
    copies = peers.device_copies(inputs.x, LARGE_CALLS)
    cells: list[object] = []
    copy_rate = 0.0
    for name in names:
        if name.endswith(f"/{GROUP}") and cols % GROUP != 0:  # PyTorch has no short last group
            cells.append("")
            continue
        times, moved = race(name, inputs, LARGE_CALLS, copies)
        copy_rate = 2 * inputs.x.nbytes / min(times[key] for key in copies)
        cells.append("{:.2f} ({:.2f})".format(*(moved / times[key] / copy_rate for key in ("Kachel", "PyTorch"))))
        torch.cuda.empty_cache()  # each graph had a pool of its own
    return [cols, f"{copy_rate / 1e6:.2f}", *cells]


def latency_row(shape: tuple[int, int], dtype: Any, names: Sequence[str]) -> list[object]:
    inputs = Inputs.random(*shape, dtype)
    times = [race(name, inputs, SMALL_CALLS, {})[0] for name in names]
    return [shape, *(f"{each['Kachel']:.2f} ({each['PyTorch']:.1f})" for each in times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument("--cols", nargs="+", type=int, default=COLS, help="row lengths")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    options = parser.parse_args()
    if not all(1 <= cols <= 2**22 for cols in options.cols):
        parser.error(f"--cols is {options.cols}: use lengths from 1 to 2^22")
    dtype = DTYPES[options.dtype]
    show = functools.partial(print, end="\n\n", flush=True)
    show(timing.describe_machine())
    torch.manual_seed(0)

    show(f"Bytes read and written a second on 256 MiB of {options.dtype}, as a share of a copy's (and PyTorch's):")
    rows = [bandwidth_row(cols, dtype, options.ops) for cols in options.cols]
    show(timing.markdown_table(["Row length", "Copy, TB/s", *options.ops], rows))
    if names := [name for name in options.ops if name.startswith(("quantize", "fused"))]:
        show("Microseconds a call, one after another (and PyTorch's):")
        show(timing.markdown_table(["M, K", *names], [latency_row(shape, dtype, names) for shape in SMALL_SHAPES]))


if __name__ == "__main__":
    main()
