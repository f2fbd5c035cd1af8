"""Checkpoints that NVIDIA's Model Optimizer exports."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .._plain import Plain
from ._floats import (
    MX_BLOCK,
    MX_GROUP,
    NV_GROUP,
    ONE_VALUE,
    PER_ROW,
    PER_TENSOR,
    float8_layer,
    int8_layer,
    mxfp4_layer,
    nvfp4_layer,
    take_factor,
    take_scales,
)
from ._layer import ANY, FLOATS, USUAL_ZERO, Layer, LayerTensors, Reader
from ._scheme import InPlaceScheme
from ._settings import Settings
from ._stacked import is_stacked, stacked_float8, stacked_nvfp4

_MIXED = "mixed_precision"
_USUAL_GROUP = 128


def _float8(tensors: LayerTensors, block: tuple[int, int]) -> Layer:
    """It leaves experts stacked only where the model holds them transposed, as gpt-oss and Llama 4 do."""
    if is_stacked(tensors):
        return stacked_float8(tensors, "_weight_scale", block, transposed=True)
    return float8_layer(tensors, ".weight_scale", block)


def _nvfp4(tensors: LayerTensors, group: int) -> Layer:
    if is_stacked(tensors):
        return stacked_nvfp4(tensors)
    return nvfp4_layer(tensors, ".weight", take_factor(tensors), group)


def _int4(tensors: LayerTensors, group: int) -> Layer:
    """A byte has the signed codes of two neighbouring rows."""
    pairs = tensors.take(".weight", ["uint8"], (ANY, ANY))
    shape = (pairs.shape[0] * 2, pairs.shape[1])
    scales = take_scales(tensors, ".weight_scale", shape, (1, group))
    # A kernel that widens the codes to fp8 divides by this and multiplies by it again.
    tensors.take_if_there(".weight_scale_2", FLOATS, *ONE_VALUE)

    def read() -> Plain:
        octets, codes = pairs.read(), np.empty(shape, np.uint8)
        codes[0::2], codes[1::2] = octets & 0xF, octets >> 4
        codes ^= USUAL_ZERO
        return Plain("int4", codes, scales(), group_size=group)

    return tensors.layer(shape, read)


def _group(settings: Settings) -> int:
    return settings.group_size("group_size") if "group_size" in settings.values else _USUAL_GROUP


def _group_of_nvfp4(settings: Settings) -> int:
    return int(settings.choice("group_size", (NV_GROUP, MX_GROUP), NV_GROUP))


_READERS: dict[str, Callable[[Settings], Reader]] = {
    "fp8": lambda _: partial(_float8, block=PER_TENSOR),
    "fp8_per_channel_per_token": lambda _: partial(_float8, block=PER_ROW),
    "fp8_pb_wo": lambda each: partial(_float8, block=(_group(each), _group(each))),
    "mxfp8": lambda _: partial(_float8, block=MX_BLOCK),
    **dict.fromkeys(("w8a16", "w8a8_sq_per_channel"), lambda _: partial(int8_layer, block=PER_ROW)),
    **dict.fromkeys(("w4a16_awq", "w4a8_awq"), lambda each: partial(_int4, group=_group(each))),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"), lambda _: partial(mxfp4_layer, suffix=".weight")),
    **dict.fromkeys(
        ("nvfp4", "nvfp4_awq", "w4a16_nvfp4", "w4a8_nvfp4_fp8"),
        lambda each: partial(_nvfp4, group=_group_of_nvfp4(each)),
    ),
}


class ModelOpt(InPlaceScheme):
    """Where algorithms are mixed, a layer's tensors show its own, since no two give the same tensors other values."""

    marks = (".weight_scale", ".weight_scale_2")

    def __init__(self, settings: Settings) -> None:
        variants = [settings]
        if settings.choice("quant_algo", [*_READERS, _MIXED]) == _MIXED:
            layers = settings.sections("quantized_layers").values()
            variants = Settings(settings.origin, {}).variants(layers, "quant_algo", "group_size")[1:]
        if not variants:
            raise settings.error("quantized_layers", "It must give each layer's quant_algo")
        self._readers = [_READERS[each.choice("quant_algo", _READERS)](each) for each in variants]

    def layer(self, tensors: LayerTensors) -> Layer:
        return tensors.take_input_scales(tensors.first_fit(self._readers))
