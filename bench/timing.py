"""How every speed figure is taken: graph replays over weights that the L2 cannot hold, raced in shuffled turns."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

Key = TypeVar("Key")

# (N, K) of the projections of Llama 3 8B and 70B.
LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (10240, 8192), (8192, 28672)]
BATCH_SIZES = [1, 16, 64, 128, 256, 1024, 4096]
FORMATS = ["int4", "bf16"]
GROUP_SIZE = 128

# With fewer copies or bytes, overlapping launches share a weight in the L2 and seem to beat the memory's limit.
FEWEST_COPIES = 8
FEWEST_BYTES = 256 * 2**20
TURNS = 7
EAGER_CALLS = 50

CONTRACT_ERROR = 4e-3
BASELINE_ERROR = 1e-2  # cuBLAS may add the parts of a split K in bf16


def plain_bytes(format: str, n: int, k: int) -> int:
    """The size of a weight's codes and 16-bit scales, with no padding."""
    return n * k // 2 + 2 * n * math.ceil(k / GROUP_SIZE) if format == "int4" else 2 * n * k


def copy_count(weight_bytes: int) -> int:
    return max(FEWEST_COPIES, math.ceil(FEWEST_BYTES / weight_bytes))


def random_bf16(*shape: int, scale: float = 1.0) -> Any:
    """Random, because the GPU draws less power on regular data, and then clocks higher."""
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(scale)


def relative_error(result: Any, expected: Any) -> float:
    return float((result - expected).norm() / expected.norm())


@functools.cache
def _capture_stream() -> Any:
    """One for all graphs, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()


class Walk:
    """A CUDA graph that makes one call for each copy of a weight, in whole laps of `fewest_calls` or more in all."""

    def __init__(self, call: Callable[[Any], Any], copies: Sequence[Any], fewest_calls: int) -> None:
        weights = list(copies) * math.ceil(fewest_calls / len(copies))
        self._kept = call, copies  # The graph reads their memory, and any that the call holds.
        self._calls = len(weights)
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            call(weights[0])  # cuBLAS cannot set itself up during a capture
            torch.cuda.synchronize()
            self._graph.capture_begin()
            for weight in weights[:-1]:
                call(weight)
            self._last_result = call(weights[-1])
            self._graph.capture_end()

    def result(self) -> Any:
        """What a replay's last call gives."""
        self._graph.replay()
        return self._last_result

    def microseconds(self) -> float:
        """Of one call, with every kernel that it launches."""
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # keeps the GPU busy while the host submits the replay that counts
        begin.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(begin.elapsed_time(end)) * 1000 / self._calls


def eager(call: Callable[[Any], Any], copies: Sequence[Any]) -> Callable[[], float]:
    """Gives what takes the microseconds of one call outside a graph: the host's or the GPU's, whichever is slower."""
    calls = list(copies) * math.ceil(EAGER_CALLS / len(copies))

    def microseconds() -> float:
        torch.cuda.synchronize()
        begin = time.perf_counter()
        for copy in calls:
            call(copy)
        torch.cuda.synchronize()
        return (time.perf_counter() - begin) * 1e6 / len(calls)

    return microseconds


def race(entrants: Mapping[Key, Callable[[], float]], turns: int = TURNS) -> dict[Key, float]:
    """Each entrant's median. The order changes at every turn, since a heavy entrant slows the card for the next."""
    shuffler = random.Random(0)
    order = list(entrants)
    samples: dict[Key, list[float]] = {key: [] for key in order}
    for _ in range(turns):
        shuffler.shuffle(order)
        for key in order:
            samples[key].append(entrants[key]())
    return {key: statistics.median(values) for key, values in samples.items()}


def markdown_table(head: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def describe_machine() -> str:
    """Ends the program if there is no GPU."""
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA GPU, and PyTorch with CUDA.")
    return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, PyTorch {torch.__version__}"
