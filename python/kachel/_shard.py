"""Cuts a weight for one of several ranks. Codes and scales are only selected, so every value stays what it was."""

import dataclasses
from numbers import Integral
from typing import Any

import numpy as np

from ._pack_arguments import ALL
from ._plain import Array, Plain


def share_of(size: int, rank: int, world_size: int) -> range:
    """As in torch.tensor_split: the first ranks take one more each, where the size does not divide."""
    each, left_over = divmod(size, world_size)
    start = rank * each + min(rank, left_over)
    return range(start, start + each + (rank < left_over))


def row_shares(n: int, gated: bool, rank: int, world_size: int) -> list[range]:
    """A gate's rows go to the same rank as those that they gate."""
    if not gated:
        return [share_of(n, rank, world_size)]
    gate = share_of(n // 2, rank, world_size)
    return [gate, range(gate.start + n // 2, gate.stop + n // 2)]


def check_shard(shape: tuple[int, ...], dim: object, rank: object, world_size: object) -> None:
    if not isinstance(dim, Integral) or not -len(shape) <= int(dim) < len(shape):
        raise ValueError(f"dim is {dim!r} and w has shape {shape}: use -2 to cut along N, or -1 along K")
    if not isinstance(world_size, Integral) or int(world_size) < 1:
        raise ValueError(f"world_size is {world_size!r}: use an integer of 1 or more")
    if not isinstance(rank, Integral) or not 0 <= int(rank) < int(world_size):
        raise ValueError(f"rank is {rank!r}: use an integer from 0 to {int(world_size) - 1}")


def shard(plain: Plain, dim: int, rank: int, world_size: int) -> Plain:
    size = plain.codes.shape[dim]
    axis_from_the_end = dim if dim < 0 else dim - plain.codes.ndim
    if axis_from_the_end == -1:
        if plain.sparse:
            _check_sparse_cuts(size, world_size)
        return _cut_columns(plain, share_of(size, rank, world_size))
    if axis_from_the_end == -2:
        shares = row_shares(size, plain.gated, rank, world_size)
        return select_rows(plain, np.concatenate([np.arange(share.start, share.stop) for share in shares]))
    return _cut_experts(plain, share_of(size, rank, world_size))


def _check_sparse_cuts(k: int, world_size: int) -> None:
    """All of them, since a rank that went on alone would wait for the others for ever."""
    for cut in (share_of(k, rank, world_size).start for rank in range(world_size)):
        if cut % 4:
            raise ValueError(
                f"w is sparse, and a shard would start at column {cut}, among four that belong together: "
                "use a world_size that gives each rank a multiple of 4 columns"
            )


def _select(plain: Plain, axis: int, codes: Any, groups: Any, **changes: Any) -> Plain:
    def take(array: Array | None, indices: Any) -> Array | None:
        return None if array is None else np.take(array, np.asarray(indices, np.intp), axis)

    changes |= {"codes": take(plain.codes, codes), "scales": take(plain.scales, groups)}
    return dataclasses.replace(plain, zeros=take(plain.zeros, groups), **changes)


def _cut_experts(plain: Plain, experts: range) -> Plain:
    global_scale = None if plain.global_scale is None else plain.global_scale[experts.start : experts.stop]
    index = plain.group_index
    index = index[experts.start : experts.stop] if index is not None and index.ndim == 2 else index
    return _select(plain, 0, experts, experts, global_scale=global_scale, group_index=index)


def select_rows(plain: Plain, rows: Array) -> Plain:
    if plain.has_global_scale_by_row and plain.global_scale is not None:
        plain = dataclasses.replace(plain, global_scale=plain.global_scale[..., rows])
    if plain.group_rows == ALL:
        return _select(plain, -2, rows, [0])
    blocks = rows // plain.group_rows
    first_of_each = blocks[:: plain.group_rows]
    if np.array_equal(blocks, first_of_each[np.arange(len(rows)) // plain.group_rows]):
        return _select(plain, -2, rows, first_of_each)
    # The cut goes through a block, so each row gets a copy of its block's scales.
    return _select(plain, -2, rows, blocks, group_rows=1)


def _cut_columns(plain: Plain, columns: range) -> Plain:
    if plain.group_size is None or (plain.group_size == ALL and plain.group_index is None):
        return _select(plain, -1, columns, [0])
    positions = np.arange(columns.start, columns.stop)
    old_groups = positions // plain.group_size if plain.group_index is None else plain.group_index[..., positions]
    groups, group_index = np.unique(old_groups, return_inverse=True)
    group_index = group_index.reshape(old_groups.shape)
    if plain.group_size == ALL and not columns:
        return _select(plain, -1, columns, [0], group_index=None)
    regular = plain.group_size != ALL and (group_index == np.arange(len(columns)) // plain.group_size).all()
    return _select(plain, -1, columns, groups, group_index=None if regular else group_index.astype(np.int32))
