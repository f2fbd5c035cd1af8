"""Tokens a second of a decoder in the shape of Llama 3 8B, with random weights: bf16 against Kachel's int4.

A step is one replay of a CUDA graph: it takes a token, attends to a full window of cached positions, and feeds the
likeliest token back. All entrants run the same PyTorch code around their linear layers, and keep the head in bf16.
"""

import argparse
import copy
import dataclasses
import functools
import sys
import time
from typing import Any

import torch
from torch.nn import functional

import kachel
import timing

BASELINE = "bf16"
# The entrants hold the same values, but round differently, and the difference grows from layer to layer.
ALLOWED_ERROR = 0.1


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads


SHAPES = {"llama3-8b": Shape(32, 4096, 14336, 32, 8, 128256), "tiny": Shape(2, 128, 256, 4, 2, 100)}


def dense(k: int, n: int) -> Any:
    return torch.nn.Linear(k, n, bias=False, dtype=torch.bfloat16)


class Gate(torch.nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_and_up = dense(shape.width, 2 * shape.hidden)

    def forward(self, x: Any) -> Any:
        gate, up = self.gate_and_up(x).chunk(2, dim=-1)
        return functional.silu(gate) * up


class Block(torch.nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.norms = torch.nn.ModuleList(torch.nn.RMSNorm(shape.width, 1e-5, dtype=torch.bfloat16) for _ in range(2))
        self.qkv = dense(shape.width, (shape.heads + 2 * shape.kv_heads) * shape.head_size)
        self.out = dense(shape.width, shape.width)
        self.gate = Gate(shape)
        self.down = dense(shape.hidden, shape.width)

    def forward(self, x: Any, cache: Any, slot: Any, cos: Any, signed_sin: Any) -> Any:
        heads, kv_heads, size = self.shape.heads, self.shape.kv_heads, self.shape.head_size
        qk, v = self.qkv(self.norms[0](x)).unflatten(-1, (-1, size)).split([heads + kv_heads, kv_heads], dim=1)
        halves = qk.unflatten(-1, (2, -1))
        q, k = torch.addcmul(halves * cos, halves.flip(-2), signed_sin).flatten(-2).split([heads, kv_heads], dim=1)
        keys, values = cache
        keys.index_copy_(2, slot, k.unsqueeze(2))
        values.index_copy_(2, slot, v.unsqueeze(2))
        # The heads that share their keys go as the queries of one.
        attended = functional.scaled_dot_product_attention(q.unflatten(1, (kv_heads, -1)), keys, values)
        x = x + self.out(attended.flatten(1))
        return x + self.down(self.gate(self.norms[1](x)))


class Decoder(torch.nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = torch.nn.Embedding(shape.vocabulary, shape.width, dtype=torch.bfloat16)
        self.blocks = torch.nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = torch.nn.RMSNorm(shape.width, 1e-5, dtype=torch.bfloat16)
        self.head = dense(shape.width, shape.vocabulary)
        self.frequencies = 500000 ** -(torch.arange(0, shape.head_size, 2) / shape.head_size)
        self.signs = torch.tensor([[-1.0], [1.0]])

    def forward(self, tokens: Any, position: Any, caches: Any) -> Any:
        angles, slot = position * self.frequencies, position % caches.shape[-2]
        cos, signed_sin = angles.cos().bfloat16(), (angles.sin() * self.signs).bfloat16()
        x = self.embedding(tokens)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, cache, slot, cos, signed_sin)
        return self.head(self.norm(x))


def entrants(shape: Shape) -> dict[str, Any]:
    baseline = Decoder(shape)
    converted, fused = (kachel.nn.convert(copy.deepcopy(baseline), "int4", skip=["head"]) for _ in range(2))
    for plain, block in zip(baseline.blocks, fused.blocks, strict=True):
        weight = kachel.pack(plain.gate.gate_and_up.weight, "int4", gated=True)
        block.gate = kachel.nn.Linear(weight, activation="swiglu")
    for name, layer in converted.named_modules():
        if isinstance(layer, kachel.nn.Linear):
            baseline.get_submodule(name).weight.copy_(layer.weight.unpack())
    return {BASELINE: baseline, "int4": converted, "int4, fused gate": fused}


class Decoding:
    """One batch's tokens and cache. On a GPU a step is a graph's replay."""

    def __init__(self, model: Any, batch: int, context: int) -> None:
        shape = model.shape
        self._model = model
        self._tokens, self._position = torch.zeros(batch, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
        self._caches = torch.zeros(
            shape.layers, 2, batch, shape.kv_heads, context, shape.head_size, dtype=torch.bfloat16
        )
        self._logits: Any = None
        self._step = self._captured() if self._tokens.is_cuda else self._decode

    def _decode(self) -> None:
        self._logits = self._model(self._tokens, self._position, self._caches)
        self._tokens.copy_(self._logits.argmax(-1))
        self._position += 1

    def _captured(self) -> Any:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._decode()  # cuBLAS cannot set itself up during a capture
        with torch.cuda.graph(graph, stream=stream):
            self._decode()
        return graph.replay

    def first_logits(self) -> Any:
        """From a state that is the same for every entrant."""
        torch.manual_seed(0)
        self._caches.normal_()
        self._tokens.random_(self._model.shape.vocabulary)
        self._position.fill_(self._caches.shape[-2])
        self._step()
        return self._logits.float()

    def tokens_a_second(self, steps: int) -> float:
        self._tokens.tolist()  # waits for the device
        begin = time.perf_counter()
        for _ in range(steps):
            self._step()
        return len(self._tokens.tolist()) * steps / (time.perf_counter() - begin)


def race(models: dict[str, Any], batch: int, context: int, steps: int) -> list[str]:
    decodings = {name: Decoding(model, batch, context) for name, model in models.items()}
    logits = {name: decoding.first_logits() for name, decoding in decodings.items()}
    errors = {name: timing.relative_error(each, logits[BASELINE]) for name, each in logits.items()}
    for name, error in errors.items():
        if not error < ALLOWED_ERROR:
            sys.exit(f"{name} at batch {batch}: its logits differ from {BASELINE}'s by {error:.3g}")
    speeds = timing.race({name: functools.partial(each.tokens_a_second, steps) for name, each in decodings.items()})
    cells = [f"{speed:.0f} ({speed / speeds[BASELINE]:.2f} x)" for speed in speeds.values()]
    return [str(batch), *cells, f"{max(errors.values()):.1e}"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama3-8b")
    parser.add_argument("--batches", type=positive, nargs="+", default=[1, 16])
    parser.add_argument("--context", type=positive, default=512, help="cached positions (default: %(default)s)")
    parser.add_argument("--steps", type=positive, default=32, help="in each timed turn (default: %(default)s)")
    parser.add_argument("--cpu", action="store_true", help="checks the script on the simulator, with --shape tiny")
    arguments = parser.parse_args()
    if arguments.cpu and arguments.shape != "tiny":
        parser.error("--cpu needs --shape tiny: the simulator is too slow for another")
    print("The simulator, whose speed means nothing" if arguments.cpu else timing.describe_machine(), end="\n\n")
    torch.manual_seed(0)
    with torch.no_grad(), torch.device("cpu" if arguments.cpu else "cuda"):
        models = entrants(SHAPES[arguments.shape])
        rows = [race(models, batch, arguments.context, arguments.steps) for batch in arguments.batches]
    head = f"Tokens a second, {arguments.shape}, {arguments.context} cached positions, by batch"
    print(timing.markdown_table([head, *models, "difference of the logits"], rows))


if __name__ == "__main__":
    main()
