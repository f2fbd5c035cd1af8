"""Weights in every format as codes and scales, and the values that they stand for, worked out by NumPy alone.

Codes are small and scales are powers of two or small integers, so with a small integer x every sum is exact in float32.
"""

import dataclasses

import numpy as np

import kachel
from reference import BF8, BF16, FP8, FP16, FP32, GATES, K, N, integers

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DEFAULT_GROUPS = {"int4": 128, "mxfp4": 32, "nvfp4": 16, "fp8": -1, "bf8": -1, "int8": -1}
EXPERTS = 4


@dataclasses.dataclass
class Weight:
    format: str
    arrays: dict
    options: dict
    values: np.ndarray

    def on(self, library=None):
        return {name: library.make(array) if library else array for name, array in self.arrays.items()}

    def pack(self, library=None):
        return kachel.pack(format=self.format, **self.on(library), **self.options)


def spread(groups, shape, block, group_index=None):
    """One for each group, as one for each element."""
    rows, columns = (
        np.arange(size) // (size if side == -1 else side) for size, side in zip(shape[-2:], block, strict=True)
    )
    return groups.astype(np.float64)[..., rows, :][..., columns if group_index is None else group_index]


def _codes(format, shape, generator):
    if format in ("int4", "mxfp4", "nvfp4"):
        codes = generator.integers(0, 16, shape, dtype=np.uint8)
        return codes, codes - 8.0 if format == "int4" else E2M1[codes]
    dtype = {"bf16": BF16, "fp16": FP16, "fp8": FP8, "bf8": BF8, "int8": np.int8}[format]
    codes = generator.integers(-7, 8, shape).astype(dtype)
    return codes, codes.astype(np.float64)


def _scales(format, shape, generator):
    exponents = generator.integers(-2, 3, shape)
    if format == "mxfp4":
        return (exponents + 127).astype(np.uint8), 2.0**exponents
    return (2.0**exponents).astype({"nvfp4": FP8, "int4": BF16}.get(format, FP32)), 2.0**exponents


def _two_of_four(shape, generator):
    return (generator.random((*shape[:-1], shape[-1] // 4, 4)).argsort(-1) < 2).reshape(shape)


def make(format, shape=(N, K), *, group_size=None, zeros=False, act_order=False, seed=0, **flags):
    generator = np.random.default_rng(seed)
    codes, values = _codes(format, shape, generator)
    if flags.get("sparse"):
        kept = _two_of_four(shape, generator)
        codes[~kept], values = 0, values * kept
    arrays = {"weight": codes}
    if format not in DEFAULT_GROUPS:
        return Weight(format, arrays, flags, values)

    length = group_size or DEFAULT_GROUPS[format]
    block = length if isinstance(length, tuple) else (1, length)
    groups = shape[:-2] + tuple(
        1 if side == -1 else -(-size // side) for size, side in zip(shape[-2:], block, strict=True)
    )
    arrays["scales"], scales = _scales(format, groups, generator)
    two_level = flags.get("activations") == "int8"
    if two_level:
        scales = arrays["scales"] = generator.integers(1, 8 if zeros else 17, groups, dtype=np.uint8)
        arrays["global_scale"] = (2.0 ** generator.integers(-4, 0, shape[:-1])).astype(FP32)
    if act_order:
        arrays["group_index"] = (generator.permutation(shape[-1]) // block[1]).astype(np.int32)
    if zeros:
        arrays["zeros"] = generator.integers(0, 17, groups, dtype=np.uint8)
        values = codes - spread(arrays["zeros"], shape, block, arrays.get("group_index"))
    if two_level:
        values = values * arrays["global_scale"][..., None]
    if format == "nvfp4":
        arrays["global_scale"] = (0.5 ** np.arange(1, 1 + np.prod(shape[:-2], dtype=int))).astype(FP32)
        values = values * arrays["global_scale"].reshape(*shape[:-2], 1, 1)
    values = values * spread(scales, shape, block, arrays.get("group_index"))
    return Weight(format, arrays, flags | {"group_size": group_size}, values)


# Between them, these have every part and property that a weight can have.
KINDS = {
    "bf16": {"format": "bf16"},
    "int4": {"format": "int4"},
    "int4 with zeros": {"format": "int4", "zeros": True},
    "int4 in act-order": {"format": "int4", "zeros": True, "act_order": True},
    "int4 for int8": {"format": "int4", "activations": "int8"},
    "fp8": {"format": "fp8"},
    "fp8 for the tensor": {"format": "fp8", "group_size": (-1, -1)},
    "fp8 in blocks": {"format": "fp8", "group_size": (32, 128)},
    "bf8": {"format": "bf8"},
    "int8": {"format": "int8"},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
    "sparse": {"format": "bf16", "sparse": True},
    "gated": {"format": "int4", "gated": True},
}


def of_kind(kind, shape=(N, K), seed=0):
    return make(shape=shape, seed=seed, **KINDS[kind])


def quantized(format, shape=(6, K), group_size=-1, seed=0):
    """The codes and scales of an x, and its values."""
    codes = integers(shape, {"fp8": FP8, "bf8": BF8, "int8": np.int8}[format], seed)
    length = shape[-1] if group_size == -1 else group_size
    scales = 2.0 ** np.random.default_rng(seed).integers(-1, 2, (*shape[:-1], -(-shape[-1] // length)))
    return codes, scales.astype(FP32), codes.astype(np.float64) * np.repeat(scales, length, -1)[..., : shape[-1]]


def swiglu(sums):
    return GATES["swiglu"](*np.split(sums, 2, axis=-1))


def grouped_linear(x, values, offsets, bias=None):
    """As far as the last offset."""
    experts = np.repeat(np.arange(len(offsets)), np.diff(offsets, prepend=0))
    sums = np.einsum("mk,mnk->mn", x[: len(experts)].astype(np.float64), values[experts])
    return sums if bias is None else sums + np.broadcast_to(bias.astype(np.float64), values.shape[:2])[experts]
