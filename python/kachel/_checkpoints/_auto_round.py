"""Checkpoints in Intel's auto-round format, which borrows the tensors of GPTQ, AWQ and compressed-tensors."""

import functools

from ._floats import MX_BLOCK, PER_ROW, PER_TENSOR, float8_layer, mxfp4_layer, nvfp4_layer, take_divisor
from ._gptq_awq import VARYING, Awq, Gptq, is_quantised
from ._layer import Layer, LayerTensors
from ._scheme import Scheme
from ._settings import Settings

_WITH_OFFSET = ("auto_round:auto_gptq", "auto_round:gptq")
_WITHOUT_OFFSET = ("auto_round", "auto_round:gptqmodel")
_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_OF_FLOATS = ("auto_round:llm_compressor", "auto_round:fp8_static", "auto_round:fp8")
_INTEGERS = ("int", "int_sym", "int_asym")
_FLOATS = ("fp", "fp8", "mx_fp", "mx_fp4", "mx_fp8", "mx_fp_rceil", "nv_fp", "nv_fp4")


class AutoRound(Scheme):
    """`extra_config` has other settings for some layers. A layer's tensors show which it has."""

    marks = (*Gptq.marks, ".weight_packed", ".weight_scale", ".weight_global_scale")

    def __init__(self, settings: Settings) -> None:
        for key in ("rotation_config", "spinquant_config"):
            settings.refuse(key, "rotated activations")
        # Early releases do not name it, and only a symmetric layer has the same values either way.
        unnamed = _WITH_OFFSET[0] if settings.flag("sym") and "awq" not in str(settings.values.get("backend")) else None
        packing = settings.choice("packing_format", (*_WITH_OFFSET, *_WITHOUT_OFFSET, *_AWQ, *_OF_FLOATS), unnamed)
        variants = settings.variants(settings.sections("extra_config").values(), *VARYING, "data_type")
        integers = []
        for each in filter(is_quantised, variants):
            each.choice("bits", (4, 8))
            if each.choice("data_type", (*_INTEGERS, *_FLOATS), "int") in _INTEGERS:
                integers.append(each)
        self._integers: Scheme | None = None
        if integers and packing in _AWQ:
            self._integers = Awq(Settings(settings.origin, {}), integers)
        elif integers and packing not in _OF_FLOATS:
            version = "gptq" if packing in _WITH_OFFSET else "gptq_v2"
            self._integers = Gptq(Settings(settings.origin, {"format": version}), integers)

    def layer(self, tensors: LayerTensors) -> Layer:
        if any(map(tensors.has, Gptq.marks)):
            if self._integers is None:
                raise tensors.error("has the tensors of integer codes, which its config does not provide for")
            return self._integers.layer(tensors)
        if tensors.has(".weight_global_scale"):
            return nvfp4_layer(tensors, ".weight_packed", take_divisor(tensors))
        if tensors.has(".weight_packed"):
            return mxfp4_layer(tensors, ".weight_packed")
        read = functools.partial(float8_layer, scale_suffix=".weight_scale")
        return tensors.first_fit([functools.partial(read, block=each) for each in (PER_TENSOR, PER_ROW, MX_BLOCK)])
