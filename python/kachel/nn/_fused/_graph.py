"""A step that is replayed as a CUDA graph."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

# During a capture PyTorch refuses random numbers to all other threads, so sampling takes this lock too.
CAPTURING = threading.Lock()
# PyTorch frees a dead graph's memory only when it runs out. So a graph that has served is kept, by its device and
# stream, to hand its memory on to the next one.
_served: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)


@functools.cache
def _capture_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


class Replayed:
    """Calls a function that reads and writes only tensors on the device. Its result holds until the next call.

    The first call runs it, which compiles its kernels. The second captures it while the GPU is still busy with that.
    """

    def __init__(self, device: Any) -> None:
        self._device, self._has_run = device, False
        self._graph: Any = None
        self._result: Any = None

    def __call__(self, function: Callable[[], Any]) -> Any:
        if self._device.type != "cuda" or not self._has_run:
            self._has_run = True
            return function()
        if self._graph is None:
            self._capture(function)
        self._graph.replay()
        return self._result

    def close(self) -> None:
        """The next call starts afresh."""
        if self._graph is not None:
            self._spare_graphs().append(self._graph)
        self._graph, self._result, self._has_run = None, None, False

    def _spare_graphs(self) -> list[Any]:
        return _served[self._device.index, torch.cuda.current_stream(self._device).cuda_stream]

    def _capture(self, function: Callable[[], Any]) -> None:
        """torch.cuda.graph would wait for the GPU, collect garbage and empty the allocator's cache."""
        graph, spare = torch.cuda.CUDAGraph(), self._spare_graphs()
        with CAPTURING, torch.cuda.stream(_capture_stream(self._device)):
            earlier = spare.pop() if spare else None
            # The generator's tensors are made here, and a later capture outside inference mode must write to them.
            with torch.inference_mode(False):
                graph.capture_begin(pool=earlier and earlier.pool(), capture_error_mode="thread_local")
            try:
                self._result = function()
            finally:
                graph.capture_end()
        self._graph = graph
