"""The operators from Python: shapes, frameworks and bad calls. tests/ops has their arithmetic at every length."""

import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest

import kachel
from reference import BF8, BF16, FP8, FP32, INT8, INT32, normal

COLS = 1024
X = normal((2, 3, COLS))
WEIGHT, BIAS = normal(COLS, seed=1), normal(COLS, seed=2)


def bits(library, array):
    """Not every framework hands its float8 to NumPy."""
    if hasattr(library, "torch"):
        array = array.view(library.torch.uint8)
    return library.read(array).view(np.uint8)


def wide(array):
    return np.asarray(array).astype(np.float64)


def softmax(x):
    powers = np.exp(wide(x) - wide(x).max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def rms_norm(x, eps=1e-5):
    return wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + eps)


def assert_bf16_of(result, expected):
    assert (result.dtype, result.shape) == (BF16, expected.shape)
    np.testing.assert_allclose(wide(result), expected, rtol=2**-8, atol=1e-6)


def assert_quantized(library, q, values, code_type, top, step):
    """`step` is the distance between neighbouring codes, relative to the largest."""
    groups = values.reshape(*values.shape[:-1], -1, COLS if q.group_size == -1 else q.group_size)
    scales = library.read(q.scales)
    assert (scales.dtype, tuple(q.codes.shape)) == (FP32, values.shape)
    np.testing.assert_allclose(scales, np.abs(groups).max(-1) / top, rtol=2e-6)
    codes = wide(bits(library, q.codes).view(code_type)).reshape(groups.shape)
    assert np.abs(codes - groups / scales[..., None]).max() <= top * step * 0.5001


@pytest.mark.parametrize(
    ("format", "group_size", "code_type", "top", "step"),
    [
        ("fp8", None, FP8, 448, 1 / 14),
        ("fp8", 128, FP8, 448, 1 / 14),
        ("bf8", -1, BF8, 57344, 1 / 7),
        ("int8", -1, INT8, 127, 1 / 127),
    ],
)
def test_quantize(library, format, group_size, code_type, top, step):
    q = kachel.quantize(library.make(X), format, group_size)
    assert (type(q), q.format, q.group_size) == (kachel.Quantized, format, group_size or -1)
    assert isinstance(q.codes, library.array_class)
    assert code_type.name in str(q.codes.dtype) or (type(library).__name__ == "CuPy" and q.codes.dtype == np.uint8)
    assert_quantized(library, q, wide(X), code_type, top, step)


def test_codes_are_bytes_without_ml_dtypes():
    code = """
import sys; sys.modules["ml_dtypes"] = None
import kachel, numpy as np
q = kachel.quantize(np.array([2, -1, 0], np.float32), "fp8")
assert q.codes.dtype == np.uint8 and q.codes.tolist() == [0x7E, 0xF6, 0], q
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pickled_quantized_names_no_private_module():
    q = kachel.Quantized(np.zeros((2, 64), np.int8), np.ones((2, 1), np.float32), "int8")
    assert b"_quantized" not in pickle.dumps(q)
    assert pickle.loads(pickle.dumps(q)).format == "int8"


def test_quantized_by_hand():
    q = kachel.Quantized(np.zeros((2, 64), np.int8), np.ones((2, 1), np.float32), "int8", None)
    assert q.group_size == -1
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.format = "fp8"
    with pytest.raises(ValueError, match="format is 'int4'"):
        kachel.Quantized(q.codes, q.scales, "int4", -1)


def test_row_operators(library):
    x, weight, bias = map(library.make, (X, WEIGHT, BIAS))
    centred = wide(X) - wide(X).mean(-1, keepdims=True)
    assert_bf16_of(library.read(kachel.softmax(x)), softmax(X))
    assert_bf16_of(library.read(kachel.rms_norm(x, weight, eps=0.5)), rms_norm(X, 0.5) * wide(WEIGHT))
    assert_bf16_of(library.read(kachel.layer_norm(x, weight, bias)), rms_norm(centred) * wide(WEIGHT) + wide(BIAS))


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min"])
def test_reduce(library, reduction):
    for values in (X, X[0, 0]):
        result = library.read(kachel.reduce(library.make(values), reduction, out_dtype="fp32"))
        assert (result.dtype, result.shape) == (FP32, values.shape[:-1])
        np.testing.assert_allclose(result, getattr(wide(values), reduction)(-1), atol=2e-5)


@pytest.mark.parametrize("renormalize", [False, True])
def test_topk_softmax(library, renormalize):
    values, indices = map(library.read, kachel.topk_softmax(library.make(X), 4, renormalize=renormalize))
    assert (values.dtype, indices.dtype) == (FP32, INT32)
    np.testing.assert_array_equal(indices, np.argsort(-wide(X), kind="stable")[..., :4])
    top = np.take_along_axis(softmax(X), indices, -1)
    np.testing.assert_allclose(values, top / top.sum(-1, keepdims=True) if renormalize else top, rtol=3e-6)


def test_add_rms_norm_quantize(library):
    residual = normal(X.shape, seed=3)
    q, total = kachel.add_rms_norm_quantize(*map(library.make, (X, residual, WEIGHT)), "fp8")
    np.testing.assert_array_equal(library.read(total), X + residual)
    assert_quantized(library, q, rms_norm(X + residual) * wide(WEIGHT), FP8, 448, 1 / 14)


@pytest.mark.parametrize("shape", [(8, 16), (2, 1, 3, 8, 16), (0, 8, 16), (2, 0, 16)])
def test_transpose(library, shape):
    values = normal(shape)
    np.testing.assert_array_equal(library.read(kachel.transpose(library.make(values))), values.swapaxes(-1, -2))


def test_leading_dimensions_that_do_not_merge(writable_library):
    library, values = writable_library, normal((2, 4, 8, COLS))
    part = (slice(None), slice(1, 4))
    x = library.make(values)[part]
    for call, expected in [
        (kachel.softmax, softmax(values[part])),
        (kachel.transpose, wide(values[part]).swapaxes(-1, -2)),
        (lambda x, out: kachel.reduce(x, "max", out=out), wide(values[part]).max(-1)),
    ]:
        buffer = library.make(np.zeros((2, 4, *expected.shape[2:]), BF16))
        out = buffer[part]
        assert call(x, out=out) is out
        assert_bf16_of(library.read(buffer)[part], expected)
        assert not library.read(buffer)[:, 0].any()
    assert_quantized(library, kachel.quantize(x, "int8"), wide(values[part]), INT8, 127, 1 / 127)
    with pytest.raises(ValueError, match=r"out .* overlaps x"):
        kachel.softmax(x, out=x)


def test_odd_rows_behave_as_in_pytorch(torch_library):
    torch = torch_library.torch
    rows = normal((8, COLS), FP32)
    rows[0], rows[1, 1:], rows[2, 5], rows[3, 5], rows[4], rows[5] = -np.inf, -np.inf, np.inf, np.nan, 0, 3e4
    rows[6] *= 1e15
    rows[7] *= 1e30
    x, weight, bias = (torch_library.make(each.astype(BF16)) for each in (rows, WEIGHT, BIAS))
    functional = torch.nn.functional
    torch.testing.assert_close(kachel.softmax(x), x.softmax(-1), equal_nan=True)
    torch.testing.assert_close(kachel.reduce(x, "max"), x.amax(-1), equal_nan=True)
    expected = functional.rms_norm(x.float(), [COLS], weight.float(), 1e-5).bfloat16()
    torch.testing.assert_close(kachel.rms_norm(x, weight), expected, equal_nan=True)
    # What PyTorch makes of a variance that overflows depends on its device.
    expected = functional.layer_norm(x[:7].float(), [COLS], weight.float(), bias.float()).bfloat16()
    torch.testing.assert_close(kachel.layer_norm(x, weight, bias), torch.vstack([expected, bias]), equal_nan=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kachel.quantize(X, "int4"), "format is 'int4': use one of 'fp8'"),
        (lambda: kachel.quantize(X, "fp8", 48), "group_size is 48.* multiple of 32"),
        (lambda: kachel.quantize(X, "fp8", 64.0), "group_size is 64.0"),
        (lambda: kachel.quantize(X.astype(INT8), "fp8"), "x has type int8"),
        (lambda: kachel.softmax(np.array(1, FP32)), r"x has shape \(\)"),
        (lambda: kachel.softmax(np.broadcast_to(X[0, 0], (2**31, COLS))), r"2\^31"),
        (lambda: kachel.softmax(X, out=X[0].copy()), r"out has shape \(3, 1024\)"),
        (lambda: kachel.softmax(X, out=X), "overlaps x"),
        (lambda: kachel.transpose(WEIGHT), "2 or more dimensions"),
        (lambda: kachel.reduce(X, "median"), "reduction is 'median'"),
        (lambda: kachel.reduce(X[..., :0], "max"), "no max or min"),
        (lambda: kachel.topk_softmax(X, 1025), "k is 1025"),
        (lambda: kachel.rms_norm(X, WEIGHT[1:]), r"weight has shape \(1023,\)"),
        (lambda: kachel.layer_norm(X, bias=X), "bias has shape"),
        (lambda: kachel.layer_norm(X, eps=float("nan")), "eps is nan"),
        (lambda: kachel.add_rms_norm_quantize(X, X[0], None, "fp8"), "residual has shape"),
        (lambda: kachel.add_rms_norm_quantize(X, X.astype(FP32), None, "fp8"), "residual has type fp32"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call()
