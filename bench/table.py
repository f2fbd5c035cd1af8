"""Every operator in the table on random large calls: its time, its share of the floor, and its speed over PyTorch's."""

import argparse
import math
import random
import statistics
import sys
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import kachel
import peers
import timing
from kachel._call import OPERATORS, call
from kachel._native import WeightInfo

PEAK_OPERATIONS = 780e12  # a second, which an H100's tensor cores sustain in bf16
COPY_CALLS = 4
Arguments = dict[str, Any]


class Sample:
    """One call of an operator. Its weight is kept in bf16, which is how PyTorch takes it."""

    def __init__(self, name: str, seed: int, device: str) -> None:
        self.name, self.operator = name, OPERATORS[name]
        names = [each.name for each in self.operator.parameters if each.role != "result"]
        drawn = self.operator.sample(seed, torch.empty(1, device=device), large=device != "cpu")
        self._arguments = dict(zip(names, drawn, strict=True))
        self._weights = {
            key: torch.randn(info.shape, dtype=torch.bfloat16, device=device).div_(8)
            for key, info in self._arguments.items()
            if isinstance(info, WeightInfo)
        }

    def ours(self) -> Arguments:
        """Gives the arguments in memory of their own."""
        arguments: Arguments = tree_map_only(torch.Tensor, torch.clone, self._arguments)
        for key, values in self._weights.items():
            arguments[key] = kachel.pack(values, arguments[key].format.name, gated=arguments[key].gated)
        return arguments

    def theirs(self) -> Arguments:
        return peers.adapted(tree_map_only(torch.Tensor, torch.clone, self._arguments | self._weights))

    def run(self, arguments: Arguments) -> Any:
        return call(self.name, *arguments.values())

    def check(self) -> tuple[float, float, str]:
        """Compiles the call. Returns its operations, its bytes, and its first wrong element or an empty string."""
        arguments = self.ours()
        updated = {
            each.name: arguments[each.name].clone() for each in self.operator.parameters if each.role == "updated"
        }
        returned = self.run(arguments | updated)
        results = tree_leaves(updated or returned)
        values = tuple(arguments.values())
        return *self.operator.work(values), self.operator.find_fault(values, results)

    def text(self) -> str:
        shown = {key: value for key, value in self._arguments.items() if value is not None and value is not False}
        return ", ".join(f"{key} {text_of(value)}" for key, value in shown.items() if not isinstance(value, float))


def text_of(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        order = "" if value.is_contiguous() else " transposed"
        return f"{str(value.dtype).removeprefix('torch.')} {'x'.join(map(str, value.shape))}{order}"
    if isinstance(value, WeightInfo):
        return f"{value.format.name} {'x'.join(map(str, value.shape))}"
    if isinstance(value, dict):
        return " and ".join(map(text_of, value.values()))
    return f"{len(value)} like {text_of(value[0])}" if isinstance(value, list) else str(value)


def bytes_of(argument: Any) -> int:
    memory = argument._packed.memory_as_tensor() if isinstance(argument, kachel.PackedWeight) else argument
    return int(memory.nbytes) if isinstance(memory, torch.Tensor) else 0


def timer(run: Callable[[Any], Any], make_copy: Callable[[], Any], device: str) -> Callable[[], float]:
    """Gives what takes the microseconds of one call."""
    copies = [make_copy()]
    if device == "cpu":
        return lambda: 1e6 * timeit.timeit(lambda: run(copies[0]), number=1)
    size = sum(map(bytes_of, tree_leaves(copies[0])))
    copies += [make_copy() for _ in range(timing.copy_count(size) - 1)]
    return timing.Walk(run, copies, len(copies)).microseconds


def peer_of(sample: Sample) -> Callable[[Arguments], Any] | None:
    peer = peers.PEERS.get(sample.name)
    if peer is None:
        return None
    try:
        peer(**sample.theirs())
    except peers.NoPeerError:
        return None
    except (RuntimeError, KeyError) as error:
        print(f"PyTorch's {sample.name} fails on {sample.text()}: {str(error).splitlines()[0]}", file=sys.stderr)
        return None
    return lambda arguments: peer(**arguments)


@dataclass
class Row:
    name: str
    text: str
    microseconds: float
    share: float
    ratio: float | None

    def cells(self) -> list[str]:
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}"
        return [self.name, ratio, f"{self.share:.2f}", f"{self.microseconds:.1f}", self.text]


def measure(sample: Sample, floor_seconds: float, device: str) -> Row:
    entrants = {"Kachel": timer(sample.run, sample.ours, device)}
    if peer := peer_of(sample):
        entrants["PyTorch"] = timer(peer, sample.theirs, device)
    times = timing.race(entrants, turns=1 if device == "cpu" else timing.TURNS)
    ours = times["Kachel"]
    return Row(sample.name, sample.text(), ours, 1e6 * floor_seconds / ours, times["PyTorch"] / ours if peer else None)


def copy_bytes_a_second(device: str) -> float:
    x = torch.randn(timing.FEWEST_BYTES // 2 if device != "cpu" else 2**16, dtype=torch.bfloat16, device=device)
    if device == "cpu":
        return float(2e6 * x.nbytes / timer(torch.clone, lambda: x, device)())
    times = timing.race({key: walk.microseconds for key, walk in peers.device_copies(x, COPY_CALLS).items()})
    return float(2e6 * x.nbytes / min(times.values()))


def summary(rows: Sequence[Row]) -> str:
    ratios = [row.ratio for row in rows if row.ratio is not None]
    share = f"The geometric mean is {statistics.geometric_mean(max(row.share, 1e-9) for row in rows):.2f} of the floor"
    return share + (f", and {statistics.geometric_mean(ratios):.2f} of PyTorch's speed." if ratios else ".")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument("--samples", type=int, default=2, help="calls of each operator")
    parser.add_argument("--seed", type=int, default=random.randrange(2**31), help="repeats an earlier run's calls")
    parser.add_argument("--cpu", action="store_true", help="checks this script on the simulator, with small calls")
    options = parser.parse_args()
    if options.samples < 1:
        parser.error(f"--samples is {options.samples}: use 1 or more")
    device = "cpu" if options.cpu else "cuda"
    machine = "The simulator, whose times mean nothing" if options.cpu else timing.describe_machine()
    copy_rate = copy_bytes_a_second(device)
    print(f"{machine}. A copy moves {copy_rate / 1e12:.2f} TB/s. --seed {options.seed}\n", flush=True)
    torch.manual_seed(options.seed)

    rows, faults = [], []
    # A round holds one sample of each operator, which bounds the memory. Its kernels compile in parallel.
    for number in range(options.samples):
        with ThreadPoolExecutor(len(options.ops)) as pool:
            seeds = {name: random.Random(f"{options.seed} {name} {number}").getrandbits(63) for name in options.ops}
            samples = (Sample(name, seed, device) for name, seed in seeds.items())
            checks = [(sample, pool.submit(sample.check)) for sample in samples]
        for sample, check in checks:
            operations, moved, fault = check.result()
            if fault:
                faults.append(f"{sample.name} is wrong on {sample.text()}: {fault}")
                continue
            rows.append(measure(sample, max(moved / copy_rate, operations / PEAK_OPERATIONS), device))
            torch.cuda.empty_cache()  # Each graph had a pool of its own.

    rows.sort(key=lambda row: (math.inf if row.ratio is None else row.ratio, row.share))
    head = ["Operator", "Over PyTorch", "Of the floor", "Microseconds", "Call"]
    if rows:
        print(timing.markdown_table(head, (row.cells() for row in rows)), summary(rows), sep="\n\n")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
