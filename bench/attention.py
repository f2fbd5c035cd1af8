"""attention beside cuDNN and FlashAttention-3, and decoding beside the memory's limit. Each result is checked first."""

import argparse
import functools
import itertools
import math
import os
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import attention as backends
from torch.nn import functional

import kachel
import timing

FP8 = torch.float8_e4m3fn
PAGE_SIZE = 16
TURNS = 5
# A step of decoding should take no longer than a launch and one reading of the cache.
LAUNCH_MICROSECONDS = 3.5
BYTES_A_MICROSECOND = 3e6
CHECKED_QUERIES = 32
ROW_ERROR = 2e-2  # of a row's norm. The tests hold Kachel to its own bound, and this finds a call that is simply wrong.
FP8_PEER_ERROR = 0.25  # FlashAttention-3 also rounds q and the probabilities to fp8.

Arguments = dict[str, Any]
Entrant = Callable[[Arguments], Any]


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    length: int
    d: int
    causal: bool = False
    decodes: bool = False
    paged: bool = False
    packed: bool = False  # The sequences then have random lengths up to `length`.
    window: int | None = None
    fp8: bool = False
    trains: bool = False  # The backward pass follows, through autograd.

    def lengths(self) -> list[int]:
        draw = random.Random(self.length)
        return [draw.randint(1, self.length) if self.packed else self.length for _ in range(self.batch)]

    def cache_bytes(self) -> int:
        return sum(self.lengths()) * self.kv_heads * self.d * (2 if self.fp8 else 4)

    def operations(self) -> float:
        """Counts the products of each query with the keys that it sees: two forward, and five backward."""
        pairs = 0.0
        for length in self.lengths():
            reach = min(length, math.inf if self.window is None else self.window + 1)
            pairs += reach * (length - (reach - 1) / 2) if self.causal else length * length
        return (14 if self.trains else 4) * pairs * self.heads * self.d

    def text(self) -> str:
        flags = {"causal": self.causal, "pages": self.paged and not self.decodes, "packed": self.packed}
        flags |= {f"window {self.window}": self.window is not None, "fp8": self.fp8}
        sizes = f"{self.batch}, {self.heads}, {self.kv_heads}, {self.length}, {self.d}"
        return " ".join([sizes, *(name for name, is_set in flags.items() if is_set)])


FORWARD = [
    Shape(16, 16, 16, 1024, 128),
    Shape(4, 16, 16, 4096, 128),
    Shape(1, 16, 16, 16384, 128),
    Shape(1, 32, 8, 2048, 128),
    Shape(4, 32, 32, 4096, 64),
    Shape(4, 8, 8, 4096, 256),
    Shape(64, 12, 12, 197, 64),
    Shape(8, 16, 16, 1024, 72),
]
FEATURES = [
    Shape(4, 32, 8, 4096, 128, causal=True, paged=True),
    Shape(1, 32, 8, 8192, 128, causal=True, window=1024),
    Shape(1, 32, 8, 16384, 128, causal=True, window=1024),
    Shape(16, 32, 8, 2048, 128, causal=True, packed=True),
    Shape(16, 32, 8, 2048, 128, causal=True, packed=True, paged=True),
]
DECODING = [
    Shape(1, 32, 8, 512, 128),
    Shape(1, 32, 8, 8192, 128),
    Shape(8, 64, 8, 4096, 64),
    Shape(16, 32, 8, 2048, 128),
    Shape(64, 32, 8, 4096, 128),
]


def drawn_shape(draw: random.Random, tokens: tuple[int, int], lengths: tuple[int, int]) -> Shape:
    """The logarithms of the length, and of the tokens in the batch, are spread evenly."""
    total, length = (round(math.exp(draw.uniform(*map(math.log, each)))) for each in (tokens, lengths))
    heads, kv_heads = draw.choice([(32, 8), (64, 8), (28, 4), (24, 8), (16, 16), (40, 8), (16, 2)])
    return Shape(max(total // length, 1), heads, kv_heads, length, draw.choice([64, 128, 128, 128, 96, 256]))


def tables(seed: int, draws: int) -> dict[str, list[Shape]]:
    draw = random.Random(seed)
    forward = FORWARD + [drawn_shape(draw, (2048, 16384), (300, 9000)) for _ in range(draws)]
    decoding = DECODING + [drawn_shape(draw, (1024, 131072), (400, 16384)) for _ in range(draws)]
    forward = [replace(shape, causal=causal) for shape in forward for causal in (False, True)]
    return {
        "forward": forward,
        "training": [replace(shape, trains=True) for shape in forward],
        "features": FEATURES,
        "decoding": [replace(shape, decodes=True, paged=True, fp8=fp8) for shape in decoding for fp8 in (False, True)],
    }


def make_copies(shape: Shape, count: int, device: str, make: Callable[..., Any] = torch.randn) -> list[Arguments]:
    """Gives Kachel's arguments, with q, k and v in memory of their own for each copy."""
    lengths = shape.lengths()
    indices = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    shared: Arguments = {"causal": shape.causal or shape.decodes}
    keys: tuple[int, ...] = (sum(lengths),) if shape.packed else (shape.batch, shape.length)
    queries = (shape.batch, 1) if shape.decodes else keys
    if shape.window is not None:
        shared["window"] = (shape.window, None)
    if shape.packed:
        shared["cu_seqlens_q"] = indices([0, *itertools.accumulate(lengths)])
    if shape.paged:
        keys = (shape.batch * math.ceil(shape.length / PAGE_SIZE), PAGE_SIZE)
        shared["block_table"] = torch.randperm(keys[0], dtype=torch.int32).view(shape.batch, -1).to(device)
        shared["seqlens_k"] = indices(lengths)
    elif shape.packed:
        shared["cu_seqlens_k"] = shared["cu_seqlens_q"]
    if shape.fp8:
        shared |= {name: torch.tensor([0.5] * shape.kv_heads, device=device) for name in ("k_scale", "v_scale")}

    def arrays(tokens: tuple[int, ...], heads: int, dtype: Any) -> Any:
        return make(count, *tokens, heads, shape.d, dtype=torch.bfloat16, device=device).to(dtype)

    q = arrays(queries, shape.heads, torch.bfloat16)
    k, v = (arrays(keys, shape.kv_heads, FP8 if shape.fp8 else torch.bfloat16) for _ in range(2))
    return [{"q": q[i], "k": k[i], "v": v[i], **shared} for i in range(count)]


def place_of(shape: Shape, number: int) -> int | slice:
    first = sum(shape.lengths()[:number])
    return slice(first, first + shape.lengths()[number]) if shape.packed else number


def keys_of(shape: Shape, arguments: Arguments, name: str, number: int) -> Any:
    """Gives one sequence's k or v as fp32 [Hk, S, D]."""
    stored = arguments[name]
    if not shape.paged:
        return stored[place_of(shape, number)].float().transpose(0, 1)
    pages = stored.view(torch.uint8)[arguments["block_table"][number]].view(stored.dtype)
    values = pages.flatten(0, 1)[: shape.lengths()[number]].float().transpose(0, 1)
    return values * arguments[f"{name}_scale"][:, None, None] if shape.fp8 else values


def checker(shape: Shape, arguments: Arguments) -> Callable[[Any], float]:
    """Gives what finds the largest relative error in some rows of the first and the last sequence."""
    expected = []
    for number in {0, shape.batch - 1}:
        q = arguments["q"][place_of(shape, number)]
        k, v = (keys_of(shape, arguments, name, number) for name in "kv")
        rows = torch.linspace(0, len(q) - 1, min(len(q), CHECKED_QUERIES), device=q.device).round().long()
        behind = (rows + k.shape[1] - len(q))[:, None] - torch.arange(k.shape[1], device=q.device)
        hidden = (behind < (0 if shape.causal else -math.inf)) | (behind > (shape.window or math.inf))
        scores = torch.einsum("qhgd,hkd->hgqk", q[rows].float().unflatten(1, (shape.kv_heads, -1)), k) / shape.d**0.5
        exact = torch.einsum("hgqk,hkd->qhgd", scores.masked_fill(hidden, -math.inf).softmax(-1), v).flatten(1, 2)
        expected.append((place_of(shape, number), rows, exact))
    return lambda out: max(row_error(out[place][rows], exact) for place, rows, exact in expected)


def row_error(result: Any, expected: Any) -> float:
    errors = (result.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)
    return float(errors.nan_to_num(math.inf).max())


def cudnn(shape: Shape) -> Entrant | None:
    """It has no pages. For decoding it reads the same memory as a plain cache, which gives another result."""
    if shape.fp8 or shape.packed or shape.window is not None or (shape.paged and not shape.decodes):
        return None

    def run(arguments: Arguments) -> Any:
        q, k, v = (arguments[name] for name in "qkv")
        k, v = (each.view(shape.batch, -1, shape.kv_heads, shape.d)[:, : shape.length] for each in (k, v))
        with backends.sdpa_kernel(backends.SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(
                *(each.transpose(1, 2) for each in (q, k, v)),
                is_causal=shape.causal,
                enable_gqa=shape.heads != shape.kv_heads,
            ).transpose(1, 2)

    return run


def flash3(shape: Shape, device: str) -> Entrant:
    """vLLM's build takes only calls with lengths. An fp8 cache needs a q in fp8, which is made beforehand."""
    lengths = torch.tensor(shape.lengths(), dtype=torch.int32, device=device)
    longest = max(shape.lengths()) if shape.packed else None
    ones = torch.ones(shape.batch, shape.kv_heads, device=device)

    def run(arguments: Arguments) -> Any:
        q, given = arguments["q"], arguments.get
        if shape.fp8 and "q_in_fp8" not in arguments:
            arguments["q_in_fp8"] = q.to(FP8)
        scales = (
            [ones, *(arguments[name].expand_as(ones) for name in ("k_scale", "v_scale"))] if shape.fp8 else [None] * 3
        )
        sequences = [given("cu_seqlens_q"), given("cu_seqlens_k"), None, None]
        sequences += [None if "cu_seqlens_k" in arguments else lengths, longest, longest, given("block_table")]
        mask = [arguments["causal"], -1 if shape.window is None else shape.window, -1]
        defaults = [0.0, True, None, 0, None, 0, None, 1, 0, None]
        tensors = [given("q_in_fp8", q), arguments["k"], arguments["v"], *[None] * 4]
        return torch.ops._vllm_fa3_C.fwd(*tensors, *sequences, *[None] * 5, *scales, shape.d**-0.5, *mask, *defaults)[0]

    return run


def ours(config: str) -> Entrant:
    constraints = dict(each.split("=", 1) for each in config.split(",")) if config else None
    return lambda arguments: kachel.attention(
        **{name: value for name, value in arguments.items() if name != "q_in_fp8"}, config=constraints
    )


def with_backward(entrant: Entrant, dy: Any) -> Entrant:
    """The entrant then returns the gradients of q, k and v."""

    def run(arguments: Arguments) -> Any:
        leaves = {name: arguments[name].detach().requires_grad_() for name in "qkv"}
        return torch.autograd.grad(entrant(arguments | leaves), list(leaves.values()), dy)

    return run


class Race:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.variants = {config or "Kachel": ours(config) for config in ["", *options.config]}
        self.faults: list[str] = []

    def checked_entrants(self, shape: Shape, arguments: Arguments) -> Iterator[tuple[str, Entrant]]:
        peers = {
            "cuDNN": cudnn(shape),
            "FA3": flash3(shape, "cuda") if self.options.flash3 and not shape.trains else None,
        }
        error_of = checker(shape, arguments)
        flash_result = None
        for name, entrant in (peers | self.variants).items():
            if entrant is None:
                continue
            try:
                result = entrant(arguments)
            except (RuntimeError, ValueError) as refusal:
                print(f"{name} refuses {shape.text()}: {str(refusal).splitlines()[0]}", file=sys.stderr)
                continue
            error = 0 if name == "cuDNN" and shape.paged else error_of(result)
            if name in self.variants and flash_result is not None:
                error = max(error, row_error(result, flash_result))
            if error > (FP8_PEER_ERROR if name == "FA3" and shape.fp8 else ROW_ERROR):
                self.faults.append(f"{name} is wrong on {shape.text()}: a row is off by {error:.2g} of its norm")
                continue
            flash_result = result if name == "FA3" and not shape.fp8 else flash_result
            yield name, entrant

    def checked_trainers(self, shape: Shape, arguments: Arguments) -> Iterator[tuple[str, Entrant]]:
        """Each one's gradients are held against the first one's, which is cuDNN."""
        dy = torch.randn_like(arguments["q"])
        expected = None
        for name, entrant in self.checked_entrants(shape, arguments):
            trainer = with_backward(entrant, dy)
            gradients = [each.float() for each in trainer(arguments)]
            expected = expected or gradients
            error = max(map(timing.relative_error, gradients, expected))
            if error <= timing.BASELINE_ERROR:
                yield name, trainer
            else:
                self.faults.append(f"{name} is wrong on {shape.text()}: a gradient is off by {error:.2g} of its norm")

    def microseconds(self, shape: Shape) -> dict[str, float]:
        # A forward pass reads its keys many times, so it matters little whether they start in the L2.
        is_long = not shape.decodes and shape.operations() > 3e11
        copies = make_copies(shape, timing.copy_count(shape.cache_bytes()) if shape.decodes else 1, "cuda")
        walks = {}
        for name, entrant in (self.checked_trainers if shape.trains else self.checked_entrants)(shape, copies[0]):
            for arguments in copies if name == "FA3" and shape.fp8 else []:
                entrant(arguments)
            walks[name] = timing.Walk(entrant, copies, 2 if is_long else 8).microseconds
        return timing.race(walks, self.options.turns)

    def table(self, title: str, shapes: Sequence[Shape]) -> str:
        """Each of Kachel's cells has its time, and its speed over the better peer's or over the target."""
        decodes = title == "decoding"
        rows, ratios = [], {name: list[float]() for name in self.variants}
        for shape in shapes:
            times = self.microseconds(shape)
            torch.cuda.empty_cache()  # Each graph had a pool of its own.
            target = LAUNCH_MICROSECONDS + shape.cache_bytes() / BYTES_A_MICROSECOND
            best = target if decodes else min((times[name] for name in ("cuDNN", "FA3") if name in times), default=0)
            row = [shape.text(), *(f"{times[name]:.1f}" if name in times else "" for name in ("cuDNN", "FA3"))]
            row.append(
                f"{target:.1f}" if decodes else f"{shape.operations() / times.get('Kachel', math.inf) / 1e6:.0f}"
            )
            for name in self.variants:
                ratio = best / times.get(name, math.inf)
                ratios[name] += [ratio] if ratio else []
                row.append(f"{times[name]:.1f}" + (f" ({ratio:.2f})" if ratio else "") if name in times else "")
            rows.append(row)
        means = [f"{statistics.geometric_mean(each):.2f} / {min(each):.2f}" if each else "" for each in ratios.values()]
        head = [
            f"{title.capitalize()}: B, H, Hk, S, D",
            "cuDNN",
            "FA3",
            "Target" if decodes else "Kachel's TFLOP/s",
            *self.variants,
        ]
        return timing.markdown_table(head, [*rows, ["Geometric mean / worst", "", "", "", *means]])

    def compile(self, shapes: Sequence[Shape]) -> None:
        def warm_up(shape: Shape, name: str) -> None:
            (arguments,) = make_copies(shape, 1, "cuda", torch.empty)
            q = arguments["q"]
            lse = q.new_empty((shape.batch, shape.heads, shape.length), dtype=torch.float32)
            try:
                kachel._native.warm_up_calls(lambda: self.variants[name](arguments))
                if shape.trains:
                    kachel.warm_up(kachel.attention_backward, q, y=q, lse=lse, **arguments)
            except ValueError as refusal:
                print(f"{name} refuses {shape.text()}: {refusal}", file=sys.stderr)

        with ThreadPoolExecutor(self.options.threads) as pool:
            list(pool.map(lambda pair: warm_up(*pair), itertools.product(shapes, self.variants)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables(0, 0), default=list(tables(0, 0)))
    parser.add_argument("--only", default="", help="keeps the rows whose label has this text, such as '128 causal'")
    parser.add_argument("--config", nargs="+", default=[], help="variants to race too, each such as 'stages=3,keys=64'")
    parser.add_argument(
        "--flash3", metavar="LIBRARY", default=os.environ.get("VLLM_FLASH3"), help="_vllm_fa3_C.abi3.so of vLLM's wheel"
    )
    parser.add_argument("--draws", type=int, default=3, help="random shapes for the forward pass, and for decoding")
    parser.add_argument("--seed", type=int, default=random.randrange(2**31), help="repeats an earlier run's shapes")
    parser.add_argument("--turns", type=int, default=TURNS)
    parser.add_argument("--compile-only", action="store_true", help="fills the kernel cache for a run with this seed")
    parser.add_argument("--threads", type=int, default=8, help="that compile")
    options = parser.parse_args()
    print(f"{timing.describe_machine()}. Microseconds, with --seed {options.seed}\n", flush=True)
    torch.manual_seed(options.seed)
    every = tables(options.seed, options.draws)
    chosen = {title: [shape for shape in every[title] if options.only in shape.text()] for title in options.tables}
    race = Race(options)
    race.compile([shape for shapes in chosen.values() for shape in shapes])
    if options.compile_only:
        return
    if options.flash3:
        torch.ops.load_library(options.flash3)
    for title, shapes in chosen.items():
        print(race.table(title, shapes), end="\n\n", flush=True)
    if race.faults:
        raise SystemExit("\n".join(race.faults))


if __name__ == "__main__":
    main()
