"""Checkpoints of 8-bit and 4-bit floats: DeepSeek's blocks, gpt-oss's MXFP4 and NVIDIA's ModelOpt."""

from collections.abc import Callable

import numpy as np

from .._pack_arguments import ALL
from .._plain import Array, Plain
from . import _nibbles
from ._layer import ANY, FLOAT8_FORMATS, FLOATS, Layer, LayerTensors, group_count
from ._scheme import Scheme
from ._settings import Settings
from ._tensor import Tensor

E8M0 = ("uint8", "float8_e8m0fnu")
MX_GROUP, NV_GROUP = 32, 16
ONE_VALUE = ((), (1,), (1, 1))


def take_scales(
    tensors: LayerTensors, suffix: str, shape: tuple[int, ...], block: tuple[int, int]
) -> Callable[[], Array]:
    """Scales in a wide float, or as powers of two."""
    rows, columns = map(group_count, shape, block)
    other_shapes = ONE_VALUE if (rows, columns) == (1, 1) else [(rows,)] if columns == 1 else []
    scales = tensors.take(suffix, [*FLOATS, "float8_e8m0fnu"], (rows, columns), *other_shapes)
    return lambda: scales.read().reshape(rows, columns).astype(scales.dtype if scales.dtype in FLOATS else np.float32)


def float8_layer(tensors: LayerTensors, scale_suffix: str, block: tuple[int, int]) -> Layer:
    codes = tensors.take(".weight", list(FLOAT8_FORMATS), (ANY, ANY))
    read_scales = take_scales(tensors, scale_suffix, codes.shape, block)
    format = FLOAT8_FORMATS[codes.dtype]
    return tensors.layer(
        codes.shape, lambda: Plain(format, codes.read_bits(), read_scales(), group_rows=block[0], group_size=block[1])
    )


def float4_layer(tensors: LayerTensors, suffix: str, read_global_scale: Callable[[], Array] | None) -> Layer:
    """nvfp4 if it has a global scale, and otherwise mxfp4."""
    pairs = tensors.take(suffix, ["uint8"], (ANY, ANY))
    n, k = pairs.shape[0], pairs.shape[1] * 2
    format, group_size = ("nvfp4", NV_GROUP) if read_global_scale else ("mxfp4", MX_GROUP)
    scale_types = ["float8_e4m3fn", "uint8"] if read_global_scale else E8M0
    scales = tensors.take(".weight_scale", scale_types, (n, group_count(k, group_size)))

    def read() -> Plain:
        codes, global_scale = _nibbles.read_rows(pairs, (n, k)), read_global_scale() if read_global_scale else None
        return Plain(format, codes, scales.read_bits(), global_scale=global_scale, group_size=group_size)

    return tensors.layer((n, k), read)


def read_one_float(tensor: Tensor) -> Array:
    return tensor.read().astype(np.float32).reshape(1)


class Float8(Scheme):
    """In blocks, or in older checkpoints with one scale for a whole weight."""

    marks = (".weight_scale_inv", ".weight_scale")

    def __init__(self, settings: Settings) -> None:
        self._block = settings.block("weight_block_size") if "weight_block_size" in settings.values else (ALL, ALL)

    def layer(self, tensors: LayerTensors) -> Layer:
        suffix = ".weight_scale" if tensors.has(".weight_scale") else ".weight_scale_inv"
        return float8_layer(tensors, suffix, self._block)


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


class ModelOpt(Scheme):
    marks = (".weight_scale", ".weight_scale_2")

    def __init__(self, settings: Settings) -> None:
        self._algorithm = settings.choice("quant_algo", ("nvfp4", "fp8"))

    def layer(self, tensors: LayerTensors) -> Layer:
        if tensors.has(".pre_quant_scale"):
            raise tensors.error("has a pre_quant_scale, and Kachel does not support scaling the activations first")
        if self._algorithm == "fp8":
            return float8_layer(tensors, ".weight_scale", (ALL, ALL))
        factor = tensors.take(".weight_scale_2", FLOATS, *ONE_VALUE)
        return float4_layer(tensors, ".weight", lambda: read_one_float(factor))
