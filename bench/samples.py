"""Random calls of the operators, as their entries in the table draw them, and their races against PyTorch."""

import json
import subprocess
import sys
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import kachel
import peers
import timing
from cases import OURS, Case, Timer, WrongError
from kachel._call import OPERATORS, call
from kachel._native import WeightInfo

Arguments = dict[str, Any]


class Sample:
    """One call of an operator. Its weight is kept in bf16, which is how PyTorch takes it."""

    def __init__(self, name: str, seed: int, device: str, large: bool) -> None:
        self.name, self.operator = name, OPERATORS[name]
        names = [each.name for each in self.operator.parameters if each.role != "result"]
        drawn = self.operator.sample(seed, torch.empty(1, device=device), large=large)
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
            info = arguments[key]
            activations = "int8" if info.two_level else None
            arguments[key] = kachel.pack(values, info.format.name, gated=info.gated, activations=activations)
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
        results = [each for each in tree_leaves([updated, returned]) if each is not None]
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


def peer_of(sample: Sample) -> Callable[[Arguments], Any] | None:
    peer = peers.PEERS.get(sample.name)
    if peer is None:
        return None
    try:
        peer(**sample.theirs())
    except peers.NoPeerError:
        return None
    except (RuntimeError, LookupError) as error:
        print(f"PyTorch's {sample.name} fails on {sample.text()}: {str(error).splitlines()[0]}", file=sys.stderr)
        return None
    return lambda arguments: peer(**arguments)


class OperatorCase(Case):
    """A large call runs in a graph. A small one runs eagerly, since there the host's time is what a user waits for."""

    def __init__(self, name: str, seed: int, device: str, large: bool) -> None:
        self.name, self.interface = name, "Python" if large else "Python, eager"
        self._seed, self._device, self._large = seed, device, large
        self._fault = ""

    def compile(self) -> None:
        self._sample = Sample(self.name, self._seed, self._device, self._large)
        self.text = self._sample.text()
        self.operations, self.bytes, self._fault = self._sample.check()

    def timers(self) -> dict[str, Timer]:
        if self._fault:
            raise WrongError(self._fault)
        timers = {OURS: self._ours()}
        if peer := peer_of(self._sample):
            timers["PyTorch"] = self._timer(peer, self._sample.theirs)
        return timers

    def _ours(self) -> Timer:
        return self._timer(self._sample.run, self._sample.ours)

    def _timer(self, run: Callable[[Any], Any], make_copy: Callable[[], Any]) -> Timer:
        copies = [make_copy()]
        if self._device == "cpu":
            return lambda: 1e6 * timeit.timeit(lambda: run(copies[0]), number=1)
        if not self._large:
            return timing.eager(run, copies)
        size = sum(map(bytes_of, tree_leaves(copies[0])))
        copies += [make_copy() for _ in range(timing.copy_count(size) - 1)]
        return timing.Walk(run, copies, len(copies)).microseconds


class CommandCase(OperatorCase):
    """The `kachel` command makes the same call from C++, and checks and times it in a process of its own."""

    def __init__(self, name: str, seed: int, command: str) -> None:
        super().__init__(name, seed, "cuda", large=True)
        self.interface = "C++"
        self._command = [command, "run", name, "--sample", str(seed), "--sample-size", "large", "--json"]

    def _ours(self) -> Timer:
        done = subprocess.run(self._command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise WrongError(done.stderr.strip() or "the command's own check fails")
        microseconds = float(json.loads(done.stdout)["speed"]["microseconds"])
        return lambda: microseconds
