"""Kachel's own form of a layer, in a file and in a state_dict alike. docs/checkpoints.md specifies it.

Whatever a release has written must load in every later one. So any change of meaning, and any new field or tensor,
takes a new version, and the older ones stay readable. A layer is written in the lowest version that can hold it.
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._dtypes import DTYPE_NAMES
from .._native import Format
from .._pack_arguments import ALL
from .._plain import Array, Plain, code_type, global_scale_shape
from .._quantized import CODE_TYPES
from . import _limits, _nibbles
from ._concatenated import RowsInTurn, Take, concatenated
from ._layer import ANY, FLOATS, Layer, LayerTensors, ceil_div, group_count
from ._scheme import Scheme
from ._settings import Settings
from ._tensor import Tensor

VERSION_KEY = "kachel_version"
DESCRIPTION = "kachel"
PARTS = ("codes", "scales", "zeros", "global_scale", "group_index")
# A state_dict has this in the place of a packed layer's float weight. It is no part of the layer. Loaders that know
# nothing of Kachel only warn of a missing weight, and leave it random, but they refuse one of the wrong shape.
PLACEHOLDER = np.empty((0, 0), np.bool_)

_FIRST_FIELDS = {"version", "format", "shape", "group_size", "sparse", "gated", "tensors"}
_FIELDS_BY_VERSION = {"1": _FIRST_FIELDS, "2": _FIRST_FIELDS | {"two_level"}}
_OPTIONAL_FIELDS = {"1": set(), "2": {"activations", "static_scale"}}
_FOUR_BIT_FORMATS = ("int4", "mxfp4", "nvfp4")
_SCALE_TYPES = {"mxfp4": ["uint8"], "nvfp4": ["uint8"]}
_FORMATS_WITHOUT_SCALES = ("bf16", "fp16")


def version_for(plain: Plain) -> int:
    has_index_by_expert = plain.group_index is not None and plain.group_index.ndim == 2
    return 2 if plain.two_level or plain.has_global_scale_by_row or has_index_by_expert else 1


def encode(plain: Plain, activations: str | None = None, static_scale: float | None = None) -> dict[str, Array]:
    """`activations` is the format to which a module quantises its input, and `static_scale` is its static scale."""
    arrays = {part: getattr(plain, part) for part in PARTS if getattr(plain, part) is not None}
    if plain.format in _FOUR_BIT_FORMATS:
        arrays["codes"] = _nibbles.join(plain.codes)
    version = version_for(plain) if activations is None else 2
    description = {
        "version": version,
        "format": plain.format,
        "shape": plain.codes.shape,
        "group_size": None if plain.group_size is None else [plain.group_rows, plain.group_size],
        "sparse": plain.sparse,
        "gated": plain.gated,
        **({"two_level": plain.two_level} if version == 2 else {}),
        "tensors": list(arrays),
    }
    if activations is not None:
        description["activations"] = activations
        description |= {} if static_scale is None else {"static_scale": static_scale}
    arrays[DESCRIPTION] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    return {part: np.require(array, requirements=["C", "W"]) for part, array in arrays.items()}


def unheld(format: str, shape: tuple[int, ...], parts: Mapping[str, tuple[int, ...]]) -> int:
    """How many more values an empty weight has when packed than the tensors of these shapes hold.

    Those are a scale for each row, if the rows have one group or the format is a 4-bit float, and an entry for each
    group that a group_index may name.
    """
    if 0 not in shape or "scales" not in parts:
        return 0
    groups = parts["scales"][-1]
    by_row = math.prod(shape[:-1]) if groups == 1 or format in _SCALE_TYPES else 0
    return max(by_row + groups * ("group_index" in parts) - math.prod(parts["scales"]), 0)


def is_placeholder(tensor: Tensor) -> bool:
    """Told by its form, since transformers may have saved it under another name."""
    return (tensor.dtype, tensor.shape) == (PLACEHOLDER.dtype.name, PLACEHOLDER.shape)


def check_version(origin: str, version: object) -> None:
    if str(version) not in _FIELDS_BY_VERSION:
        raise ValueError(
            f"{origin} has version {version} of Kachel's format, and this release reads version "
            f"{' and '.join(_FIELDS_BY_VERSION)}: upgrade Kachel"
        )


class Stored(Scheme):
    marks = (f".{DESCRIPTION}",)

    def layer(self, tensors: LayerTensors) -> Layer:
        descriptions = _read_descriptions(tensors.take(f".{DESCRIPTION}", ["uint8"], (ANY,)))
        if len(descriptions) == 1:
            return tensors.take_input_scales(_layer(descriptions[0], tensors, tensors.take))
        _check_alike(*descriptions)
        rows = RowsInTurn(tensors)
        parts = [_layer(each, tensors, rows.take) for each in descriptions]
        rows.check_lengths()
        return concatenated(tensors, parts)


def _layer(description: Settings, tensors: LayerTensors, take: Take) -> Layer:
    format, shape = description.choice("format", Format.__members__), _read_shape(description)
    flags = {name: description.flag(name) for name in ("sparse", "gated")}
    two_level = flags["two_level"] = _read_two_level(description, format)
    rows, length = (1, None) if format in _FORMATS_WITHOUT_SCALES else _read_group_size(description)
    listed = _read_list_of_tensors(description, format)
    taken = {"codes": _take_codes(take, format, shape)}
    if length is not None:
        columns = ANY if "group_index" in listed else group_count(shape[-1], length)
        groups = (*shape[:-2], group_count(shape[-2], rows), columns)
        taken["scales"] = take(".scales", ["uint8"] if two_level else _SCALE_TYPES.get(format, FLOATS), groups)
        is_second = str(description.values["version"]) != "1"
        optional: dict[str, tuple[Any, ...]] = {
            "zeros": (["uint8"], taken["scales"].shape),
            "global_scale": (["float32"], global_scale_shape(shape, two_level), *[shape[:-1]] * is_second),
            "group_index": (["int32"], shape[-1:], *[(*shape[:-2], shape[-1])] * is_second),
        }
        taken |= {part: take(f".{part}", *form) for part, form in optional.items() if part in listed}

    def read() -> Plain:
        def array(part: str, tensor: Tensor) -> Array:
            in_pairs = part == "codes" and format in _FOUR_BIT_FORMATS
            return _nibbles.read_rows(tensor, shape) if in_pairs else tensor.read()

        arrays = {part: array(part, tensor) for part, tensor in taken.items()}
        return Plain(format, **arrays, group_rows=rows, group_size=length, **flags)  # type: ignore[arg-type]

    activations = description.choice("activations", CODE_TYPES) if "activations" in description.values else None
    count = unheld(format, shape, {part: tensor.shape for part, tensor in taken.items()})
    layer, static_scale = tensors.layer(shape, read), _read_static_scale(description)
    return dataclasses.replace(
        layer, activations=activations, static_scale=static_scale, gated=flags["gated"], unheld=count
    )


def is_static_scale(value: object) -> bool:
    return isinstance(value, float) and 2.0**-126 <= value < 2.0**127


def _read_static_scale(description: Settings) -> float | None:
    if "static_scale" in description.values and not is_static_scale(description.values["static_scale"]):
        raise description.error("static_scale", "It must be a positive number with a point, in float32's range")
    return description.values.get("static_scale")


def _read_descriptions(tensor: Tensor) -> list[Settings]:
    if tensor.shape[0] > _limits.DESCRIPTION_BYTES:
        raise tensor.error(f"has {tensor.shape[0]} bytes, and the limit is {_limits.DESCRIPTION_BYTES}")
    try:
        listed = json.loads(b"[%s]" % tensor.read().tobytes().replace(b"}{", b"},{"))
    except (ValueError, RecursionError) as error:
        raise tensor.error(f"is not valid JSON: {error}") from error
    return [_check_description(tensor, values) for values in listed or [None]]


def _check_description(tensor: Tensor, values: object) -> Settings:
    if not isinstance(values, dict) or "version" not in values:
        raise tensor.error("is not a JSON object with a version")
    origin = f"{tensor.origin}: {tensor.name}"
    check_version(origin, values["version"])
    version = str(values["version"])
    if values.keys() - _OPTIONAL_FIELDS[version] != (fields := _FIELDS_BY_VERSION[version]):
        raise tensor.error(f"has the fields {sorted(values)}, and version {values['version']} has {sorted(fields)}")
    return Settings(origin, values)


def _check_alike(first: Settings, *others: Settings) -> None:
    """Concatenated layers are matrices that differ only in N, and in their input's scale."""
    shapes = [_read_shape(each) for each in (first, *others)]
    apart = {"shape": None, "static_scale": None}
    alike = all(each.values | apart == first.values | apart for each in others)
    if not alike or first.flag("gated") or {shape[1:] for shape in shapes} != {shapes[0][-1:]}:
        raise ValueError(f"{first.origin} describes {len(shapes)} concatenated layers, which do not make one")


def _is_list_of_integers(value: object, lengths: tuple[int, ...]) -> bool:
    return isinstance(value, list) and len(value) in lengths and all(type(each) is int for each in value)


def _read_shape(description: Settings) -> tuple[int, ...]:
    shape = description.values.get("shape", [])
    if not _is_list_of_integers(shape, (2, 3)) or min(shape) < 0:
        raise description.error("shape", "It must be [N, K] or [E, N, K]")
    return tuple(shape)


def _read_group_size(description: Settings) -> tuple[int, int]:
    sides = description.values.get("group_size", [])
    if not _is_list_of_integers(sides, (2,)) or not all(0 < side <= _limits.SIDE or side == ALL for side in sides):
        raise description.error("group_size", "It must be [rows, length], each positive or -1")
    return sides[0], sides[1]


def _read_two_level(description: Settings, format: str) -> bool:
    two_level = "two_level" in description.values and description.flag("two_level")
    if two_level and format != "int4":
        raise description.error("two_level", "Only int4 can have such scales")
    return two_level


def _read_list_of_tensors(description: Settings, format: str) -> list[str]:
    """With this list, a lost tensor of zero points is an error, and not another weight."""
    listed = description.values.get("tensors")
    known = PARTS[:1] if format in _FORMATS_WITHOUT_SCALES else PARTS
    if not isinstance(listed, list) or not all(part in known for part in listed):
        raise description.error("tensors", f"For {format} it may list {', '.join(known)}")
    return listed


def _take_codes(take: Take, format: str, shape: tuple[int, ...]) -> Tensor:
    stored_shape = (*shape[:-1], ceil_div(shape[-1], 2)) if format in _FOUR_BIT_FORMATS else shape
    return take(".codes", [DTYPE_NAMES[code_type(format)]], stored_shape)
