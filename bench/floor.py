"""The time that no product can beat: that of a kernel which only reads the weight's bytes (read_once.cpp)."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch

import timing

ROW_WORDS = 2048
THREADS = 512
BLOCKS_PER_SM = 2


def _xor_of(words: Any) -> int:
    return int(np.bitwise_xor.reduce(words.cpu().numpy(), axis=None))


class Floor:
    """For one layer. It holds the memory that its walks read."""

    def __init__(self, library: Path, n: int, k: int) -> None:
        self._launch = ctypes.CDLL(str(library.resolve())).kachel_read_once
        pointer, number = ctypes.c_void_p, ctypes.c_int
        self._launch.argtypes = [pointer, number, pointer, number, ctypes.c_bool, pointer]
        self._launch.restype = ctypes.c_bool
        blocks = BLOCKS_PER_SM * torch.cuda.get_device_properties().multi_processor_count
        self._folded = torch.empty(blocks, THREADS, dtype=torch.int32, device="cuda")
        self._copies: dict[str, list[Any]] = {}
        # The 4 bits come with their scales. What does not fill a row is left out.
        sizes = {"4 bits": timing.plain_bytes("int4", n, k), "8 bits": n * k, "16 bits": 2 * n * k}
        for width, size in sizes.items():
            shape = (size // (4 * ROW_WORDS), ROW_WORDS)
            make = functools.partial(torch.randint, -(2**31), 2**31 - 1, shape, dtype=torch.int32, device="cuda")
            self._copies[width] = [make() for _ in range(timing.copy_count(size))]

    def checked_walks(self, overlaps: dict[str, bool], fewest_calls: int) -> dict[str, timing.Walk]:
        """For each width of weights, and each of the overlaps under its name's ending."""
        walks = {}
        for ending, overlap in overlaps.items():
            for width, copies in self._copies.items():
                walk = timing.Walk(functools.partial(self._read, overlap), copies, fewest_calls)
                if _xor_of(walk.result()) != _xor_of(copies[-1]):
                    raise SystemExit(f"The kernel that reads {width} once has not read all of them")
                walks[f"read once, {width}{ending}"] = walk
        return walks

    def _read(self, overlap: bool, words: Any) -> Any:
        stream = torch.cuda.current_stream().cuda_stream
        if not self._launch(words.data_ptr(), len(words), self._folded.data_ptr(), len(self._folded), overlap, stream):
            raise SystemExit("The kernel that reads a weight once could not be launched")
        return self._folded
