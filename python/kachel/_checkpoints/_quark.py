"""Checkpoints that AMD's Quark exports."""

from fnmatch import fnmatchcase
from functools import partial

from .._plain import Array, Plain
from . import _limits, _nibbles
from ._floats import (
    MX_GROUP,
    NV_GROUP,
    PER_ROW,
    PER_TENSOR,
    float8_layer,
    int8_layer,
    mxfp4_layer,
    nvfp4_layer,
    take_factor,
)
from ._gptq_awq import read_interleaved
from ._layer import ANY, FLOATS, USUAL_ZERO, Layer, LayerTensors, Reader, group_count, unless_usual
from ._scheme import InPlaceScheme
from ._settings import Settings
from ._tensor import Tensor

_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")


class Quark(InPlaceScheme):
    marks = (".weight_scale", ".weight_scale_2", ".weight_zero_point")

    def __init__(self, settings: Settings) -> None:
        export = settings.section("export")
        export.choice("weight_format", ["real_quantized"], "real_quantized")
        self._interleaved = export.choice("pack_method", ("reorder", "order"), "reorder") == "reorder"
        _refuse_rotations(settings)
        self._by_name = settings.sections("layer_quant_config")
        self._patterns = [name for name in self._by_name if set(name) & set("*?[")]
        if len(self._patterns) > _limits.VARIANTS or any(len(each) > _limits.NAME_LENGTH for each in self._patterns):
            most = f"{_limits.VARIANTS} patterns of {_limits.NAME_LENGTH} characters"
            raise settings.error("layer_quant_config", f"It may have {most}")
        by_class = settings.sections("layer_type_quant_config")
        self._usual = by_class.get("Linear") or settings.section("global_quant_config")

    def layer(self, tensors: LayerTensors) -> Layer:
        if tensors.has(".input_rotation"):
            raise tensors.error("has an input_rotation, and Kachel does not support rotated activations")
        return self._reader(self._settings_of(tensors.name))(tensors)

    def _settings_of(self, name: str) -> Settings:
        """The library's order: the layer's name, then the first pattern, and then its class."""
        if name not in self._by_name:
            name = next((each for each in self._patterns if fnmatchcase(name, each)), name)
        return self._by_name.get(name, self._usual)

    def _reader(self, layer: Settings) -> Reader:
        if isinstance(layer.values.get("weight"), list):
            _check_nvfp4(layer)
            return lambda tensors: nvfp4_layer(tensors, ".weight", take_factor(tensors))
        weight = layer.section("weight")
        dtype = weight.choice("dtype", ("fp8_e4m3", "fp8_e5m2", "fp4", "int8", "int4", "uint4"))
        if dtype == "fp4":
            weight.choice("scale_format", ["e8m0"])
            weight.choice("group_size", [MX_GROUP])
            _block(weight, "per_group")
            return partial(mxfp4_layer, suffix=".weight")
        weight.choice("scale_format", ("e8m0", "float32"), "float32")
        if dtype == "int8":
            weight.choice("symmetric", [True], True)
            return partial(_int8, block=_block(weight, "per_tensor", "per_channel"))
        if dtype.endswith("int4"):
            return partial(self._int4, group=_block(weight, "per_group")[1], is_signed=dtype == "int4")
        block = _block(weight, "per_tensor", "per_channel", "per_group", "per_block")
        return partial(float8_layer, scale_suffix=".weight_scale", block=block)

    def _int4(self, tensors: LayerTensors, group: int, is_signed: bool) -> Layer:
        """These are AWQ's tensors under other names."""
        words = tensors.take(".weight", ["int32"], (ANY, ANY))
        k, n = words.shape[0], words.shape[1] * 8
        scales = tensors.take(".weight_scale", FLOATS, (group_count(k, group), n))
        zeros = tensors.take(".weight_zero_point", ["int32"], (group_count(k, group), n // 8))

        def unpack(tensor: Tensor) -> Array:
            shape = (tensor.shape[0], n)
            codes = read_interleaved(tensor) if self._interleaved else _nibbles.read_rows(tensor, shape)
            codes ^= USUAL_ZERO if is_signed else 0
            return codes.T

        return tensors.layer(
            (n, k), lambda: Plain("int4", unpack(words), scales.read().T, unless_usual(unpack(zeros)), group_size=group)
        )


def _int8(tensors: LayerTensors, block: tuple[int, int]) -> Layer:
    zeros = tensors.take_if_there(".weight_zero_point", ["int8", "int32"])
    if zeros is not None and zeros.read().any():
        raise zeros.error("has zero points other than 0, and Kachel supports 8 bits only where symmetric")
    return int8_layer(tensors, block)


def _block(weight: Settings, *supported: str) -> tuple[int, int]:
    scheme = weight.choice("qscheme", supported)
    if scheme == "per_tensor":
        return PER_TENSOR
    if scheme == "per_block":
        return weight.block("block_size")
    weight.choice("ch_axis", (0, -2) if scheme == "per_channel" else (1, -1))
    return PER_ROW if scheme == "per_channel" else (1, weight.group_size("group_size"))


def _check_nvfp4(layer: Settings) -> None:
    """Its first stage quantises the weight, and its second the first one's scales."""
    stages = layer.values["weight"]
    if len(stages) != 2 or not all(isinstance(each, dict) for each in stages):
        raise layer.error("weight", "Of the schemes in stages, Kachel supports NVFP4")
    codes, scales = (Settings(layer.origin, each) for each in stages)
    codes.choice("dtype", ["fp4"])
    codes.choice("group_size", [NV_GROUP])
    _block(codes, "per_group")
    scales.choice("dtype", ["fp8_e4m3"])
    scales.choice("is_scale_quant", [True])


def _refuse_rotations(settings: Settings) -> None:
    """Those that are folded into the weights need nothing more."""
    algorithms = settings.values.get("algo_config")
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if isinstance(algorithm, dict):
            for key in _ONLINE_ROTATIONS:
                Settings(settings.origin, algorithm).refuse(key, "rotated activations")
