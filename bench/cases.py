"""A case is one call, raced against its peers. Products have their cases here, and other operators in samples.py."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

import kachel
import timing
import vllm_kernels
from entrants import BASELINE, KINDS, Entrant, Kind, cublas

OURS = "Kachel"
COMPILED_TOGETHER = 16  # It bounds the memory.
Timer = Callable[[], float]


class WrongError(Exception):
    """A result is wrong, so its time means nothing."""


class Case(abc.ABC):
    name: str
    text = ""
    interface = "Python"
    operations = 0.0  # as many as would take the tensor cores as long in bf16
    bytes = 0.0

    @abc.abstractmethod
    def compile(self) -> None:
        """Makes the operands and the first call. Other cases do so in other threads meanwhile."""

    @abc.abstractmethod
    def timers(self) -> dict[str, Timer]:
        """Checks each entrant's result, and gives what takes its microseconds. Kachel's is under OURS."""


@dataclass
class Result:
    name: str
    text: str
    interface: str
    operations: float
    bytes: float
    microseconds: dict[str, float]

    def best_peer(self) -> str | None:
        peers = [name for name in self.microseconds if name != OURS]
        return min(peers, key=self.microseconds.__getitem__, default=None)

    def speed(self) -> float | None:
        """Over the best peer."""
        peer = self.best_peer()
        return None if peer is None else self.microseconds[peer] / self.microseconds[OURS]


def compiled(cases: Iterable[Case]) -> Iterator[Case]:
    remaining = iter(cases)
    while some := list(itertools.islice(remaining, COMPILED_TOGETHER)):
        with ThreadPoolExecutor(len(some)) as pool:
            list(pool.map(lambda case: case.compile(), some))
        while some:
            yield some.pop(0)


def race(cases: Iterable[Case], faults: list[str], turns: int = timing.TURNS) -> Iterator[Result]:
    """A case that is wrong has no result, and adds a line to `faults`."""
    for case in compiled(cases):
        try:
            times = timing.race(case.timers(), turns)
        except WrongError as error:
            faults.append(f"{case.name} is wrong on {case.text}: {error}")
            continue
        yield Result(case.name, case.text, case.interface, case.operations, case.bytes, times)
        torch.cuda.empty_cache()  # Each graph had a pool of its own.


def check(name: str, result: Any, expected: Any, allowed: float) -> None:
    error = timing.relative_error(result.float(), expected)
    if not error < allowed:
        raise WrongError(f"{name} has an error of {error:.1e}")


def in_act_order(weight: Any) -> dict[str, Any]:
    order = torch.randperm(weight.shape[1], device=weight.device)
    return {"weight": weight, "group_index": (order // timing.GROUP_SIZE).int()}


LAYER_KINDS = KINDS | {"int4+act-order": Kind("int4", arguments=in_act_order)}


class LayerCase(Case):
    """A kind of packed weight against cuBLAS in bf16 and the kind's own peers."""

    def __init__(self, kind: str, m: int, n: int, k: int, config: Mapping[str, Any] | None = None) -> None:
        self.name, self.text, self.operations = f"linear, {kind}", f"{m} x {n} x {k}", 2.0 * m * n * k
        self._kind, self._shape, self._config = kind, (m, n, k), config

    def compile(self) -> None:
        m, n, k = self._shape
        kind = LAYER_KINDS[self._kind]
        self._x, self._weight = timing.random_bf16(m, k), timing.random_bf16(n, k, scale=k**-0.5)
        self._entrants = kind.entrants(self._weight, self._plans())
        first = self._entrants[OURS].copies[0]
        self.bytes = first._packed.memory_as_tensor().nbytes + 2 * m * (n + k)
        self.operations /= (2 if kind.x_format else 1) * (2 if first.sparse else 1)
        for entrant in self._entrants.values():
            entrant.prepare(self._x)[0](first)

    def timers(self) -> dict[str, Timer]:
        entrants = {name: each for name, each in (self._entrants | self._peers()).items() if each.takes(len(self._x))}
        calls = max(len(entrant.copies) for entrant in entrants.values())
        timers = {}
        for name, entrant in entrants.items():
            call, x_values = entrant.prepare(self._x)
            walk = timing.Walk(call, entrant.copies, calls)
            check(name, walk.result(), x_values @ entrant.values.T, entrant.allowed_error)
            timers[name] = walk.microseconds
        return timers

    def _plans(self) -> dict[str, Any]:
        return {OURS: self._config}

    def _peers(self) -> dict[str, Entrant]:
        own = dict(LAYER_KINDS[self._kind].peers(self._weight))
        return {BASELINE: cublas(self._weight)} | own | vllm_kernels.entrants(self._kind, self._weight)


class ConfigCase(LayerCase):
    """A config against the default plan."""

    def _plans(self) -> dict[str, Any]:
        return {OURS: self._config, "the default plan": None}

    def _peers(self) -> dict[str, Entrant]:
        return {}


class ModuleCase(LayerCase):
    """kachel.nn.Linear against torch.nn.Linear in bf16, called as a model calls them."""

    interface = "nn, eager"

    def timers(self) -> dict[str, Timer]:
        ours = self._entrants[OURS]
        packed = [kachel.nn.Linear(copy) for copy in ours.copies]
        dense = [torch.nn.Linear(1, 1, bias=False) for _ in range(timing.copy_count(self._weight.nbytes))]
        for module in dense:
            module.weight = torch.nn.Parameter(self._weight.clone(), requires_grad=False)
        check(OURS, packed[0](self._x), self._x.float() @ ours.values.T, ours.allowed_error)
        modules = {OURS: packed, "torch.nn.Linear": dense}
        return {name: timing.eager(lambda module: module(self._x), copies) for name, copies in modules.items()}


# For each: its type, how many times as long as bf16 it takes at the peak, and the error that is allowed.
MATMUL_TYPES = {
    "bf16": (torch.bfloat16, 1, timing.CONTRACT_ERROR),
    "fp16": (torch.float16, 1, 6e-4),
    "tf32": (torch.float32, 2, 2e-3),
    "fp32": (torch.float32, 12, 1e-5),
}


class MatmulCase(Case):
    """A layout's letters say whether A, B and C are row- or column-major."""

    def __init__(self, type: str, layout: str, m: int, n: int, k: int, batch: int = 1) -> None:
        self._dtype, cost, self._allowed = MATMUL_TYPES[type]
        self._is_tf32, self._layout, self._batch = type == "tf32", layout, (batch,) if batch > 1 else ()
        self._shapes = [(m, k), (k, n), (m, n)]
        self.name = f"matmul, {type}"
        self.text = f"{f'{batch} of ' if batch > 1 else ''}{m} x {n} x {k}, {layout}"
        self.operations = 2.0 * batch * m * n * k * cost
        self.bytes = batch * (m * k + k * n + m * n) * self._dtype.itemsize

    def compile(self) -> None:
        self._a, self._b, self._out = map(self._random, self._shapes, self._layout)
        self._ours(self._b)

    def timers(self) -> dict[str, Timer]:
        expected = self._a.float() @ self._b.float()
        # A clone keeps the strides. The copies of a small B stay in the L2, as they would in use.
        copies = [self._b.clone() for _ in range(min(timing.copy_count(self._b.nbytes), 64))]
        torch.backends.cuda.matmul.allow_tf32 = self._is_tf32
        theirs = timing.Walk(functools.partial(torch.matmul, self._a, out=self._out), copies, len(copies))
        torch.backends.cuda.matmul.allow_tf32 = False
        walks = {OURS: timing.Walk(self._ours, copies, len(copies)), "cuBLAS": theirs}
        for name, walk in walks.items():
            self._out.fill_(math.nan)
            check(name, walk.result(), expected, self._allowed if name == OURS else timing.BASELINE_ERROR)
        return {name: walk.microseconds for name, walk in walks.items()}

    def _ours(self, b: Any) -> Any:
        return kachel.matmul(self._a, b, out=self._out, fast_math=self._is_tf32)

    def _random(self, shape: tuple[int, int], order: str) -> Any:
        stored = torch.randn(*self._batch, *(shape if order == "r" else shape[::-1]), dtype=self._dtype, device="cuda")
        return stored if order == "r" else stored.mT


class ExpertsCase(Case):
    """Rows choose their experts at random. The peer multiplies in bf16."""

    FEWEST_CALLS = 4

    def __init__(self, format: str, experts: int, n: int, k: int, mean_rows: int) -> None:
        self.name, self.text = f"grouped_linear, {format}", f"{experts} experts of {mean_rows} x {n} x {k}"
        self.operations = 2.0 * experts * mean_rows * n * k
        self._format, self._shape, self._rows = format, (experts, n, k), experts * mean_rows

    def compile(self) -> None:
        experts, n, k = self._shape
        self._x, self._weight = timing.random_bf16(self._rows, k), timing.random_bf16(experts, n, k, scale=k**-0.5)
        counts = torch.bincount(torch.randint(experts, (self._rows,), device="cuda"), minlength=experts)
        self._offsets, self._packed = counts.cumsum(0).int(), kachel.pack(self._weight, self._format)
        self._packed_bytes = self._packed._packed.memory_as_tensor().nbytes
        self.bytes = self._packed_bytes * int(counts.count_nonzero()) / experts + 2 * self._rows * (n + k)
        self._ours(self._packed)

    def timers(self) -> dict[str, Timer]:
        pack = functools.partial(kachel.pack, self._weight, self._format)
        return {
            OURS: self._timer(self._ours, pack, self._packed_bytes, self._packed.unpack()),
            "torch._grouped_mm": self._timer(self._theirs, self._weight.clone, self._weight.nbytes, self._weight),
        }

    def _ours(self, w: Any) -> Any:
        return kachel.grouped_linear(self._x, w, self._offsets)

    def _theirs(self, w: Any) -> Any:
        return torch._grouped_mm(self._x, w.mT, self._offsets)

    def _timer(self, call: Callable[[Any], Any], make: Callable[[], Any], size: int, values: Any) -> Timer:
        copies = [make() for _ in range(1 + math.ceil(timing.FEWEST_BYTES / size))]
        walk = timing.Walk(call, copies, self.FEWEST_CALLS)
        parts = self._x.float().tensor_split(self._offsets[:-1].tolist())
        expected = torch.cat([part @ matrix.float().T for part, matrix in zip(parts, values, strict=True)])
        check(call.__name__, walk.result(), expected, timing.CONTRACT_ERROR)
        return walk.microseconds
