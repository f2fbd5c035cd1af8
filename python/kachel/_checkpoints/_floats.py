"""Layers of 8-bit codes and of 4-bit floats, which most tools store alike."""

from collections.abc import Callable, Sequence

import numpy as np

from .._pack_arguments import ALL
from .._plain import Array, Plain
from . import _nibbles
from ._layer import ANY, FLOAT8_FORMATS, FLOATS, Layer, LayerTensors, group_count
from ._tensor import Tensor

E8M0 = ("uint8", "float8_e8m0fnu")
SCALES = (*FLOATS, *E8M0)
MX_GROUP, NV_GROUP = 32, 16
PER_TENSOR, PER_ROW, MX_BLOCK = (ALL, ALL), (1, ALL), (1, MX_GROUP)
ONE_VALUE = ((), (1,), (1, 1))


def read_scales(scales: Tensor, block: tuple[int, int]) -> Array:
    """Powers of two become floats. Where each row has its own, bfloat16 holds them exactly in half the room."""
    import ml_dtypes

    if scales.dtype in FLOATS:
        return scales.read()
    powers: Array = scales.read_bits().view(ml_dtypes.float8_e8m0fnu)
    return powers.astype(ml_dtypes.bfloat16 if block[0] == 1 else np.float32)


def take_scales(
    tensors: LayerTensors, suffix: str, shape: tuple[int, ...], block: tuple[int, int], dtypes: Sequence[str] = FLOATS
) -> Callable[[], Array]:
    """ModelOpt's blocks have two more dimensions of 1."""
    rows, columns = map(group_count, shape, block)
    other_shapes = ONE_VALUE if (rows, columns) == (1, 1) else [(rows,)] if columns == 1 else []
    scales = tensors.take(suffix, dtypes, (rows, columns), *other_shapes, (rows, 1, columns, 1))
    return lambda: read_scales(scales, block).reshape(rows, columns)


def float8_layer(tensors: LayerTensors, scale_suffix: str, block: tuple[int, int]) -> Layer:
    codes = tensors.take(".weight", list(FLOAT8_FORMATS), (ANY, ANY))
    scales = take_scales(tensors, scale_suffix, codes.shape, block, SCALES)
    format = FLOAT8_FORMATS[codes.dtype]
    return tensors.layer(
        codes.shape, lambda: Plain(format, codes.read_bits(), scales(), group_rows=block[0], group_size=block[1])
    )


def int8_layer(tensors: LayerTensors, block: tuple[int, int]) -> Layer:
    codes = tensors.take(".weight", ["int8"], (ANY, ANY))
    scales = take_scales(tensors, ".weight_scale", codes.shape, block)
    return tensors.layer(
        codes.shape, lambda: Plain("int8", codes.read(), scales(), group_rows=block[0], group_size=block[1])
    )


def mxfp4_layer(tensors: LayerTensors, suffix: str, scale_suffix: str = ".weight_scale") -> Layer:
    """DeepSeek calls the pairs of codes int8."""
    pairs = tensors.take(suffix, ["uint8", "int8"], (ANY, ANY) if suffix else (ANY, ANY, ANY))
    shape = (*pairs.shape[:-1], pairs.shape[-1] * 2)
    scales = tensors.take(scale_suffix, E8M0, (*shape[:-1], group_count(shape[-1], MX_GROUP)))
    return tensors.layer(
        shape, lambda: Plain("mxfp4", _nibbles.read_rows(pairs, shape), scales.read_bits(), group_size=MX_GROUP)
    )


def nvfp4_layer(tensors: LayerTensors, suffix: str, read_factor: Callable[[], Array], group: int = NV_GROUP) -> Layer:
    """A longer group, which must be a multiple of nvfp4's, becomes several with the same scale."""
    pairs = tensors.take(suffix, ["uint8"], (ANY, ANY))
    n, k = pairs.shape[0], pairs.shape[1] * 2
    scale_types = ["float8_e4m3fn", "uint8"] if group == NV_GROUP else ["float8_e4m3fn"]
    scales = tensors.take(".weight_scale", scale_types, (n, group_count(k, group)))

    def read() -> Plain:
        repeated = scales.read_bits().repeat(group // NV_GROUP, axis=1)[:, : group_count(k, NV_GROUP)]
        codes = _nibbles.read_rows(pairs, (n, k))
        return Plain("nvfp4", codes, repeated, global_scale=read_factor(), group_size=NV_GROUP)

    return tensors.layer((n, k), read)


def take_factor(tensors: LayerTensors) -> Callable[[], Array]:
    """nvfp4's global scale, as ModelOpt and Quark store it."""
    factor = tensors.take(".weight_scale_2", FLOATS, *ONE_VALUE)
    return lambda: factor.read().astype(np.float32).reshape(1)


def take_divisor(tensors: LayerTensors) -> Callable[[], Array]:
    """nvfp4's global scale, from its reciprocal, which compressed-tensors and auto-round store."""
    divisor = tensors.take(".weight_global_scale", FLOATS, *ONE_VALUE)

    def read() -> Array:
        value = divisor.read().astype(np.float32).reshape(1)
        if not np.finfo(np.float32).tiny <= abs(value[0]) < np.inf:
            raise divisor.error(f"is {value[0]}, by which the scales cannot be divided")
        return np.reciprocal(value)

    return read
