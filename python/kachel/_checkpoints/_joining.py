"""Joins weights in host memory, keeping every value.

Unlike `kachel.concat`, this needs no second copy on the device, and its result can update a weight in place.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._pack_arguments import ALL
from .._plain import Array, Plain
from ._layer import USUAL_ZERO

_SHARED = ("format", "group_size", "sparse", "two_level")


def concat_rows(parts: Sequence[Plain]) -> Plain:
    """Of matrices. Raises ValueError, whose text says in what they differ, if they do not make one."""
    if len(parts) == 1:
        return parts[0]
    _check_same(parts, *_SHARED)
    if any(not np.array_equal(_group_index(each), _group_index(parts[0])) for each in parts):
        raise ValueError("they differ in their group_index")
    rows = parts[0].group_rows
    if rows == ALL or any(each.group_rows != rows for each in parts) or any(len(p.codes) % rows for p in parts[:-1]):
        parts = [_with_scales_by_row(each) for each in parts]
    global_scale = parts[0].global_scale
    by_row = np.concatenate([_global_scale_by_row(each) for each in parts])
    if any(each.has_global_scale_by_row for each in parts) or (by_row != by_row[:1]).any():
        global_scale = by_row
    return dataclasses.replace(parts[0], **_joined(parts, np.concatenate), global_scale=global_scale)


def stack_experts(parts: Sequence[Plain]) -> Plain:
    """Of matrices of one shape. Raises as `concat_rows` does."""
    _check_same(parts, *_SHARED, "group_rows")
    global_scale = group_index = None
    if any(each.has_global_scale_by_row for each in parts):
        global_scale = np.stack([_global_scale_by_row(each) for each in parts])
    elif any(each.global_scale is not None for each in parts):
        global_scale = np.concatenate([_global_scale_by_row(each)[:1] for each in parts])
    if any(each.group_index is not None for each in parts):
        group_index = np.stack([_group_index(each) for each in parts])
        group_index = group_index[0] if (group_index == group_index[0]).all() else group_index
    return dataclasses.replace(parts[0], **_joined(parts, _stacked), global_scale=global_scale, group_index=group_index)


def _check_same(parts: Sequence[Plain], *names: str) -> None:
    for name in names:
        if len(values := list(dict.fromkeys(getattr(each, name) for each in parts))) > 1:
            raise ValueError(f"they differ in their {name}, which is {values[0]} and {values[1]}")


def _joined(parts: Sequence[Plain], join: Callable[[list[Array]], Array]) -> dict[str, Any]:
    arrays = {"codes": join([each.codes for each in parts])}
    if scales := [each.scales for each in parts if each.scales is not None]:
        is_mixed = len({each.dtype for each in scales}) > 1
        arrays["scales"] = join([each.astype(np.float32) if is_mixed else each for each in scales])
    if any(each.zeros is not None for each in parts):
        usual = (np.full(each.shape, USUAL_ZERO, np.uint8) for each in scales)
        arrays["zeros"] = join([zeros if p.zeros is None else p.zeros for p, zeros in zip(parts, usual, strict=True)])
    return arrays


def _stacked(matrices: list[Array]) -> Array:
    """Row after row, as `pack` needs experts. NumPy would keep the order of transposed matrices."""
    return np.stack(matrices, out=np.empty((len(matrices), *matrices[0].shape), matrices[0].dtype))


def _group_index(plain: Plain) -> Array:
    if plain.group_index is not None:
        return plain.group_index
    columns = np.arange(plain.codes.shape[-1], dtype=np.int32)
    return columns * 0 if plain.group_size in (None, ALL) else columns // plain.group_size


def _with_scales_by_row(plain: Plain) -> Plain:
    rows = np.arange(len(plain.codes))
    blocks = rows * 0 if plain.group_rows == ALL else rows // plain.group_rows
    scales, zeros = (None if each is None else each[blocks] for each in (plain.scales, plain.zeros))
    return dataclasses.replace(plain, scales=scales, zeros=zeros, group_rows=1)


def _global_scale_by_row(plain: Plain) -> Array:
    return np.broadcast_to(np.float32(1) if plain.global_scale is None else plain.global_scale, len(plain.codes))
