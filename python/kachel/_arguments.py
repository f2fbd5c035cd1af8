"""Reads the arguments that the extension does not take as they are, such as those of pack."""

from collections.abc import Sequence
from typing import Any, SupportsFloat, TypeAlias

import numpy as np

from ._dtypes import dtype_spelling
from ._frameworks import Framework, refuse_other_framework
from ._native import Activation, View

_LARGEST_FP32 = float(np.finfo(np.float32).max)
_NO_ACTIVATION = Activation.none
_ACTIVATIONS = {each.name: each for each in Activation if each is not _NO_ACTIVATION}


def parse_activation(activation: object) -> Activation:
    if activation is None:
        return _NO_ACTIVATION
    if isinstance(activation, str) and activation in _ACTIVATIONS:
        return _ACTIVATIONS[activation]
    raise ValueError(f"activation is {activation!r}: use one of {', '.join(map(repr, _ACTIVATIONS))} or None")


def view_of_indices(first_name: str, framework: Framework, name: str, array: Any) -> View:
    refuse_other_framework(name, array, first_name, framework)
    if (spelling := dtype_spelling(array.dtype)) != "int32":
        raise ValueError(f"{name} has dtype {spelling}: convert it to int32")
    return framework.view(name, array)


def reshaped(view: View, shape: Sequence[int], strides: Sequence[int] | None) -> View:
    """The same memory and array."""
    return View(view.array, view.address, view.type, view.device, shape, strides)


def with_even_rows(framework: Framework, name: str, view: View) -> View:
    """The view itself if one stride walks through its leading dimensions, and otherwise that of a dense copy."""
    if view.collapses:
        return view
    copy = framework.view(name, framework.contiguous(view.array))
    return View(copy.array, copy.address, view.type, view.device, view.shape, None)


def is_finite_in_fp32(number: SupportsFloat) -> bool:
    return abs(float(number)) <= _LARGEST_FP32


PerDimension: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]]


def per_dimension(value: PerDimension | None) -> Sequence[Any]:
    """The operators take lists, in which one number stands for all dimensions. They refuse what is no number."""
    return () if value is None else value if isinstance(value, tuple | list) else (value,)


def both_sides(padding: Padding) -> tuple[Sequence[Any], Sequence[Any]]:
    """Gives the padding before each dimension, and that after it."""
    if not isinstance(padding, tuple | list):
        return (padding,), ()
    pairs = [each if isinstance(each, tuple | list) and len(each) == 2 else (each, each) for each in padding]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
