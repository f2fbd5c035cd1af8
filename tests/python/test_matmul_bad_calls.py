"""A bad call of matmul names the argument and its value, and leaves out untouched, also if it is a loop of calls."""

import numpy as np
import pytest

import kachel
import libraries
from reference import BF16, FP8, FP16, INT8, INT32, assert_rounded, integers

M, N, K = 16, 24, 40
A, B, BIAS = integers((2, 3, M, K)), integers((2, 3, K, N), seed=1), integers(N, seed=2)
SHAPE = (2, 3, M, N)

each_way = pytest.mark.parametrize("batches", [slice(None, None, 2), slice(3)], ids=["one call", "a loop"])

BAD_CALLS = {
    "a is a list": ({"a": [[1.0]]}, TypeError, "a is of type list"),
    "b is a number": ({"b": 2.0}, TypeError, "b is of type float"),
    "a has no dimension": ({"a": np.zeros((), BF16)}, ValueError, r"a has shape \(\)"),
    "b has no dimension": ({"b": np.zeros((), BF16)}, ValueError, r"b has shape \(\)"),
    "K differs": ({"a": A[..., 1:]}, ValueError, r"a has shape \(2, 3, 16, 39\) and b .*\(2, 3, 40, 24\).* must be 40"),
    "K differs from a vector's": ({"b": BIAS}, ValueError, r"b has shape \(24,\).* must be 24"),
    "batches differ": ({"b": B[:, :2]}, ValueError, r"b has shape \(2, 2, 40, 24\).*batch dimensions must be equal"),
    "a has 2^31 rows": ({"a": np.broadcast_to(A[0, 0, 0], (2**31, K))}, ValueError, r"a has shape .* 2\^31"),
    "a is float64": ({"a": A.astype(np.float64)}, ValueError, "a has dtype float64"),
    "a is int64": ({"a": A.astype(np.int64)}, ValueError, "a has dtype int64.*int8"),
    "both are int32": ({"a": A.astype(INT32), "b": B.astype(INT32)}, ValueError, r"\ba\b.*int32"),
    "types differ": ({"b": B.astype(FP16)}, ValueError, r"\bb\b.*fp16"),
    "int8 with fp8": ({"a": A.astype(INT8), "b": B.astype(FP8)}, ValueError, r"\bb\b.*fp8"),
    "bias is a matrix": ({"bias": BIAS[None]}, ValueError, r"bias has shape \(1, 24\)"),
    "bias is too short": ({"bias": BIAS[1:]}, ValueError, r"bias.*23"),
    "activation is unknown": ({"activation": "tanh"}, ValueError, "activation is 'tanh': use one of 'relu', 'gelu'"),
    "activation is a function": ({"activation": np.tanh}, ValueError, "activation is <ufunc 'tanh'>"),
    "alpha is an array": ({"alpha": np.ones(1)}, ValueError, r"alpha is array\(\[1\.\]\)"),
    "alpha is too large": ({"alpha": 1e39}, ValueError, r"alpha is 1e\+39"),
    "beta is NaN": ({"beta": np.nan}, ValueError, "beta is nan"),
    "beta lacks out": ({"beta": 1, "out": None}, ValueError, "beta is 1, and there is no out"),
    "out lacks the batch": ({"out": np.zeros((M, N), BF16)}, ValueError, r"out has shape \(16, 24\).*\(2, 3, 16, 24\)"),
    "out is read-only": ({"out": np.broadcast_to(np.zeros(SHAPE, BF16), SHAPE)}, ValueError, "out is read-only"),
    "out is int32": ({"out": np.zeros(SHAPE, INT32)}, ValueError, r"out.*int32"),
    "out_dtype contradicts out": ({"out_dtype": "fp32"}, ValueError, "out_dtype is fp32 and out has type bf16"),
    "config has an unknown field": ({"config": {"stage": 3}}, ValueError, r"\bstage\b"),
}


@each_way
@pytest.mark.parametrize("name", BAD_CALLS)
def test_matmul_refuses(name, batches):
    change, error, message = BAD_CALLS[name]
    buffer = np.full((2, 6, M, N), 7, BF16)
    with pytest.raises(error, match=message):
        kachel.matmul(**{"a": A, "b": B, "out": buffer[:, batches]} | change)
    assert_rounded(buffer, np.full(buffer.shape, 7))


@pytest.mark.parametrize(("name", "value"), [("alpha", 2), ("bias", BIAS), ("activation", "relu")])
def test_an_int32_result_takes_no_epilogue(name, value):
    with pytest.raises(ValueError, match=rf"(?=.*int32).*{name}"):
        kachel.matmul(A.astype(INT8), B.astype(INT8), **{name: value})


def test_an_empty_batch_is_still_checked():
    with pytest.raises(ValueError, match=r"\bb\b.*fp16"):
        kachel.matmul(A[:0], B[:0].astype(FP16))
    with pytest.raises(ValueError, match=r"bias.*23"):
        kachel.matmul(A[:0], B[:0], bias=BIAS[1:])


def test_a_config_that_only_a_later_call_of_a_loop_cannot_meet():
    padded = np.zeros((2, A[0].size + 1), BF16)
    second_half_unaligned = padded[:, :-1].reshape(A.shape)
    out = np.full(SHAPE, 7, BF16)
    with pytest.raises(ValueError, match="vector_bytes"):
        kachel.matmul(second_half_unaligned, B, out=out, config={"tile": (64, 64, 64), "vector_bytes": 16})
    assert_rounded(out, np.full(SHAPE, 7))


@each_way
@pytest.mark.parametrize("name", ["a", "b", "bias"])
def test_the_last_matrix_of_out_overlapping_an_input_is_refused(writable_library, name, batches):
    make = writable_library.make
    values = integers((2, 6, M, M))
    buffer = make(values)
    out = buffer[:, batches]
    inputs = {"a": make(values[:, :3]), "b": make(values[:, 3:]), "bias": make(BIAS[:M])}
    inputs[name] = out[-1, -1, -1] if name == "bias" else out[-1, -1]
    with pytest.raises(ValueError, match=rf"out.*overlaps {name}\b"):
        kachel.matmul(**inputs, out=out)
    assert_rounded(writable_library.read(buffer), values)


@pytest.mark.parametrize("batch_strides", [(0, 0), (0, M * N), (M * N, M * N), (3 * N, N)], ids=str)
def test_out_overlapping_itself_is_refused(batch_strides):
    buffer = np.zeros(SHAPE, BF16)
    out = np.ndarray(SHAPE, BF16, buffer.view(np.uint8), strides=[2 * stride for stride in (*batch_strides, N, 1)])
    with pytest.raises(ValueError, match=r"out has shape \(2, 3, 16, 24\) and strides .* overlap"):
        kachel.matmul(A, B, out=out)
    assert not buffer.any()


def test_one_call_takes_one_framework():
    with pytest.raises(ValueError, match="b is an array of NumPy and a of PyTorch"):
        kachel.matmul(libraries.load("torch-cpu").make(A), B)


@pytest.mark.parametrize("name", ["a", "b", "bias", "out"])
def test_a_gradient_is_refused(torch_library, name):
    arrays = {"a": A, "b": B, "bias": BIAS, "out": integers(SHAPE)}
    arguments = {each: torch_library.make(array) for each, array in arrays.items()}
    arguments[name].requires_grad_()
    with pytest.raises(ValueError, match=rf"{name} requires grad.*no_grad"):
        kachel.matmul(**arguments)


def test_autograd_notices_that_out_has_changed(torch_library):
    a, b, out = map(torch_library.make, (A, B, integers(SHAPE)))
    loss = (out.clone().requires_grad_() * out).sum()
    kachel.matmul(a, b, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_jax_takes_no_tracer_and_no_out(jax_library):
    a, b, out = map(jax_library.make, (A, B, integers(SHAPE)))
    with pytest.raises(ValueError, match=r"b is being traced.*eager"):
        jax_library.jax.grad(lambda b: kachel.matmul(a, b).sum())(b)
    with pytest.raises(ValueError, match=r"out is a JAX array.*immutable"):
        kachel.matmul(a, b, out=out)
