"""Limits that keep the time and memory of loading in step with a checkpoint's size. docs/checkpoints.md states them."""

import math
from collections.abc import Mapping, Sequence

JSON_BYTES = 100_000_000  # as for the header of a safetensors file
DESCRIPTION_BYTES = 2**16
SIDE = 2**31 - 1  # of a group or a block
DIMENSIONS = 32
EMPTY_EXTENT = 2**22
NAME_LENGTH = 1024  # where a name meets the patterns of transformers, which have no timeout
PATTERN_LENGTH = 2**13
PATTERN_EXPANSION = 2**18
PATTERN_SECONDS = 2.0
PATTERN_SECONDS_PER_NAME = 0.002


def check_shapes(origin: str, shapes: Mapping[str, Sequence[int]]) -> None:
    """An empty tensor takes no room in a file, but packing still does work for each of its rows or groups."""
    extent = 0
    for name, shape in shapes.items():
        if len(shape) > DIMENSIONS:
            raise ValueError(f"{origin}: {name} has {len(shape)} dimensions, and the limit is {DIMENSIONS}")
        if 0 in shape:
            extent += math.prod(side for side in shape if side)
        if extent > EMPTY_EXTENT:
            raise ValueError(
                f"{origin}: {name} is empty and has the shape {list(shape)}. The other sides of all empty tensors "
                f"may span {EMPTY_EXTENT} elements together"
            )
