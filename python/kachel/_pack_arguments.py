"""Reads the arguments of pack and update, and brings their arrays into the shapes that the library takes."""

from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ._arguments import is_finite_in_fp32, reshaped, view_of_indices, with_even_rows
from ._frameworks import Framework, refuse_other_framework
from ._native import Format, Type, View
from ._place import Place
from ._quantized import CODE_TYPES

GroupSize: TypeAlias = int | tuple[int, int]

ALL = -1  # as a group's extent
_DEFAULT_GROUP_SIZES = {Format.int4: 128, Format.mxfp4: 32, Format.nvfp4: 16}


class Source(NamedTuple):
    """What a weight's values come from."""

    weight: View
    scales: View | None
    zeros: View | None
    global_scale: View | None


def parse_format(format: object) -> Format:
    if isinstance(format, str) and format in Format.__members__:
        return Format[format]
    raise ValueError(f"format is {format!r}: use one of {', '.join(map(repr, Format.__members__))}")


def parse_flag(name: str, flag: object) -> bool:
    if isinstance(flag, bool | np.bool_):
        return bool(flag)
    raise ValueError(f"{name} is {flag!r}: use True or False")


def parse_activations(activations: object) -> Type | None:
    if activations is None:
        return None
    if isinstance(activations, str) and activations in CODE_TYPES:
        return CODE_TYPES[activations]
    raise ValueError(f"activations is {activations!r}: use one of {', '.join(map(repr, CODE_TYPES))} or None")


def parse_group_size(group_size: object) -> tuple[int, int | None]:
    """A group's rows, and its length along K."""
    if group_size is None:
        return 1, None
    sides = group_size if isinstance(group_size, tuple | list) else (1, group_size)
    if len(sides) != 2 or not all(isinstance(side, Integral) and abs(int(side)) < 2**31 for side in sides):
        raise ValueError(
            f"group_size is {group_size!r}: use a length along K that is a multiple of 16 and below 2^31, -1 for a "
            "whole row, or (rows, length) for a block"
        )
    rows, length = map(int, sides)
    if rows < 1 and rows != ALL:
        raise ValueError(f"group_size is {group_size!r}: a block has 1 row or more, or -1 for all")
    return rows, length


def groups_of_scales(format: Format, weight: View, scales: View) -> tuple[int, int | None]:
    """What one scale a row, or one a matrix, implies. Other shapes fit several group sizes, so they get the default."""
    (n, k), (rows, columns) = weight.shape[-2:], scales.shape[-2:]
    if columns == 1 and rows == 1 and n > 1:
        return ALL, ALL
    return 1, ALL if columns == 1 and k > _DEFAULT_GROUP_SIZES.get(format, k) else None


def read_source(framework: Framework, weight: Any, scales: Any, zeros: Any, global_scale: Any) -> Source:
    values = framework.view("weight", weight)
    if len(values.shape) not in (2, 3):
        raise ValueError(f"weight has shape {values.shape}: it must be [N, K], or [E, N, K] for experts")
    return Source(
        with_even_rows(framework, "weight", values),
        _for_each_group(framework, "scales", scales, values.shape),
        _for_each_group(framework, "zeros", zeros, values.shape),
        _read_global_scale(framework, global_scale, values),
    )


def _for_each_group(framework: Framework, name: str, array: Any, weight_shape: tuple[int, ...]) -> View | None:
    """Scales or zeros, with the weight's number of dimensions."""
    if array is None:
        return None
    refuse_other_framework(name, array, "weight", framework)
    view = framework.view(name, array)
    experts, n = weight_shape[:-2], weight_shape[-2]
    if view.shape in ((), (1,)):
        view = reshaped(view, (*experts, 1, 1), (0,) * len(weight_shape))
    elif view.shape in (experts, (*experts, 1), (*experts, n)):
        missing = len(weight_shape) - len(view.shape)
        view = reshaped(view, view.shape + (1,) * missing, view.strides + (1,) * missing)
    elif len(view.shape) != len(weight_shape) or view.shape[:-2] != experts:
        each = f"{experts[0]}, " if experts else ""
        raise ValueError(
            f"{name} has shape {view.shape} and weight has shape {weight_shape}: "
            f"give [{each}rows, groups], [{each}{n}] for whole rows, or one for each matrix"
        )
    return with_even_rows(framework, name, view)


def _read_global_scale(framework: Framework, global_scale: Any, weight: View) -> View | None:
    if global_scale is None:
        return None
    if isinstance(global_scale, Real):
        if not is_finite_in_fp32(global_scale):
            raise ValueError(f"global_scale is {global_scale!r}: use a number that is finite in float32")
        return Place(framework, weight.device).upload("global_scale", np.array([global_scale], np.float32))
    refuse_other_framework("global_scale", global_scale, "weight", framework)
    view = framework.view("global_scale", global_scale)
    if len(view.shape) == 2 and view.shape == weight.shape[:-1]:
        return _flattened(framework, "global_scale", view)
    return view if view.shape else reshaped(view, (1,), None)


def read_group_index(framework: Framework, group_index: Any, weight: View) -> View:
    view = view_of_indices("weight", framework, "group_index", group_index)
    is_by_expert = len(weight.shape) == 3 and view.shape == weight.shape[::2]
    return _flattened(framework, "group_index", view) if is_by_expert else view


def _flattened(framework: Framework, name: str, matrix: View) -> View:
    dense = framework.view(name, framework.contiguous(matrix.array))
    return reshaped(dense, (matrix.shape[0] * matrix.shape[1],), None)
