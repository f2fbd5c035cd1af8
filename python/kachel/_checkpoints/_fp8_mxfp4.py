"""The schemes that are named after their formats: fp8 of DeepSeek and FBGEMM, MXFP8, and gpt-oss's MXFP4."""

import dataclasses
import functools

from .._plain import Plain
from . import _nibbles
from ._floats import E8M0, MX_BLOCK, MX_GROUP, PER_ROW, PER_TENSOR, float8_layer, mxfp4_layer
from ._layer import ANY, FLOAT8_FORMATS, Layer, LayerTensors
from ._scheme import InPlaceScheme, Scheme
from ._settings import Settings
from ._stacked import is_stacked, stacked_float8

_OF_A_MATRIX = (".weight_scale_inv", ".weight_scale", ".qscale_weight", ".scale")
_OF_EXPERTS = ("_scale_inv", "_scale", "_weight_scale")


class Float8(InPlaceScheme):
    """In blocks, or in older checkpoints with one scale for a whole weight. DeepSeek's experts may be in MXFP4."""

    marks = _OF_A_MATRIX[:2]
    _block = PER_TENSOR

    def __init__(self, settings: Settings) -> None:
        if "weight_block_size" in settings.values:
            self._block = settings.block("weight_block_size")

    def layer(self, tensors: LayerTensors) -> Layer:
        codes, suffixes = ("", _OF_EXPERTS) if is_stacked(tensors) else (".weight", _OF_A_MATRIX)
        usual = suffixes[self._block == PER_TENSOR]  # An error names it if the layer has none.
        suffix = tensors.first_of(usual, *suffixes)
        if tensors.take(codes, [*FLOAT8_FORMATS, "int8"]).dtype == "int8":
            return mxfp4_layer(tensors, codes, suffix)
        if not is_stacked(tensors):
            return float8_layer(tensors, suffix, self._block)
        readers = [
            functools.partial(stacked_float8, suffix=suffix, block=self._block, transposed=each)
            for each in (False, True)
        ]
        return dataclasses.replace(tensors.first_fit(readers), orient=lambda transposed: readers[transposed](tensors))


class Mxfp8(Float8):
    _block = MX_BLOCK


class Fbgemm(InPlaceScheme):
    """Its stacked experts are those of Llama 4, which are transposed."""

    marks = (".weight_scale",)

    def __init__(self, settings: Settings) -> None:
        """There is nothing to choose."""

    def layer(self, tensors: LayerTensors) -> Layer:
        if is_stacked(tensors):
            return stacked_float8(tensors, "_scale", PER_ROW, transposed=True)
        return float8_layer(tensors, ".weight_scale", PER_ROW)


class Mxfp4(Scheme):
    marks = ("_blocks", "_scales")

    def __init__(self, settings: Settings) -> None:
        """There is nothing to choose."""

    def layer(self, tensors: LayerTensors) -> Layer:
        blocks = tensors.take("_blocks", ["uint8"], (ANY, ANY, ANY, MX_GROUP // 2), (ANY, ANY, MX_GROUP // 2))
        scales = tensors.take("_scales", E8M0, blocks.shape[:-1])
        shape = (*blocks.shape[:-2], blocks.shape[-2] * MX_GROUP)
        return tensors.layer(
            shape, lambda: Plain("mxfp4", _nibbles.read_rows(blocks, shape), scales.read_bits(), group_size=MX_GROUP)
        )
