"""Tokens a second of transformers' models with random weights, after convert and fuse, beside other kernels."""

import argparse
import copy
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import kachel
import model_peers
import random_models
import timing
from kachel.nn._fused._decoder import Batch, Decoder
from kachel.nn._fused._generate import likeliest

Timer = Callable[[], float]  # It gives tokens a second.
PROMPT = "Prompt"
STEPS = 32
# Two right models round differently, and the difference grows from layer to layer. The key is the format of x.
ALLOWED_ERROR = {None: 0.1, "int8": 0.2}


@dataclass(frozen=True)
class Sizes:
    batches: list[int]
    context: int
    prompt: int


def rate(tokens: int, work: Callable[[], Any]) -> float:
    """By the host's clock, until the work's result is there."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    begin = time.perf_counter()
    work().flatten()[0].item()
    return tokens / (time.perf_counter() - begin)


def random_tokens(model: Any, batch: int, length: int) -> Any:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def generating(model: Any, batch: int, prompt: int, new: int, counts_prompt: bool = False) -> Timer:
    tokens = random_tokens(model, batch, prompt)
    call = functools.partial(model.generate, tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=new)
    return functools.partial(rate, batch * (prompt if counts_prompt else new), call)


def new_batch(decoder: Decoder, batch: int, length: int, steps: int) -> Batch:
    return Batch(decoder, torch.ones(batch, length, dtype=torch.bool), torch.arange(length).expand(batch, -1), steps)


def stepping(model: Any, batch: int, context: int, steps: int) -> float:
    """The graph that `generate` replays, with the likeliest tokens fed back. The mean step has that context."""
    sequences = new_batch(Decoder(model), batch, context - steps // 2 - 2, steps + 2)
    for pair in sequences.cache.layers:
        for each in pair:
            each.normal_()
    first = random_tokens(model, batch, 1)[:, 0]

    def decode(count: int, tokens: Any = first) -> Any:
        for _ in range(count):
            tokens = likeliest(sequences.step(tokens))
        return tokens

    decode(2)  # The second step is captured.
    speed = rate(batch * steps, functools.partial(decode, steps))
    sequences.close()
    return speed


def prefilling(model: Any, length: int) -> Timer:
    sequences, tokens = new_batch(Decoder(model), 1, length, 0), random_tokens(model, 1, length)
    return functools.partial(rate, length, functools.partial(sequences.prefill, tokens))


def replaying(forward: Callable[[], Any], tokens: int) -> Timer:
    walk = timing.Walk(lambda _: forward().argmax(-1), [None], 1)
    return lambda: tokens * 1e6 / walk.microseconds()


def check(name: str, logits: Any, twin: Any, tokens: Any, allowed: float) -> None:
    expected = twin(tokens, logits_to_keep=logits.shape[1], use_cache=False).logits
    error = timing.relative_error(logits.float(), expected.float())
    print(f"{name}, {tuple(tokens.shape)} tokens: the logits differ from transformers' by {error:.3f}", flush=True)
    if not error < allowed:
        raise SystemExit(f"That is over {allowed}")


def fused(dense: Any, activations: str | None, prompts: list[tuple[int, int]]) -> tuple[Any, Any]:
    """Gives an int4 model that has been checked on prompts of those shapes, and its twin in bf16."""
    model, twin = random_models.converted(dense, "int4", activations)
    kachel.nn.fuse(model, progress=False)
    for shape in prompts:
        tokens, options = random_tokens(model, *shape), {"return_dict_in_generate": True, "output_logits": True}
        result = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3, **options)
        logits, name = torch.stack(result.logits, 1), f"int4 x {activations or 'bf16'}"
        check(name, logits, twin, result.sequences[:, :-1], ALLOWED_ERROR[activations])
    return model, twin


def with_packed_head(model: Any, format: str) -> Any:
    """It shares all else with the model."""
    other = copy.copy(model)
    other._modules = model._modules | {"lm_head": kachel.nn.Linear(kachel.pack(model.lm_head.weight, format))}
    return other


def our_timers(dense: Any, sizes: Sizes) -> tuple[dict[tuple[str, object], Timer], Any]:
    """By row and column. `generate` starts with half the context, and then makes as many tokens as that is long."""
    model, twin = fused(dense, None, [(1, sizes.prompt), *((batch, sizes.context // 2) for batch in sizes.batches)])
    narrow, _ = fused(dense, "int8", [(1, sizes.prompt)])
    variants = {"int4": model} | {
        f"int4, head packed in {each}": with_packed_head(model, each) for each in ("bf16", "int4")
    }
    steps = min(STEPS, sizes.context // 2)
    timers: dict[tuple[str, object], Timer] = {}
    for batch in sizes.batches:
        timers["int4, `generate`", batch] = generating(model, batch, sizes.context // 2, sizes.context)
        for name, each in variants.items():
            timers[name, batch] = functools.partial(stepping, each, batch, sizes.context, steps)
    timers["int4, `generate`", PROMPT] = generating(model, 1, sizes.prompt, 1, counts_prompt=True)
    timers["int4", PROMPT] = prefilling(model, sizes.prompt)
    timers["int4 x int8", PROMPT] = prefilling(narrow, sizes.prompt)
    return timers, twin


def peers_timers(twin: Any, sizes: Sizes) -> dict[tuple[str, object], Timer]:
    """Only the baseline holds the twin's values, so only it is checked. The others differ in their products alone."""
    timers: dict[tuple[str, object], Timer] = {}
    for name, (peer, decodes, prefills) in model_peers.peers_of(twin).items():
        for batch in sizes.batches if decodes else []:
            timers[f"*{name}*", batch] = replaying(peer.forward(random_tokens(twin, batch, 1), sizes.context), batch)
        if prefills:
            tokens = random_tokens(twin, 1, sizes.prompt)
            forward = peer.forward(tokens, sizes.prompt)
            if name == model_peers.BASELINE:
                check(name, forward()[:, None], twin, tokens, ALLOWED_ERROR[None])
            timers[f"*{name}*", PROMPT] = replaying(forward, sizes.prompt)
    return timers


def table(shape: str, timers: dict[tuple[str, object], Timer], sizes: Sizes, turns: int) -> str:
    columns = [*sizes.batches, PROMPT]
    speeds: dict[tuple[str, object], float] = {}
    for column in columns:
        speeds |= timing.race({key: timer for key, timer in timers.items() if key[1] == column}, turns)
    rows = [
        [name, *(f"{speeds[name, column]:.0f}" if (name, column) in speeds else "" for column in columns)]
        for name in dict.fromkeys(name for name, _ in timers)
    ]
    head = [f"{shape}, tokens a second", *(f"Batch {each}" for each in sizes.batches), f"{PROMPT} of {sizes.prompt}"]
    return timing.markdown_table(head, rows)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=random_models.SHAPES, default="Llama-3-8B")
    parser.add_argument("--batches", type=positive, nargs="+", default=[1, 16])
    parser.add_argument("--context", type=positive, default=512, help="cached positions (default: %(default)s)")
    parser.add_argument("--prompt", type=positive, default=2048, help="for the last column (default: %(default)s)")
    parser.add_argument("--turns", type=positive, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--cpu", action="store_true", help="checks the script on the simulator, with a tiny shape")
    options = parser.parse_args()
    if options.cpu and not options.shape.startswith("tiny"):
        parser.error("--cpu needs --shape tiny or tiny-experts: the simulator is too slow for another")
    if options.context < 4:
        parser.error(f"--context is {options.context}: use 4 or more")
    print("The simulator, whose speed means nothing" if options.cpu else timing.describe_machine(), end="\n\n")
    sizes = Sizes(options.batches, options.context, options.prompt)
    torch.manual_seed(0)
    with torch.no_grad():
        timers, twin = our_timers(random_models.with_one_layer(options.shape, "cpu" if options.cpu else "cuda"), sizes)
        if not (options.no_peers or options.cpu):
            timers |= peers_timers(twin, sizes)
        print("\n" + table(options.shape, timers, sizes, options.turns))


if __name__ == "__main__":
    main()
