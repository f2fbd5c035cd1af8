"""Checkpoints that the compressed-tensors library writes, as for llm-compressor and vLLM."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._pack_arguments import ALL
from .._plain import Array, Plain
from . import _nibbles
from ._floats import MX_GROUP, NV_GROUP, ONE_VALUE, float8_layer, mxfp4_layer, nvfp4_layer, take_divisor, take_scales
from ._layer import (
    ANY,
    FLOATS,
    USUAL_ZERO,
    Layer,
    LayerTensors,
    ceil_div,
    group_count,
    read_group_index,
    unless_usual,
)
from ._patterns import Patterns
from ._scheme import Scheme
from ._settings import Settings
from ._tensor import Tensor

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_INDICES = ("int32", "int64")
_SIGN_BIT = 0x80
_PATTERN = "re:"


class _Weights(NamedTuple):
    """How a group of layers is quantised."""

    is_float: bool
    bits: int
    block: tuple[int, int]
    symmetric: bool
    act_order: bool


class CompressedTensors(Scheme):
    marks = (".weight_packed", ".weight_scale", ".weight_global_scale", ".weight_zero_point")

    def __init__(self, settings: Settings) -> None:
        settings.choice("format", _FORMATS)
        settings.section("sparsity_config").choice("format", ["dense"], "dense")
        settings.refuse("transform_config", "transforms of the activations")
        # As in the library, a target that several groups list belongs to the last.
        self._targets: dict[str, _Weights] = {}
        for group in settings.sections("config_groups").values():
            if "weights" in group.values:
                group.choice("format", _FORMATS, "mixed-precision")
                weights = _read_weights(group.section("weights"))
                self._targets |= dict.fromkeys(_read_targets(group), weights)
        self._kinds = set(self._targets.values())
        self._patterns = Patterns(settings.origin)
        for target in sorted(self._targets):
            if target.startswith(_PATTERN):
                self._patterns.add(target.removeprefix(_PATTERN))

    def layer(self, tensors: LayerTensors) -> Layer:
        weights = self._weights_of(tensors)
        if not weights.is_float:
            return _integer_layer(tensors, weights)
        if weights.bits == 8:
            return float8_layer(tensors, ".weight_scale", weights.block)
        if weights.block[1] == MX_GROUP:
            return mxfp4_layer(tensors, ".weight_packed")
        return nvfp4_layer(tensors, ".weight_packed", take_divisor(tensors))

    def _weights_of(self, tensors: LayerTensors) -> _Weights:
        """The library's order: the layer's name, then the first pattern in sorted order, and then its class."""
        if len(self._kinds) == 1:
            return next(iter(self._kinds))
        if tensors.name in self._targets:
            return self._targets[tensors.name]
        pattern = self._patterns.first_match(tensors.name)
        target = "Linear" if pattern is None else _PATTERN + pattern
        if target not in self._targets:
            raise tensors.error("fits the targets of none of the config_groups, so its scheme is unknown")
        return self._targets[target]


def _read_targets(group: Settings) -> list[str]:
    targets = group.values.get("targets")
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise group.error("targets", "It must be a list of names")
    return targets


def _read_weights(weights: Settings) -> _Weights:
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    bits = weights.choice("num_bits", (4, 8))
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"))
    if strategy == "block":
        block = weights.block("block_structure")
    elif strategy in ("group", "tensor_group"):
        block = 1, weights.group_size("group_size")
    else:
        block = 1 if strategy == "channel" else ALL, ALL
    if is_float and bits == 4:
        block = 1, weights.choice("group_size", (NV_GROUP, MX_GROUP))
    if is_float or bits == 8:
        weights.choice("symmetric", [True], True)
    order = weights.choice("actorder", ("group", "dynamic", True, "weight", "static", False), False)
    return _Weights(is_float, bits, block, weights.flag("symmetric", True), order in ("group", "dynamic", True))


def _integer_layer(tensors: LayerTensors, weights: _Weights) -> Layer:
    shape, read_codes = _take_integer_codes(tensors, weights.bits)
    groups = group_count(shape[0], weights.block[0]), group_count(shape[1], weights.block[1])
    read_scales = take_scales(tensors, ".weight_scale", shape, weights.block, [*FLOATS, "float8_e8m0fnu"])
    take_zeros = tensors.take_if_there if weights.symmetric else tensors.take
    zero_shapes = [groups, (ceil_div(groups[0], 8), groups[1]), *(ONE_VALUE if groups == (1, 1) else ())]
    zeros = take_zeros(".weight_zero_point", ["int8", "int32"] if weights.bits == 4 else ["int8"], *zero_shapes)
    index = (tensors.take if weights.act_order else tensors.take_if_there)(".weight_g_idx", _INDICES, shape[1:])

    def read() -> Plain:
        return Plain(
            f"int{weights.bits}",
            read_codes(),
            read_scales(),
            None if zeros is None else _read_zeros(zeros, groups),
            group_index=read_group_index(index, weights.block[1], groups[1]),
            group_rows=weights.block[0],
            group_size=weights.block[1],
        )

    return tensors.layer(shape, read)


def _take_integer_codes(tensors: LayerTensors, bits: int) -> tuple[tuple[int, ...], Callable[[], Array]]:
    """Codes in words are stored with an offset that makes them unsigned. Codes in bytes are signed."""
    if tensors.has(".weight") and not tensors.has(".weight_packed"):
        signed = tensors.take(".weight", ["int8"], (ANY, ANY))
        return signed.shape, signed.read if bits == 8 else lambda: _read_with_offset(signed)
    n, k = map(int, (shape := tensors.take(".weight_shape", _INDICES, (2,))).read())
    if min(n, k) < 0:
        raise shape.error(f"is {[n, k]}, which is no shape")
    words = tensors.take(".weight_packed", ["int32"], (n, ceil_div(k * bits, 32)))

    def read_bytes() -> Array:
        codes = words.read_bits()
        codes ^= _SIGN_BIT
        return codes.view(np.int8)[:, :k]

    return (n, k), read_bytes if bits == 8 else lambda: _nibbles.read_rows(words, (n, k))


def _read_with_offset(signed: Tensor) -> Array:
    codes = signed.read().reshape(signed.shape or (1,)).view(np.uint8)
    codes += USUAL_ZERO
    return codes


def _read_zeros(zeros: Tensor, groups: tuple[int, int]) -> Array | None:
    in_words = zeros.dtype == "int32"
    shape = (ceil_div(groups[0], 8), groups[1]) if in_words else groups
    if zeros.shape != shape and (in_words or groups != (1, 1)):
        raise zeros.error(f"has the shape {list(zeros.shape)}, and in {zeros.dtype} it must have {list(shape)}")
    values = _nibbles.read_columns(zeros, 4)[: groups[0]] if in_words else _read_with_offset(zeros).reshape(groups)
    return unless_usual(values)
