"""grouped_linear, and weights of several experts."""

import numpy as np
import pytest

import formats
import kachel
from formats import EXPERTS
from reference import BF16, BIAS, FP32, INT32, K, N, assert_rounded, integers

SHAPE = (EXPERTS, N, K)
X = integers((12, K))
OFFSETS = np.array([3, 3, 4, 12], INT32)
BIASES = integers((EXPERTS, N), seed=2)
WEIGHT = formats.make("int4", SHAPE)


@pytest.mark.parametrize("kind", ["bf16", "int4", "int4 in act-order", "fp8 in blocks", "fp8 for the tensor", "nvfp4"])
def test_each_expert_has_its_own_parts(library, kind):
    weight = formats.of_kind(kind, SHAPE)
    w = weight.pack(library)
    assert w.shape == SHAPE
    assert_rounded(library.read(w.unpack()), weight.values, FP32)
    y = kachel.grouped_linear(library.make(X), w, library.make(OFFSETS))
    assert_rounded(library.read(y), formats.grouped_linear(X, weight.values, OFFSETS))


@pytest.mark.parametrize("bias", [BIAS, BIASES], ids=["shared", "own"])
def test_bias(library, bias):
    y = kachel.grouped_linear(library.make(X), WEIGHT.pack(library), library.make(OFFSETS), library.make(bias))
    assert_rounded(library.read(y), formats.grouped_linear(X, WEIGHT.values, OFFSETS, bias))


@pytest.mark.parametrize(
    ("offsets", "taken_as"),
    [
        ([0, 5, 5, 5], [0, 5, 5, 5]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([-3, 7, 2, 9], [0, 7, 7, 9]),
        ([4, 2**31 - 1, 5, 99], [4, 12, 12, 12]),
    ],
    ids=["first and last empty", "all empty", "falling", "past the end"],
)
def test_rows_past_the_last_offset_are_neither_read_nor_written(writable_library, offsets, taken_as):
    make, end = writable_library.make, taken_as[-1]
    x, buffer = X.copy(), make(np.full((14, N), 7, BF16))
    x[end:] = np.nan
    kachel.grouped_linear(make(x), WEIGHT.pack(writable_library), make(np.array(offsets, INT32)), out=buffer[1:13])
    expected = np.full((14, N), 7.0)
    expected[1 : 1 + end] = formats.grouped_linear(X, WEIGHT.values, taken_as)
    assert_rounded(writable_library.read(buffer), expected)


@pytest.mark.parametrize("end", [0, 5])
def test_a_new_result_has_zeros_past_the_last_offset(monkeypatch, end):
    monkeypatch.setattr(np, "empty", lambda shape, dtype: np.full(shape, 7, dtype))
    y = kachel.grouped_linear(X, WEIGHT.pack(), np.array([0, 0, end, end], INT32), BIAS)
    assert_rounded(y[:end], formats.grouped_linear(X, WEIGHT.values, [0, 0, end, end], BIAS))
    assert not y[end:].any()


def test_experts_need_not_be_evenly_spaced():
    """As where a model stores them as [E, K, N]."""
    codes, scales, bias = (np.ascontiguousarray(array.mT).mT for array in (*WEIGHT.arrays.values(), BIASES))
    y = kachel.grouped_linear(X, kachel.pack(codes, "int4", scales=scales), np.repeat(OFFSETS, 2)[::2], bias)
    assert_rounded(y, formats.grouped_linear(X, WEIGHT.values, OFFSETS, BIASES))


@pytest.mark.parametrize(("shape", "group_size"), [((EXPERTS,), (-1, -1)), ((EXPERTS, N), -1)])
def test_plain_shapes_of_scales(shape, group_size):
    weight = formats.make("fp8", SHAPE, group_size=group_size)
    w = kachel.pack(weight.arrays["weight"], "fp8", scales=weight.arrays["scales"].reshape(shape))
    assert w.group_size == group_size
    assert_rounded(w.unpack(), weight.values, FP32)


def test_one_scale_for_all_experts():
    codes = formats.make("fp8", SHAPE).arrays["weight"]
    assert_rounded(kachel.pack(codes, "fp8", scales=np.array(0.5, FP32)).unpack(), codes.astype(FP32) / 2, FP32)


def test_quantized_x_and_swiglu(library):
    weight = formats.make("fp8", SHAPE, gated=True)
    codes, scales, values = formats.quantized("fp8", X.shape)
    x = kachel.Quantized(library.make(codes), library.make(scales / 64), "fp8")
    options = {"activation": "swiglu", "out_dtype": "fp32"}
    y = kachel.grouped_linear(x, weight.pack(library), library.make(OFFSETS), library.make(BIASES), **options)
    expected = formats.swiglu(formats.grouped_linear(values / 64, weight.values, OFFSETS, BIASES))
    np.testing.assert_allclose(library.read(y), expected, rtol=1e-5, atol=1e-4)


def test_update():
    w, new = WEIGHT.pack(), formats.make("int4", SHAPE, seed=1)
    with pytest.raises(ValueError, match=r"weight has shape \(2, 96, 256\)"):
        w.update(**{name: array.reshape(2, 2 * N, -1) for name, array in new.arrays.items()})
    w.update(**new.arrays)
    assert_rounded(w.unpack(), new.values, FP32)


BAD_CALLS = {
    "x has three dimensions": (
        {"x": X[None], "out": None},
        ValueError,
        r"x has shape \(1, 12, 256\): it must be \[M, K\]",
    ),
    "offsets is None": ({"offsets": None}, TypeError, "offsets is of type NoneType"),
    "offsets is a list": ({"offsets": OFFSETS.tolist()}, TypeError, "offsets is of type list"),
    "offsets is int64": ({"offsets": OFFSETS.cumsum()}, ValueError, "offsets has dtype int64: convert it to int32"),
    "offsets begins with a zero": ({"offsets": np.insert(OFFSETS, 0, 0)}, ValueError, r"offsets.*\b5\b"),
    "bias is flattened": ({"bias": BIASES.ravel()}, ValueError, r"bias has shape \(192,\).*\(48,\), or \(4, 48\)"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_grouped_linear_refuses(name):
    change, error, message = BAD_CALLS[name]
    out = np.full((12, N), 7, BF16)
    with pytest.raises(error, match=message):
        kachel.grouped_linear(**{"x": X, "w": WEIGHT.pack(), "offsets": OFFSETS, "out": out} | change)
    assert (out == 7).all()


def test_each_call_names_the_other_for_its_kind_of_weight():
    with pytest.raises(ValueError, match="use grouped_linear"):
        kachel.linear(X, WEIGHT.pack())
    with pytest.raises(ValueError, match="or use linear"):
        kachel.grouped_linear(X, formats.make("int4").pack(), OFFSETS)
