"""A weight as plain codes and scales in host memory: the form in which it is saved, loaded and cut."""

import dataclasses
from typing import Any, TypeAlias

import numpy as np

from . import _native
from ._devices import CPU
from ._frameworks import NUMPY, Framework
from ._native import Format, Type, View
from ._pack_arguments import Source, parse_format
from ._place import Place

Array: TypeAlias = np.ndarray[Any, Any]

_CODE_TYPES = {"bf16": Type.bf16, "fp16": Type.fp16, "int8": Type.int8}
_FORMATS_WITH_BYTE_SCALES = ("mxfp4", "nvfp4")


@dataclasses.dataclass(frozen=True, eq=False)
class Plain:
    """The arguments of `pack`, as NumPy arrays. Floats of 8 bits or fewer are their bits, one to a uint8."""

    format: str
    codes: Array  # [N, K] or [E, N, K]
    scales: Array | None = None  # with as many dimensions
    zeros: Array | None = None
    global_scale: Array | None = None  # [N] or [E, N], or for nvfp4 also [1] or [E]
    group_index: Array | None = None  # [K] or [E, K]
    group_rows: int = 1
    group_size: int | None = None
    sparse: bool = False
    gated: bool = False
    two_level: bool = False

    @property
    def has_global_scale_by_row(self) -> bool:
        scale = self.global_scale
        return scale is not None and (self.two_level or scale.shape != global_scale_shape(self.codes.shape, False))

    def source(self, place: Place) -> Source:
        """It leaves nothing out that `update` would keep from the old values."""
        global_scale = None if self.global_scale is None else self.global_scale.ravel()
        if global_scale is None and (self.format == "nvfp4" or self.two_level):
            global_scale = np.ones(1, np.float32)
        return Source(
            place.upload("weight", self.codes),
            _upload(place, "scales", self.scales),
            _upload(place, "zeros", self.zeros),
            _upload(place, "global_scale", global_scale),
        )

    def pack(self, place: Place) -> _native.Weight:
        source = self.source(place)
        group_index = None if self.group_index is None else place.upload("group_index", self.group_index.ravel())
        format, groups = parse_format(self.format), (self.group_rows, self.group_size)
        flags, x_type = (self.sparse, self.gated, self.zeros is None), Type.int8 if self.two_level else None
        packed = _native.pack(*source, group_index, format, *groups, *flags, x_type, place.stream, place.allocate)
        place.finish()
        return packed

    def can_update(self, packed: _native.Weight) -> bool:
        """Whether the two differ in their values alone."""
        info = packed.info
        group_index = b"" if self.group_index is None else self.group_index.tobytes()
        return (
            (self.format, self.codes.shape, self.sparse, self.gated, self.two_level)
            == (info.format.name, info.shape, info.sparse, info.gated, info.two_level)
            and (self.group_rows, self.group_size or 0, self.zeros is not None)
            == (info.group_rows, info.group_size, info.has_zeros)
            and group_index == packed.group_index()
            and (self.scales is None or _fits_scales(NUMPY.view("scales", self.scales), info))
        )


def unpack_plain(packed: _native.Weight, framework: Framework) -> Plain:
    """In the order of the framework's current stream."""
    place, info = Place(NUMPY if packed.device == CPU else framework, packed.device), packed.info
    experts = info.shape[:-2]
    groups = (*experts, info.scale_rows, info.scale_cols)
    codes = place.empty(info.shape, code_type(info.format.name))
    scales = place.empty(groups, _scale_type(info)) if info.group_size else None
    zeros = place.empty(groups, Type.uint8) if info.has_zeros else None
    has_global_scale = info.format is Format.nvfp4 or info.two_level
    global_scale = place.empty((*info.shape[:-1], 1), Type.fp32) if has_global_scale else None
    place.begin()
    packed.unpack_parts(codes, scales, zeros, global_scale, place.stream)
    return Plain(
        info.format.name,
        place.download(codes),
        None if scales is None else place.download(scales),
        None if zeros is None else place.download(zeros),
        None if global_scale is None else _fewest(place.download(global_scale)[..., 0], info),
        _group_index_of(packed),
        info.group_rows,
        info.group_size or None,
        info.sparse,
        info.gated,
        info.two_level,
    )


def _fewest(by_row: Array, info: _native.WeightInfo) -> Array:
    """nvfp4 has one global scale for each matrix, unless that was joined from several."""
    if info.two_level or (by_row.view(np.uint32) != by_row.view(np.uint32)[..., :1]).any():
        return by_row
    shape = global_scale_shape(info.shape, by_row=False)
    return by_row[..., 0].reshape(shape).copy() if by_row.size else np.ones(shape, np.float32)


def _group_index_of(packed: _native.Weight) -> Array | None:
    index, k = np.frombuffer(packed.group_index(), np.int32), packed.info.shape[-1]
    return None if not index.size else index if index.size == k else index.reshape(-1, k)


def global_scale_shape(weight_shape: tuple[int, ...], by_row: bool) -> tuple[int, ...]:
    return weight_shape[:-1] if by_row else weight_shape[:-2] or (1,)


def code_type(format: str) -> Type:
    return _CODE_TYPES.get(format, Type.uint8)


def _scale_type(info: _native.WeightInfo) -> Type:
    return Type.uint8 if info.format.name in _FORMATS_WITH_BYTE_SCALES else info.scale_type


def _fits_scales(scales: View, info: _native.WeightInfo) -> bool:
    return scales.type is _scale_type(info) and scales.shape[-2:] == (info.scale_rows, info.scale_cols)


def _upload(place: Place, name: str, array: Array | None) -> View | None:
    return None if array is None else place.upload(name, array)
