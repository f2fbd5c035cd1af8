"""Limits that keep the time and memory of loading in step with a checkpoint's size. docs/checkpoints.md states them."""

import math
from collections.abc import Mapping, Sequence

JSON_BYTES = 100_000_000  # as for the header of a safetensors file
DESCRIPTION_BYTES = 2**16
SIDE = 2**31 - 1  # of a group or a block
DIMENSIONS = 32
EMPTY_EXTENT = 2**22
UNHELD = 2**25  # of 4 bytes each
VARIANTS = 256  # of the settings by layer
NAME_LENGTH = 1024  # where a name meets the patterns of transformers, which have no timeout
PATTERN_LENGTH = 2**13
PATTERN_EXPANSION = 2**18
PATTERN_SECONDS = 2.0
PATTERN_SECONDS_PER_NAME = 0.002


def check_dimensions(origin: str, shapes: Mapping[str, Sequence[int]]) -> None:
    for name, shape in shapes.items():
        if len(shape) > DIMENSIONS:
            raise ValueError(f"{origin}: {name} has {len(shape)} dimensions, and the limit is {DIMENSIONS}")


def empty_extent(shape: Sequence[int]) -> int:
    return math.prod(side for side in shape if side) if 0 in shape else 0


def check_empty(origin: str, shapes: Mapping[str, Sequence[int]]) -> None:
    """An empty tensor takes no room in a file, but rearranging it still takes work for each of its rows or groups."""
    extent = 0
    for name, shape in shapes.items():
        if (extent := extent + empty_extent(shape)) > EMPTY_EXTENT:
            raise ValueError(
                f"{origin}: {name} is empty and has the shape {list(shape)}. The other sides of all empty tensors "
                f"may span {EMPTY_EXTENT} elements together"
            )


def check_unheld(origin: str, counts: Mapping[str, int]) -> None:
    """Kachel's own layers need no rearranging, so only what packing them allocates is limited."""
    total = 0
    for name, count in counts.items():
        if (total := total + count) > UNHELD:
            raise ValueError(
                f"{origin}: {name} is empty, and would still take {4 * count} bytes for its rows or groups. "
                f"All empty layers together may take {4 * UNHELD}"
            )
