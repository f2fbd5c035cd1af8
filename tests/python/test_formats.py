"""Every weight format, 8-bit activations and the fused gate."""

import ml_dtypes
import numpy as np
import pytest

import formats
import kachel
import reference
from reference import BF16, BIAS, FP8, FP32, INT8, K, N, assert_rounded, integers, normal

X = integers((6, K))
each_kind = pytest.mark.parametrize("kind", formats.KINDS)


@each_kind
def test_given_parts_unpack_and_multiply_exactly(library, kind):
    weight = formats.of_kind(kind)
    w = weight.pack(library)
    assert (w.shape, w.format, w.sparse, w.gated) == ((N, K), weight.format, kind == "sparse", kind == "gated")
    assert_rounded(library.read(w.unpack()), weight.values, FP32)
    y = kachel.linear(library.make(X), w, library.make(BIAS))
    assert_rounded(library.read(y), reference.linear(X, weight.values, BIAS))


@each_kind
def test_update_replaces_every_part(library, kind):
    old, new = formats.of_kind(kind), formats.of_kind(kind, seed=1)
    if "group_index" in new.arrays:  # which stays what it was
        old.arrays["group_index"] = new.arrays.pop("group_index")
    if "global_scale" in old.arrays:
        old.arrays["global_scale"] *= 4
    w = old.pack(library)
    w.update(**new.on(library))
    assert_rounded(library.read(w.unpack()), new.values, FP32)


# Rounding to nearest is off by at most half of a step, and these are the steps' root mean squares on normal values.
@pytest.mark.parametrize(
    ("format", "error"),
    [("int8", 0.01), ("fp8", 0.03), ("bf8", 0.06), ("int4", 0.12), ("nvfp4", 0.11), ("mxfp4", 0.15)],
)
def test_floats_are_quantised(format, error):
    weight = normal((N, K))
    w = kachel.pack(weight, format)
    assert w.group_size == formats.DEFAULT_GROUPS[format]
    assert error / 2 < reference.relative_error(w.unpack(), weight.astype(np.float64)) < error


@pytest.mark.parametrize(
    ("format", "shape", "group_size"),
    [
        ("fp8", (), (-1, -1)),
        ("fp8", (1,), (-1, -1)),
        ("fp8", (1, 1), (-1, -1)),
        ("fp8", (N,), -1),
        ("int4", (N,), -1),
        ("int4", (N, 1), -1),
    ],
)
def test_plain_shapes_of_scales_need_no_group_size(library, format, shape, group_size):
    weight = formats.make(format, group_size=group_size)
    codes, scales = weight.arrays["weight"], weight.arrays["scales"].reshape(shape)
    w = kachel.pack(library.make(codes), format, scales=library.make(scales))
    assert w.group_size == group_size
    assert_rounded(library.read(w.unpack()), weight.values, FP32)


def test_codes_may_be_bits_and_scales_their_own_type(library):
    fp8, mxfp4 = formats.make("fp8"), formats.make("mxfp4")
    fp8.arrays["weight"] = fp8.arrays["weight"].view(np.uint8)
    assert_rounded(library.read(fp8.pack(library).unpack()), fp8.values, FP32)
    mxfp4.arrays["scales"] = mxfp4.arrays["scales"].view(ml_dtypes.float8_e8m0fnu)
    assert_rounded(library.read(mxfp4.pack(library).unpack()), mxfp4.values, FP32)


@pytest.mark.parametrize("form", [float, np.float64, np.array], ids=["float", "scalar", "0-d"])
def test_a_global_scale_may_be_a_number(library, form):
    weight = formats.make("nvfp4")
    scale = form(weight.arrays.pop("global_scale")[0])
    scale = library.make(scale) if form is np.array else scale
    w = kachel.pack(format="nvfp4", global_scale=scale, **weight.on(library))
    assert_rounded(library.read(w.unpack()), weight.values, FP32)


def test_parts_may_have_any_strides():
    weight = formats.of_kind("int4 in act-order")
    weight.arrays = {name: np.repeat(array.T, 2, axis=-1)[..., ::2].T for name, array in weight.arrays.items()}
    assert_rounded(weight.pack().unpack(), weight.values, FP32)


def test_repr_names_what_is_not_the_default():
    w = formats.make("fp8", group_size=(32, 128), gated=True).pack()
    assert (
        repr(w) == "kachel.PackedWeight(shape=(48, 256), format='fp8', group_size=(32, 128), gated=True, device='cpu')"
    )


@pytest.mark.parametrize(
    ("x_format", "group_size", "kind"),
    [
        ("fp8", -1, "fp8"),
        ("int8", -1, "int8"),
        ("fp8", 128, "fp8 in blocks"),
        ("bf8", -1, "int4"),
        ("int8", -1, "int4 for int8"),
    ],
)
def test_quantized_x(library, x_format, group_size, kind):
    weight = formats.of_kind(kind)
    codes, scales, values = formats.quantized(x_format, (2, 3, K), group_size)
    x = kachel.Quantized(library.make(codes), library.make(scales), x_format, group_size)
    y = kachel.linear(x, weight.pack(library), library.make(BIAS))
    assert_rounded(library.read(y), reference.linear(values, weight.values, BIAS))


def test_quantized_x_as_bits_with_one_scale_and_fast_math(library):
    weight, codes = formats.make("fp8"), integers((6, K), FP8)
    x = kachel.Quantized(library.make(codes.view(np.uint8)), library.make(np.array(0.25, FP32)), "fp8")
    y = kachel.linear(x, weight.pack(library), fast_math=True)
    assert_rounded(library.read(y), reference.linear(codes, weight.values) / 4)


def test_quantized_x_whose_rows_are_not_evenly_spaced(writable_library):
    make, weight = writable_library.make, formats.make("fp8")
    codes, scales, values = formats.quantized("fp8", (2, 4, K))
    x = kachel.Quantized(make(codes.view(np.uint8))[:, 1:], make(scales)[:, 1:], "fp8")
    y = kachel.linear(x, weight.pack(writable_library))
    assert_rounded(writable_library.read(y), reference.linear(values[:, 1:], weight.values))


def test_linear_takes_what_quantize_gives(library):
    x, weight = normal((6, K)), formats.make("int8")
    y = kachel.linear(kachel.quantize(library.make(x), "int8"), weight.pack(library))
    assert reference.relative_error(library.read(y), reference.linear(x, weight.values)) < 0.012  # as for int8 above


def test_swiglu_follows_the_bias(library):
    weight, x = formats.of_kind("gated"), integers((2, 3, K)) / BF16.type(64)
    y = kachel.linear(library.make(x), weight.pack(library), library.make(BIAS), activation="swiglu", out_dtype="fp32")
    expected = formats.swiglu(reference.linear(x, weight.values, BIAS))
    np.testing.assert_allclose(library.read(y), expected, rtol=1e-5, atol=1e-4, strict=False)
    assert y.shape == (2, 3, N // 2)


def test_scratch_comes_from_the_framework(monkeypatch):
    """Act-order gathers x's columns first."""
    plain, gathering = formats.of_kind("int4").pack(), formats.of_kind("int4 in act-order").pack()
    numpy, made = kachel._frameworks.NUMPY, []
    empty = numpy.empty
    monkeypatch.setattr(numpy, "empty", lambda *arguments: made.append(empty(*arguments)) or made[-1])
    kachel.linear(X, plain)
    assert [view.shape for view in made] == [(6, N)]
    kachel.linear(X, gathering)
    assert len(made) == 3
    assert made[-1].array.nbytes >= X.nbytes


@pytest.mark.parametrize(("a_type", "b_type"), [(BF16, FP8), (INT8, BF16)], ids=str)
def test_matmul_mixes_a_wide_and_a_narrow_type(library, a_type, b_type):
    a, b = integers((6, K), a_type), integers((K, N), b_type, seed=1)
    assert_rounded(library.read(kachel.matmul(library.make(a), library.make(b))), reference.matmul(a, b))


def with_element(array, index, value):
    changed = array.copy()
    changed[index] = value
    return changed


INT4 = formats.of_kind("int4 in act-order").arrays
NVFP4 = {"format": "nvfp4", "zeros": None, "group_index": None} | formats.make("nvfp4").arrays
FLOATS = {"format": "bf16", "scales": None, "zeros": None, "group_index": None}
BAD_PACK_CALLS = {
    "a zero over 16": ({"zeros": with_element(INT4["zeros"], (3, 1), 17)}, r"zeros\[3, 1\]"),
    "too few zeros": ({"zeros": INT4["zeros"][1:]}, r"zeros.*47"),
    "zeros for fp8": ({"format": "fp8"}, "zeros"),
    "group_index is int64": ({"group_index": np.arange(K) // 128}, "group_index has dtype int64: convert it to int32"),
    "group_index is short": ({"group_index": INT4["group_index"][1:]}, r"group_index.*255"),
    "group_index passes the scales": ({"group_index": with_element(INT4["group_index"], 5, 2)}, r"group_index\[5\]"),
    "a block has three sides": ({"group_size": (1, 1, 128)}, r"group_size is \(1, 1, 128\)"),
    "a block has no rows": ({"group_size": (0, 128)}, r"group_size is \(0, 128\)"),
    "groups that are not plain": (
        {"scales": np.ones((N, 8), BF16), "zeros": None, "group_index": None},
        r"scales.*\b8\b",
    ),
    "global_scale for int4": ({"global_scale": 2.0}, "global_scale"),
    "global_scale is NaN": (NVFP4 | {"global_scale": float("nan")}, "global_scale is nan"),
    "two global scales": (NVFP4 | {"global_scale": np.ones(2, FP32)}, "global_scale"),
    "sparse is a word": ({"sparse": "no"}, "sparse is 'no': use True or False"),
    "a dense four": (
        FLOATS | {"weight": with_element(np.zeros((N, K), BF16), (7, slice(8, 11)), 1), "sparse": True},
        r"\b7, 8",
    ),
    "an odd gated weight": (FLOATS | {"weight": np.zeros((N - 1, K), BF16), "gated": True}, r"gated.*47|47.*gated"),
}


@pytest.mark.parametrize("name", BAD_PACK_CALLS)
def test_pack_refuses(name):
    change, message = BAD_PACK_CALLS[name]
    with pytest.raises(ValueError, match=message):
        kachel.pack(**{"format": "int4"} | INT4 | change)


CODES, SCALES, _ = formats.quantized("fp8")
BAD_XS = {
    "codes without scales": (CODES, r"\bx\b.*scales|scales.*\bx\b"),
    "codes of another format": (kachel.Quantized(CODES, SCALES, "bf8"), r"x has codes of type fp8 and the format bf8"),
    "int8 for an fp8 weight": (kachel.Quantized(CODES.astype(INT8), SCALES, "int8"), "int8"),
    "scales of another shape": (kachel.Quantized(CODES, SCALES.T, "fp8"), r"x_scales has shape \(1, 6\).*\(6, 1\)"),
    "scales of other groups": (kachel.Quantized(CODES, SCALES, "fp8", 128), r"x_scales has shape \(6, 1\).*\(6, 2\)"),
    "scales in bfloat16": (kachel.Quantized(CODES, SCALES.astype(BF16), "fp8"), r"scales.*bf16"),
}


@pytest.mark.parametrize("name", BAD_XS)
def test_linear_refuses(name):
    x, message = BAD_XS[name]
    out = np.full((6, N), 7, BF16)
    with pytest.raises(ValueError, match=message):
        kachel.linear(x, formats.make("fp8").pack(), out=out)
    assert (out == 7).all()


def test_swiglu_needs_a_gated_weight():
    with pytest.raises(ValueError, match="no gated weight"):
        kachel.linear(X, formats.make("int4").pack(), activation="swiglu")
    with pytest.raises(ValueError, match="swiglu"):
        kachel.matmul(X, X.T, activation="swiglu")


def test_warm_up_refuses_groups_for_floats():
    with pytest.raises(ValueError, match="group_size is 128, and an x of bfloat16 has none"):
        kachel.warm_up(formats.make("fp8").pack(), BF16, group_size=128)
