"""The speed-up of kachel.linear over cuBLAS bf16 (torch.nn.functional.linear), on Llama 3's layers."""

import argparse
import json
import math
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import timing
import vllm_kernels
from entrants import BASELINE, KINDS, Entrant, cublas, humming
from floor import Floor

# By the ending of a row's name. The default plan overlaps its launches.
OVERLAPS = {"": True, ", no overlap": False}
MOST_RANDOM_WEIGHTS = 2**27
# All the entrants' values in float32 would not fit beside their copies. An odd step meets every place in a tile.
CHECKED_COLUMNS = slice(None, None, 5)


@dataclass
class Measurement:
    n: int
    k: int
    m: int
    microseconds: dict[str, float]


def parse_layer(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="a format, and the activations")
    parser.add_argument("--overlap-only", action="store_true", help="leave out the launches without overlap")
    parser.add_argument("--humming", action="store_true", help="add Humming as a peer (pip install humming-kernels)")
    parser.add_argument("--floor", type=Path, metavar="LIBRARY", help="add the floor, by libkachel_read_once.so")
    parser.add_argument("--layers", nargs="+", type=parse_layer, default=timing.LAYERS, metavar="NxK")
    parser.add_argument("-m", "--m", nargs="+", type=int, default=timing.BATCH_SIZES, help="rows of x")
    parser.add_argument(
        "--random", type=int, metavar="COUNT", help="draw so many layers, each with sizes of M of its own"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="repeats a draw")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every time there, too")
    return parser.parse_args()


def overlaps_of(arguments: argparse.Namespace) -> dict[str, bool]:
    return {"": True} if arguments.overlap_only else OVERLAPS


def entrants_for(weight: Any, arguments: argparse.Namespace) -> dict[str, Entrant]:
    plans = {ending: None if on else {"unstable.overlap": False} for ending, on in overlaps_of(arguments).items()}
    entrants = with_checked_values({BASELINE: cublas(weight)})
    for kind in arguments.kinds:
        own = KINDS[kind].entrants(weight, {kind + ending: config for ending, config in plans.items()})
        own |= dict(KINDS[kind].peers(weight)) | vllm_kernels.entrants(kind, weight)
        if arguments.humming and (weight_config := KINDS[kind].in_humming):
            own[f"Humming {kind}"] = humming(weight, weight_config)
        entrants |= with_checked_values(own)
    return entrants


def with_checked_values(entrants: dict[str, Entrant]) -> dict[str, Entrant]:
    return {name: replace(each, values=each.values[CHECKED_COLUMNS].clone()) for name, each in entrants.items()}


def compile_kernels(entrants: list[Entrant], inputs: list[Any]) -> None:
    def call(entrant: Entrant, x: Any) -> None:
        entrant.prepare(x)[0](entrant.copies[0])

    with ThreadPoolExecutor() as pool:
        for job in [pool.submit(call, entrant, x) for x in inputs for entrant in entrants]:
            job.result()


def checked_walk(name: str, entrant: Entrant, x: Any, fewest_calls: int) -> timing.Walk:
    call, x_values = entrant.prepare(x)
    walk = timing.Walk(call, entrant.copies, fewest_calls)
    error = timing.relative_error(walk.result()[:, CHECKED_COLUMNS], x_values @ entrant.values.T)
    if not error < entrant.allowed_error:
        sizes = (*walk.result().shape, x.shape[1])
        raise SystemExit(f"{name} is wrong at (M, N, K) = {sizes}: error {error:.1e}")
    return walk


def measure(entrants: dict[str, Entrant], floors: dict[str, timing.Walk], n: int, x: Any) -> Measurement:
    m, k = x.shape
    torch.cuda.empty_cache()  # Each graph of the last size had a pool of its own.
    walks = {name: checked_walk(name, each, x, calls_of(entrants)) for name, each in entrants.items() if each.takes(m)}
    return Measurement(n, k, m, timing.race({name: walk.microseconds for name, walk in (walks | floors).items()}))


def calls_of(entrants: dict[str, Entrant]) -> int:
    """A replay's start costs a few microseconds, which every entrant should share among as many calls."""
    return max(len(entrant.copies) for entrant in entrants.values())


def measure_layer(n: int, k: int, sizes: list[int], arguments: argparse.Namespace) -> list[Measurement]:
    entrants = entrants_for(timing.random_bf16(n, k, scale=k**-0.5), arguments)
    inputs = [timing.random_bf16(m, k) for m in sizes]
    compile_kernels([entrants[kind] for kind in arguments.kinds], inputs)
    floor = Floor(arguments.floor, n, k) if arguments.floor else None
    floors = floor.checked_walks(overlaps_of(arguments), calls_of(entrants)) if floor else {}
    results = [measure(entrants, floors, n, x) for x in inputs]
    rows = [[name, *(cell(result.microseconds.get(name), 1) for result in results)] for name in entrants | floors]
    print(timing.markdown_table([f"{n} x {k}, microseconds", *column_heads(sizes)], rows), end="\n\n", flush=True)
    return results


def cell(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def column_heads(batch_sizes: list[int]) -> list[str]:
    return [f"M={m}" for m in batch_sizes]


def mean_speed_up(results: list[Measurement], name: str, m: int) -> float | None:
    times = [result.microseconds for result in results if result.m == m]
    return statistics.geometric_mean(each[BASELINE] / each[name] for each in times) if name in times[0] else None


def random_layers(count: int, seed: int) -> list[tuple[int, int, list[int]]]:
    """Each has N, K and its sizes of M. Logarithms are spread evenly, over what models have and servers send."""
    draw = random.Random(seed)

    def size(least: int, most: int, multiple: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))) / multiple) * multiple

    layers: list[tuple[int, int, list[int]]] = []
    while len(layers) < count:
        n, k = size(2048, 28672, 128), size(2048, 28672, 128)
        if n * k <= MOST_RANDOM_WEIGHTS:
            layers.append((n, k, sorted(size(128, 2900, 1) for _ in range(6))))
    return layers


def report_random(arguments: argparse.Namespace) -> None:
    layers = random_layers(arguments.random, arguments.seed)
    results = [result for layer in layers for result in measure_layer(*layer, arguments)]
    rows = []
    for kind in arguments.kinds:
        cases = sorted(
            (each.microseconds[BASELINE] / each.microseconds[kind], each.m, each.n, each.k) for each in results
        )
        mean = statistics.geometric_mean(ratio for ratio, m, *_ in cases if m >= 400)
        worst = f"{cases[0][0]:.2f} at {cases[0][1:]}"
        rows.append([kind, f"{mean:.2f}", worst, f"{sum(case[0] < 0.95 for case in cases)} of {len(cases)}"])
    head = [f"Speed-up over {BASELINE}, seed {arguments.seed}", "Mean from M=400 up", "Worst (M, N, K)", "Under 0.95"]
    print(timing.markdown_table(head, rows))


def main() -> None:
    arguments = parse_arguments()
    machine = timing.describe_machine()
    print(machine, end="\n\n", flush=True)
    torch.manual_seed(0)
    if arguments.random:
        report_random(arguments)
        return
    results = [result for n, k in arguments.layers for result in measure_layer(n, k, arguments.m, arguments)]

    names = [name for name in max((result.microseconds for result in results), key=len) if name != BASELINE]
    means = {name: {m: mean_speed_up(results, name, m) for m in arguments.m} for name in names}
    rows = [[name, *(cell(by_m[m], 2) for m in arguments.m)] for name, by_m in means.items()]
    print(timing.markdown_table([f"Speed-up over {BASELINE}, geometric mean", *column_heads(arguments.m)], rows))
    if arguments.json:
        report = {"machine": machine, "measurements": [vars(result) for result in results], "speed_up": means}
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
