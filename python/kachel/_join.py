"""Joins packed weights on their device, keeping every value."""

from collections.abc import Callable, Iterable

from . import _native
from ._call import outside_graphs
from ._pack_arguments import parse_flag
from ._place import Place
from ._weight import PackedWeight, not_packed


@outside_graphs
def stack(weights: Iterable[PackedWeight]) -> PackedWeight:
    """Makes the experts [E, N, K] of weights [N, K], or of several sets of experts, with exactly their values.

    They must have been packed with the same options, apart from `group_index`, and lie on one device.
    """
    return _joined(weights, lambda packed, place: _native.stack(packed, place.stream, place.allocate))


@outside_graphs
def concat(weights: Iterable[PackedWeight], *, gated: bool = False) -> PackedWeight:
    """Joins weights along N, and experts each with their like, with exactly their values.

    They must have been packed with the same options, and lie on one device. With `gated`, the first half of the rows is
    a gate for the others, as in `concat([gate, up], gated=True)`.
    """
    flag = parse_flag("gated", gated)
    return _joined(weights, lambda packed, place: _native.concat(packed, flag, place.stream, place.allocate))


def _joined(
    weights: Iterable[PackedWeight], join: Callable[[list[_native.Weight], Place], _native.Weight]
) -> PackedWeight:
    if not isinstance(weights, Iterable):
        raise TypeError(f"weights is of type {type(weights).__name__}: pass a list of packed weights")
    listed = list(weights)
    if not listed:
        raise ValueError("weights is empty: pass one packed weight or more")
    for number, weight in enumerate(listed):
        if not isinstance(weight, PackedWeight):
            raise not_packed(f"weights[{number}]", weight)
    origin = listed[0]._origin
    place = Place(origin, listed[0]._packed.device)
    place.begin()
    packed = join([weight._packed for weight in listed], place)
    place.finish()
    return PackedWeight(packed, origin)
