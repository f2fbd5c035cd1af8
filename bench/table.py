"""Random calls of every operator, format and interface, each raced against its best peer. The worst come first."""

import argparse
import math
import random
import shutil
import statistics
from collections.abc import Iterator, Sequence

import torch

import cases
import peers
import timing
from cases import LAYER_KINDS, MATMUL_TYPES, OURS, Case, Result
from kachel._call import OPERATORS
from samples import CommandCase, OperatorCase

PEAK_OPERATIONS = 780e12  # a second, which an H100's tensor cores sustain in bf16
MOST_WEIGHTS = 2**27
EXPERT_FORMATS = ["bf16", "fp8", "int4", "mxfp4"]
INTERFACES = ["python", "nn", "c++"]


class Draw(random.Random):
    def size(self, least: int, most: int, multiple: int = 1) -> int:
        """Its logarithm is spread evenly."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))) / multiple) * multiple

    def layer(self, least: int = 1024, most_weights: int = MOST_WEIGHTS) -> tuple[int, int]:
        while True:
            n, k = self.size(least, 28672, 128), self.size(least, 28672, 128)
            if n * k <= most_weights:
                return n, k

    def product(self, batch: int, most_products: float) -> tuple[int, int, int]:
        """From squares to what is long and thin."""
        while True:
            m, n, k = (self.size(64, 65536, 8) for _ in range(3))
            if 2**26 <= batch * m * n * k <= most_products and batch * max(m * n, m * k, n * k) <= 2**26:
                return m, n, k


def operator_cases(name: str, draw: Draw, options: argparse.Namespace) -> Iterator[Case]:
    large, small = draw.getrandbits(31), draw.getrandbits(31)
    if options.cpu:
        yield OperatorCase(name, small, "cpu", large=False)
        return
    if "python" in options.interfaces:
        yield OperatorCase(name, large, "cuda", large=True)
        yield OperatorCase(name, small, "cuda", large=False)
    if "c++" in options.interfaces and options.command:
        yield CommandCase(name, large, options.command)


def layer_cases(kind: str, draw: Draw, interfaces: Sequence[str]) -> Iterator[Case]:
    decoding, prefill, any_size = ((draw.size(*m), *draw.layer()) for m in [(1, 128), (129, 4096), (1, 4096)])
    if "python" in interfaces:
        yield cases.LayerCase(kind, *decoding)
        yield cases.LayerCase(kind, *prefill)
    if "nn" in interfaces and LAYER_KINDS[kind].x_format is None:
        yield cases.ModuleCase(kind, *any_size)


def matmul_cases(type: str, draw: Draw) -> Iterator[Case]:
    for batch in (1, draw.size(2, 256)):
        layout = draw.choice(["rrr", "rcr", "crr", "ccr"])
        yield cases.MatmulCase(type, layout, *draw.product(batch, 2**37 / MATMUL_TYPES[type][1]), batch)


def experts_case(format: str, draw: Draw) -> Case:
    experts = draw.size(8, 128)
    return cases.ExpertsCase(format, experts, *draw.layer(512, 2 * MOST_WEIGHTS // experts), draw.size(1, 512))


def one_round(number: int, options: argparse.Namespace) -> Iterator[Case]:
    """Each subject has a stream of its own, so that a seed repeats its calls whatever else is chosen."""

    def draw(*subject: str) -> Draw:
        return Draw(f"{options.seed} {number} {subject}")

    for name in options.ops:
        yield from operator_cases(name, draw(name), options)
    if options.cpu:
        return
    for kind in options.kinds if "linear" in options.ops else []:
        yield from layer_cases(kind, draw("linear", kind), options.interfaces)
    for type in MATMUL_TYPES if "matmul" in options.ops and "python" in options.interfaces else []:
        yield from matmul_cases(type, draw("matmul", type))
    for format in EXPERT_FORMATS if "grouped_linear" in options.ops and "python" in options.interfaces else []:
        yield experts_case(format, draw("grouped_linear", format))


def list_of_calls(results: Sequence[Result], copy_rate: float) -> str:
    rows = []
    for result in results:
        speed, ours = result.speed(), result.microseconds[OURS]
        floor = 1e6 * max(result.bytes / copy_rate, result.operations / PEAK_OPERATIONS)
        against = ["", ""] if speed is None else [f"{speed:.2f}", result.best_peer()]
        rows.append([result.name, result.interface, *against, f"{floor / ours:.2f}", f"{ours:.1f}", result.text])
    head = ["Call", "Interface", "Over the best peer", "Peer", "Of the floor", "Microseconds", "Arguments"]
    return timing.markdown_table(head, rows)


def summary(results: Sequence[Result], seed: int) -> str:
    speeds: dict[str, list[float]] = {}
    for result in results:
        if speed := result.speed():
            speeds.setdefault(result.interface, []).append(speed)
    rows = [
        [interface, len(each), f"{statistics.geometric_mean(each):.2f}", f"{min(each):.2f}", sum(x < 0.9 for x in each)]
        for interface, each in sorted(speeds.items())
    ]
    return timing.markdown_table([f"Over the best peer, seed {seed}", "Calls", "Mean", "Worst", "Under 0.9"], rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument("--kinds", nargs="+", choices=LAYER_KINDS, default=list(LAYER_KINDS), help="of linear's weight")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--command", default=shutil.which("kachel"), help="the kachel command, which calls from C++")
    parser.add_argument("--samples", type=int, default=1, help="rounds, each with a small and a large call of all")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="repeats an earlier run's calls")
    parser.add_argument("--compile-only", action="store_true", help="fills the kernel cache for a run with this seed")
    parser.add_argument("--cpu", action="store_true", help="checks this script on the simulator, with small calls")
    options = parser.parse_args()
    if options.samples < 1:
        parser.error(f"--samples is {options.samples}: use 1 or more")
    return options


def main() -> None:
    options = parse_arguments()
    machine = "The simulator, whose times mean nothing" if options.cpu else timing.describe_machine()
    drawn = (case for number in range(options.samples) for case in one_round(number, options))
    if options.compile_only:
        print(f"The kernels of {sum(1 for _ in cases.compiled(drawn))} calls are in the cache. --seed {options.seed}")
        return
    copy_rate = math.inf if options.cpu else peers.copy_bytes_a_second()
    print(f"{machine}. A copy moves {copy_rate / 1e12:.2f} TB/s. --seed {options.seed}\n", flush=True)
    faults: list[str] = []
    with torch.no_grad():
        results = list(cases.race(drawn, faults, 1 if options.cpu else timing.TURNS))
    results.sort(key=lambda result: result.speed() or math.inf)
    print(list_of_calls(results, copy_rate), summary(results, options.seed), sep="\n\n")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
