"""Test data, and what float64 makes of it.

Most tests share one layer and few rows, because every other type, alignment or tile is another kernel to compile.
"""

import math

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
FP16 = np.dtype(np.float16)
FP32 = np.dtype(np.float32)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
BF8 = np.dtype(ml_dtypes.float8_e5m2)
INT8 = np.dtype(np.int8)
INT32 = np.dtype(np.int32)
N, K = 48, 256
ALLOWED_ERROR = {BF16: 4e-3, FP16: 6e-4}
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}
GATES = {
    "swiglu": lambda gate, up: gate * (1 + np.tanh(gate / 2)) / 2 * up,
    "geglu_tanh": lambda gate, up: ACTIVATIONS["gelu_tanh"](gate) * up,
    "swiglu_oai": lambda gate, up: GATES["swiglu"](1.702 * np.minimum(gate, 7), np.clip(up, -7, 7) + 1) / 1.702,
}


def normal(shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def integers(shape, dtype=BF16, seed=0):
    """Small enough that every product and sum is exact in float32, so that results can be compared bit for bit."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def codes_and_scales(group_size=128, seed=0):
    """Also returns the values that they stand for."""
    generator = np.random.default_rng(seed)
    width = K if group_size == -1 else group_size
    codes = generator.integers(0, 16, (N, K), dtype=np.uint8)
    scales = 2.0 ** generator.integers(-3, 3, (N, -(-K // width)))
    return codes, scales.astype(BF16), (codes - 8.0) * np.repeat(scales, width, axis=1)[:, :K]


def matmul(a, b):
    return np.asarray(a.astype(np.float64) @ b.astype(np.float64))


def linear(x, weight, bias=None):
    product = matmul(x, weight.T)
    return product if bias is None else product + bias.astype(np.float64)


def relative_error(result, expected):
    assert result.shape == expected.shape
    return np.linalg.norm(result.astype(np.float64) - expected) / np.linalg.norm(expected)


def assert_rounded(result, expected, dtype=BF16):
    """`result` is `expected`, rounded once to `dtype`."""
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.astype(np.float64), expected.astype(dtype).astype(np.float64), strict=True)


def assert_activated(result, sums, activation):
    """For float32 results of exact sums. The two forms of gelu differ by up to 4.7e-4, so this tells them apart."""
    np.testing.assert_allclose(result, ACTIVATIONS[activation](sums), rtol=0, atol=1e-4)


WEIGHT = integers((N, K), seed=100)
BIAS = integers(N, seed=101)
