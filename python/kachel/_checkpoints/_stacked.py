"""Experts whose codes are one tensor of three dimensions, with the float tensor's name.

Some models hold that as [E, K, N]. The codes and the scales are then transposed too.
"""

import numpy as np

from .._plain import Array, Plain
from . import _nibbles
from ._floats import NV_GROUP, ONE_VALUE, SCALES, read_scales
from ._layer import ANY, FLOAT8_FORMATS, FLOATS, Layer, LayerTensors, group_count


def is_stacked(tensors: LayerTensors) -> bool:
    return tensors.has("")


def stacked_float8(tensors: LayerTensors, suffix: str, block: tuple[int, int], transposed: bool) -> Layer:
    codes = tensors.take("", list(FLOAT8_FORMATS), (ANY, ANY, ANY))
    experts, n, k = (codes.shape[0], *codes.shape[:0:-1]) if transposed else codes.shape
    rows, columns = group_count(n, block[0]), group_count(k, block[1])
    # transformers gives a gate and what it gates their own scales, even where one block would hold both.
    has_halves = rows == 1 and not transposed and tensors.take(suffix, SCALES).shape[1:] == (2, columns)
    if has_halves and n and n % 2 == 0:
        rows, block = 2, (n // 2, block[1])
    shapes: list[tuple[int, ...]] = [(experts, columns, rows) if transposed else (experts, rows, columns)]
    shapes += [(experts, rows), (experts, rows, 1)] if columns == 1 else []
    shapes += [(experts,), *ONE_VALUE] if (rows, columns) == (1, 1) else []
    scales = tensors.take(suffix, SCALES, *shapes)

    def read() -> Plain:
        values = read_scales(scales, block)
        if values.size == 1:
            values = np.full((experts, rows, columns), values.ravel()[0])
        elif columns > 1:
            values = _in_rows(values, transposed)
        in_rows, values = _in_rows(codes.read_bits(), transposed), values.reshape(experts, rows, columns)
        return Plain(FLOAT8_FORMATS[codes.dtype], in_rows, values, group_rows=block[0], group_size=block[1])

    return tensors.layer((experts, n, k), read)


def stacked_nvfp4(tensors: LayerTensors) -> Layer:
    """As ModelOpt stores them, which is transposed."""
    pairs = tensors.take("", ["uint8"], (ANY, ANY, ANY))
    experts, k, n = pairs.shape[0], pairs.shape[1] * 2, pairs.shape[2]
    scales = tensors.take("_weight_scale", ["float8_e4m3fn"], (experts, group_count(k, NV_GROUP), n))
    factors = tensors.take("_weight_scale_2", FLOATS, (experts,), *ONE_VALUE)

    def read() -> Plain:
        codes, bits = _nibbles.split(_in_rows(pairs.read(), True)), _in_rows(scales.read_bits(), True)
        global_scale = np.full(experts, factors.read().ravel(), np.float32)
        return Plain("nvfp4", codes, bits, global_scale=global_scale, group_size=NV_GROUP)

    return tensors.layer((experts, n, k), read)


def _in_rows(array: Array, transposed: bool) -> Array:
    return np.ascontiguousarray(array.swapaxes(1, 2)) if transposed else array
