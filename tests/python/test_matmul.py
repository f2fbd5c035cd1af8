"""Results of matmul: shapes, types, views, and the arguments that change the result."""

import numpy as np
import pytest

import kachel
import libraries
import reference
from kachel._call import OPERATORS
from reference import BF8, BF16, FP8, FP16, FP32, INT8, INT32, assert_rounded, integers, normal

# All differ, so that a mix-up of two shows.
M, N, K = 16, 24, 40
A, B, BIAS = integers((M, K)), integers((K, N), seed=1), integers(N, seed=2)


SHAPES = [
    ((M, K), (K, N)),
    ((K,), (K, N)),
    ((M, K), (K,)),
    ((K,), (K,)),
    ((K,), (2, 3, K, N)),
    ((2, 3, M, K), (K,)),
    ((3, M, K), (3, K, N)),
    ((2, 3, M, K), (K, N)),
    ((2, 3, 1, K), (1, K, N)),
    ((M, K), (2, 3, K, N)),
    ((1, 1, M, K), (1, K, N)),
    ((2, 1, M, K), (3, K, N)),
    ((2, 1, 2, 1, M, K), (3, 1, 2, K, N)),
    ((0, K), (K, N)),
    ((M, K), (K, 0)),
    ((2, M, 0), (2, 0, N)),
    ((0,), (0,)),
    ((0, M, K), (1, K, N)),
    ((2, 1, M, K), (0, K, N)),
]


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES, ids=str)
def test_shapes_are_those_of_numpy(library, a_shape, b_shape):
    a, b = integers(a_shape), integers(b_shape, seed=1)
    c = kachel.matmul(library.make(a), library.make(b))
    assert isinstance(c, library.array_class)
    assert_rounded(library.read(c), reference.matmul(a, b))


@pytest.mark.parametrize(
    ("a_type", "b_type", "result_type"),
    [(FP16, FP16, FP16), (FP32, FP32, FP32), (INT8, INT8, INT32), (FP8, FP8, BF16), (BF8, FP8, BF16)],
    ids=str,
)
def test_types_and_their_default_results(library, a_type, b_type, result_type):
    a, b = integers((M, 64), a_type), integers((N, 64), b_type, seed=1)
    c = kachel.matmul(library.make(a), library.make(b).T)
    assert_rounded(library.read(c), reference.matmul(a, b.T), result_type)


def test_out_dtype(library):
    c = kachel.matmul(library.make(A), library.make(B), out_dtype=library.dtype(FP32))
    assert_rounded(library.read(c), reference.matmul(A, B), FP32)


def test_fast_math_reaches_the_kernel(library):
    # tf32 has 10 bits after the point.
    a, b = np.full((M, 64), 1 + 2**-15, FP32), np.ones((N, 64), FP32)
    operands = library.make(a), library.make(b).T
    assert_rounded(library.read(kachel.matmul(*operands)), reference.matmul(a, b.T), FP32)
    assert_rounded(library.read(kachel.matmul(*operands, fast_math=True)), np.full((M, N), 64), FP32)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activation_follows_alpha_and_bias(library, activation):
    a, b, bias = map(library.make, (A, B, BIAS))
    c = kachel.matmul(a, b, bias=bias, alpha=2**-5, activation=activation, out_dtype="fp32")
    reference.assert_activated(library.read(c), reference.matmul(A, B) / 32 + BIAS.astype(np.float64), activation)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_out_decides_the_type_and_is_not_read(writable_library, dtype):
    make = writable_library.make
    out = make(np.full((M, N), np.nan, dtype))
    assert kachel.matmul(make(A), make(B), out=out) is out
    assert_rounded(writable_library.read(out), reference.matmul(A, B), dtype)


def test_a_scalar_out(writable_library):
    make = writable_library.make
    out = make(np.array(np.nan, BF16))
    assert kachel.matmul(make(A[0]), make(A[1]), out=out) is out
    assert_rounded(writable_library.read(out), reference.matmul(A[0], A[1]))


def test_beta_and_bias_apply_once_to_each_product_of_a_loop(writable_library):
    make = writable_library.make
    a, b, old = integers((2, 1, M, K)), integers((3, K, N), seed=1), integers((2, 3, M, N), seed=2)
    out = kachel.matmul(make(a), make(b), bias=make(BIAS), alpha=np.float32(0.5), beta=-2, out=make(old))
    expected = 0.5 * reference.matmul(a, b) - 2 * old.astype(np.float64) + BIAS.astype(np.float64)
    assert_rounded(writable_library.read(out), expected)


def transposed(array):
    return array.swapaxes(-1, -2)


def square(array):
    return array[:, :, :16, :16]


# Each takes an array of shape (2, 3, 32, 32), and gives a view of shape (2, 3, 16, 16).
VIEWS = {
    "a corner": square,
    "transposed": lambda array: transposed(square(array)),
    "off by one element": lambda array: array[:, :, 1:17, 1:17],
    "every other element": lambda array: array[:, :, ::2, ::2],
    "batches swapped": lambda array: square(array.reshape(3, 2, 32, 32).swapaxes(0, 1)),
    "heads inside rows": lambda array: square(array.reshape(2, 32, 3, 32).swapaxes(1, 2)),
}


@pytest.mark.parametrize("argument", ["a", "b", "out"])
@pytest.mark.parametrize("name", VIEWS)
def test_views_are_used_in_place_and_nothing_around_them(writable_library, name, argument):
    views = dict.fromkeys(["a", "b", "out"], square) | {argument: VIEWS[name]}
    buffers = {each: np.full((2, 3, 32, 32), np.nan, BF16) for each in views}
    a, b = views["a"](buffers["a"]), views["b"](buffers["b"])
    a[...], b[...] = integers(a.shape), integers(b.shape, seed=1)
    expected = buffers["out"].astype(np.float64)
    views["out"](expected)[...] = reference.matmul(a, b)
    arrays = {each: writable_library.make(buffer) for each, buffer in buffers.items()}
    kachel.matmul(**{each: view(arrays[each]) for each, view in views.items()})
    assert_rounded(writable_library.read(arrays["out"]), expected)


@pytest.mark.parametrize("name", ["numpy-cpu", pytest.param("cupy-cuda", marks=pytest.mark.gpu)])
def test_negative_strides(name):
    library = libraries.load(name)
    a, b, out = integers((2, 3, M, K)), integers((3, K, N), seed=1), library.make(np.zeros((2, 3, M, N), BF16))
    kachel.matmul(library.make(a)[::-1, :, ::-1], library.make(b)[::-1], out=out[:, ::-1])
    assert_rounded(library.read(out)[:, ::-1], reference.matmul(a[::-1, :, ::-1], b[::-1]))


def batch_of_a(*batch):
    return integers((*batch, M, K))


def batch_of_b(*batch):
    return integers((*batch, K, N), seed=1)


CALL_COUNTS = {
    "dense batches": (batch_of_a(2, 3), batch_of_b(2, 3), 1),
    "one a": (A, batch_of_b(2, 3), 1),
    "an a repeated by strides of 0": (np.broadcast_to(A, (2, 3, M, K)), batch_of_b(2, 3), 1),
    "one b, and rows that do not collapse": (integers((2, 3, 2 * M, K))[:, :, :M], B, 1),
    "heads that share b in groups": (batch_of_a(2, 3, 2), batch_of_b(2, 3, 1), 1),
    "each a with each b": (batch_of_a(2, 1), batch_of_b(3), 2),
    "the shorter dimension is the loop": (batch_of_a(3, 1), batch_of_b(2), 2),
    "a gap between batches": (batch_of_a(2, 4)[:, :3], batch_of_b(2, 3), 2),
}


@pytest.mark.parametrize("name", CALL_COUNTS)
def test_batches_take_the_fewest_calls(name):
    a, b, calls = CALL_COUNTS[name]
    assert_rounded(kachel.matmul(a, b), reference.matmul(a, b))
    assert OPERATORS["matmul"].launches((a, b, None, None, None, 1, 0, None, False)) == calls


@pytest.mark.parametrize("shape", [(2, 2, M, K), (64, 1, K)], ids=str)
def test_a_batch_against_one_b_is_one_larger_product(shape):
    # Only all the rows together fill a tile, and this config allows no part of one.
    config, a = {"tile": (64, 64, 64), "pad_m": False}, integers(shape)
    assert_rounded(kachel.matmul(a, B, config=config), reference.matmul(a, B))
    with pytest.raises(ValueError, match="pad_m"):
        kachel.matmul(a[0], B, config=config)


def test_operands_and_out_may_be_columns_of_one_buffer(writable_library):
    expected = integers((2, 4, M, K + N)).astype(np.float64)
    buffer, b = writable_library.make(expected.astype(BF16)), batch_of_b(3)
    expected[:, :3, :, K:] = reference.matmul(expected[:, :3, :, :K], b)
    kachel.matmul(buffer[:, :3, :, :K], writable_library.make(b), out=buffer[:, :3, :, K:])
    assert_rounded(writable_library.read(buffer), expected)


def test_random_values_are_within_the_contract(library):
    a, b = normal((3, M, K)), normal((K, N), seed=1)
    c = library.read(kachel.matmul(library.make(a), library.make(b)))
    assert reference.relative_error(c, reference.matmul(a, b)) < reference.ALLOWED_ERROR[BF16]
