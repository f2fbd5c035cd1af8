"""Times a layer of experts, from the router's logits to the combined result, beside vLLM's Marlin and PyTorch."""

import argparse
import functools
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

import kachel
import peers
import timing
import vllm_kernels

TOKENS = [1, 16, 256, 4096]
ROUTINGS = 8
# Each is a format, its group size, and the format of x.
KINDS = {
    "int4": ("int4", None, None),
    "mxfp4": ("mxfp4", None, None),
    "block fp8": ("fp8", (128, 128), None),
    "block fp8, x in fp8": ("fp8", (128, 128), "fp8"),
    "bf16": ("bf16", None, None),
}
ALLOWED_ERROR = 1e-2


@dataclass(frozen=True)
class Mixture:
    name: str
    experts: int
    slots: int
    width: int
    hidden: int

    def plain_weights(self) -> list[Any]:
        shapes = [(2 * self.hidden, self.width), (self.width, self.hidden)]
        return [timing.random_bf16(self.experts, n, k, scale=k**-0.5) for n, k in shapes]

    def logits(self, tokens: int, skewed: bool) -> Any:
        """With skewed routing, every token has the first expert among its own, and few have the last ones."""
        logits = timing.random_bf16(tokens, self.experts)
        return logits + 8 / torch.arange(1, self.experts + 1).to(logits) if skewed else logits


MODELS = [Mixture("Qwen3-30B-A3B", 128, 8, 2048, 768), Mixture("Mixtral", 8, 2, 4096, 14336)]


def random_mixture(draw: random.Random) -> Mixture:
    experts, slots = draw.choice([(16, 2), (32, 4), (64, 6), (160, 8), (256, 8)])
    width, hidden = 128 * draw.randint(12, 40), 128 * draw.randint(4, max(640 // experts, 6))
    return Mixture(f"{slots} of {experts}; {width}, {hidden}", experts, slots, width, hidden)


class Layer:
    """Two copies of the weights take turns, each under several routings, so that the L2 holds none."""

    def __init__(self, mixture: Mixture, plain: list[Any], kind: str) -> None:
        format, group_size, self._x_format = KINDS[kind]
        pack = functools.partial(kachel.pack, format=format, group_size=group_size)
        self.copies = [(pack(plain[0], gated=True), pack(plain[1])) for _ in range(2)]
        self._slots = mixture.slots

    def __call__(self, x: Any, logits: Any, weights: Any, config: Any = None) -> Any:
        factors, ids = kachel.topk_softmax(logits, self._slots)
        x = kachel.quantize(x, self._x_format, 128) if self._x_format else x
        return kachel.moe(x, weights[0], weights[1], ids, factors, config=config)

    def check(self, x: Any, logits: Any, unpacked: list[Any]) -> None:
        result = self(x, logits, self.copies[0]).float()
        factors, ids = kachel.topk_softmax(logits, self._slots)
        error = timing.relative_error(result, peers.moe(x, unpacked[0], unpacked[1], ids, factors, "swiglu").float())
        if not error < ALLOWED_ERROR * (6 if self._x_format else 1):
            raise SystemExit(f"moe has a relative error of {error:.2e} at {len(x)} tokens")


def in_pytorch(slots: int, x: Any, logits: Any, weights: Any) -> Any:
    factors, ids = logits.softmax(-1, dtype=torch.float32).topk(slots)
    return peers.moe(x, weights[0], weights[1], ids.int(), factors, "swiglu")


def timer(layer: Callable[[Any, Any, Any], Any], copies: list[Any], x: Any, logits: list[Any]) -> Callable[[], float]:
    turns = [(each, copies[i % len(copies)]) for i, each in enumerate(logits)]
    return timing.Walk(lambda turn: layer(x, *turn), turns, len(turns)).microseconds


def rows_of(mixture: Mixture, kinds: list[str], counts: list[int], turns: int) -> Iterator[list[str]]:
    """Kachel's int4 also meets skewed routing."""
    plain = mixture.plain_weights()
    layers: dict[str, Any] = {kind: Layer(mixture, plain, kind) for kind in kinds}
    xs = [timing.random_bf16(count, mixture.width) for count in counts]
    with ThreadPoolExecutor() as pool:
        calls = [(layer, x, mixture.logits(len(x), False)) for layer in layers.values() for x in xs]
        list(pool.map(lambda call: call[0](*call[1:], call[0].copies[0]), calls))
    for layer in layers.values():
        unpacked = [w.unpack().bfloat16() for w in layer.copies[0]]
        for x in xs:
            layer.check(x, mixture.logits(len(x), False), unpacked)
    entrants = {(kind, False): (layer, layer.copies) for kind, layer in layers.items()}
    entrants["PyTorch bf16", False] = functools.partial(in_pytorch, mixture.slots), [plain]
    if marlin := vllm_kernels.marlin_mixture(mixture.experts, mixture.slots, mixture.width, mixture.hidden):
        entrants["Marlin int4", False] = marlin
    entrants |= {(name, True): each for (name, _), each in entrants.items() if name.endswith("int4")}
    columns = []
    for x in xs:
        logits = {skewed: [mixture.logits(len(x), skewed) for _ in range(ROUTINGS)] for skewed in (False, True)}
        columns.append(timing.race({key: timer(*each, x, logits[key[1]]) for key, each in entrants.items()}, turns))
    for key in entrants:
        name, skewed = key
        label = f"{mixture.name}, {name}{', skewed' if skewed else ''}"
        yield [label if name in KINDS else f"*{label}*", *(cell(times, key) for times in columns)]


def cell(times: dict[tuple[str, bool], float], key: tuple[str, bool]) -> str:
    marlin = times.get(("Marlin int4", key[1]))
    return f"{times[key]:.1f}" + (f" ({marlin / times[key]:.2f})" if marlin and key[0] == "int4" else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="for the first model")
    parser.add_argument("--random", type=int, default=3, help="how many layers and sizes to draw at random")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--turns", type=int, default=timing.TURNS)
    options = parser.parse_args()
    print(f"{timing.describe_machine()}. --seed {options.seed}", end="\n\n", flush=True)
    rows = [
        *rows_of(MODELS[0], options.kinds, TOKENS, options.turns),
        *rows_of(MODELS[1], ["int4"], TOKENS, options.turns),
    ]
    print(timing.markdown_table(["Microseconds, by tokens", *TOKENS], rows), end="\n\n", flush=True)
    draw = random.Random(options.seed)
    counts = [draw.randint(*limits) for limits in [(2, 8), (9, 100), (101, 800), (801, 5000)]]
    rows = [
        row for _ in range(options.random) for row in rows_of(random_mixture(draw), ["int4"], counts, options.turns)
    ]
    print(timing.markdown_table(["Drawn at random, by tokens", *counts], [row for row in rows if "*" not in row[0]]))


if __name__ == "__main__":
    main()
