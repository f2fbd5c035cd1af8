"""The products that do a decoder's small steps, against float64. The contract suite has all that is general."""

import os
import random

import numpy as np
import pytest

import formats
import kachel
import libraries
from reference import BF16, FP16, FP32, GATES, INT32, K, N, assert_rounded, integers, linear, normal

ALL = bool(os.environ.get("KACHEL_TEST_ALL"))
SEED = int(os.environ.get("KACHEL_TEST_SEED", "0"))
TARGETS = ["sim:sm90", "sim:sm80", "sim:gfx942", "sim:gfx950", "sim:gfx1201"]
KINDS = [kind for kind in formats.KINDS if kind != "gated"]
EPS = 0.25
NUMPY = libraries.load("numpy-cpu")
GAIN = normal(N, seed=3)


def rms_norm(x, weight):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * weight.astype(np.float64)


def assert_rows(result, expected, allowed=6e-3):
    errors = np.linalg.norm(result.astype(np.float64) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert result.shape == expected.shape
    assert errors.max() < allowed


def values_of(library, normed):
    if not isinstance(normed, kachel.Normalized):
        return library.read(normed)
    values, squares = (library.read(each).astype(np.float64) for each in (normed.values, normed.squares))
    return values / np.sqrt(squares.sum(-1, keepdims=True) / values.shape[1] + normed.eps)


def normalized(library, rows):
    """Gives one with many partial sums, and what it stands for."""
    squares = np.random.default_rng(rows).random((rows, 300), FP32) * np.arange(1, rows + 1, dtype=FP32)[:, None]
    x = kachel.Normalized(library.make(integers((rows, K))), library.make(squares), EPS)
    return x, values_of(library, x)


def check_add_norm(library, rows, kind="int4", dtype=BF16, **options):
    weight, x, residual, bias = (
        formats.of_kind(kind),
        integers((rows, K), dtype),
        integers((rows, N), dtype, 1),
        integers(N),
    )
    arrays = map(library.make, (residual, GAIN, bias))
    total, normed = kachel.linear_add_norm(library.make(x), weight.pack(library), *arrays, eps=EPS, **options)
    expected = linear(x, weight.values, bias)
    is_fused = rows <= 64 and dtype == BF16
    assert isinstance(normed, kachel.Normalized) == is_fused
    assert_rounded(
        library.read(total), (expected if is_fused else expected.astype(dtype)) + residual.astype(float), dtype
    )
    assert_rows(values_of(library, normed), rms_norm(library.read(total), GAIN), 4e-3)


def check_normalized(library, rows, kind="int4", **options):
    weight, (x, values) = formats.make(gated=True, **formats.KINDS[kind]), normalized(library, rows)
    bias = integers(N)
    y = kachel.linear(x, weight.pack(library), library.make(bias), activation="swiglu", out_dtype="fp32", **options)
    assert_rows(library.read(y), GATES["swiglu"](*np.split(linear(values, weight.values, bias), 2, -1)), 1e-4)


def check_qkv(library, rows, kind="int4", size=32, norms=True, turning=None, **options):
    """Its slots repeat, and some are out of range."""
    generator, heads, half = np.random.default_rng(rows), 3, (turning or size) // 2
    weight, (x, values) = formats.of_kind(kind, ((heads + 2) * size, K)), normalized(library, rows)
    cos, sin, positions = normal((9, half), FP32), normal((9, half), FP32, 1), generator.integers(0, 9, rows, INT32)
    slots, caches = generator.integers(-1, 14, rows, INT32), [normal((4, 3, 1, size), seed=seed) for seed in (1, 2)]
    bias, gains = integers(len(weight.values)), [normal(size, seed=seed) for seed in (4, 5)]
    if norms:
        options |= {"q_norm": library.make(gains[0]), "k_norm": library.make(gains[1]), "eps": EPS}
    arrays = [library.make(each) for each in (cos, sin, positions, *caches, slots, bias)]
    q = kachel.linear_qkv(x, weight.pack(library), *arrays, **options)

    expected = linear(values, weight.values, bias).reshape(rows, heads + 2, size)
    if norms:
        expected[:, :heads], expected[:, heads] = (
            rms_norm(expected[:, :heads], gains[0]),
            rms_norm(expected[:, heads], gains[1]),
        )
    pairs = (expected[:, :-1, :half] + 1j * expected[:, :-1, half : 2 * half]) * (cos + 1j * sin)[positions, None]
    expected[:, :-1, : 2 * half] = np.concatenate([pairs.real, pairs.imag], -1)
    assert_rows(library.read(q), expected[:, :heads], 8e-3)
    for number, cache in enumerate(caches):
        wanted = cache.astype(np.float64).reshape(12, size)
        for row in np.flatnonzero((slots >= 0) & (slots < 12)):
            wanted[slots[row]] = expected[row, heads + number]
        assert_rows(library.read(arrays[3 + number]).reshape(12, size), wanted, 8e-3)


CHECKS = {"add_norm": check_add_norm, "normalized": check_normalized, "qkv": check_qkv}


@pytest.mark.parametrize("name", CHECKS)
def test_a_few_rows(writable_library, name):
    for rows in (1, 7):
        CHECKS[name](writable_library, rows)


def test_what_one_kernel_cannot_do_goes_step_by_step():
    check_add_norm(NUMPY, 3, dtype=FP16)
    check_qkv(NUMPY, 3, size=24)
    check_qkv(NUMPY, 3, turning=16, norms=False)


def test_the_sum_may_replace_the_residual():
    weight, x, residual = formats.make("int4"), integers((3, K)), integers((3, N), seed=1)
    expected = linear(x, weight.values) + residual.astype(np.float64)
    assert kachel.linear_add_norm(x, weight.pack(), residual, GAIN, out=residual)[0] is residual
    assert_rounded(residual, expected)


def drawn_case(seed):
    """Gives a check's name, its rows, the weight's kind and further options."""
    draw = random.Random(seed)
    name = draw.choice(list(CHECKS))
    options = {"size": draw.choice([16, 32, 64, 128, 128]), "norms": draw.random() < 0.5} if name == "qkv" else {}
    return name, draw.choice([1, 8, 9, 16, 17, 33, 64, 70]), draw.choice(KINDS), options


@pytest.mark.parametrize("number", range(100 if ALL else 2))
def test_random_calls_on_the_simulators(monkeypatch, number):
    monkeypatch.setenv("KACHEL_TARGET", TARGETS[(SEED + number) % len(TARGETS)])
    name, rows, kind, options = drawn_case(SEED + number)
    CHECKS[name](NUMPY, rows, kind, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(40))
def test_random_calls_on_the_gpu(number):
    name, rows, kind, options = drawn_case(SEED + number)
    CHECKS[name](libraries.load("torch-cuda"), rows, kind, **options)


@pytest.mark.parametrize(
    ("name", "loop"),
    [(name, loop) for name in CHECKS for loop in ("warp", "specialised")][
        slice(None) if ALL else slice(SEED % 6, None, 6)
    ],
)
def test_a_cluster_splits_k(torch_library, name, loop):
    CHECKS[name](torch_library, 11, config={"split_k": 2, "unstable.loop": loop})


@pytest.mark.parametrize("group_size", [-1, 128])
def test_quantized_x(group_size):
    weight, (codes, scales, values) = formats.make("int8"), formats.quantized("int8", group_size=group_size)
    residual = integers((len(codes), N))
    total, _ = kachel.linear_add_norm(
        kachel.Quantized(codes, scales, "int8", group_size), weight.pack(), residual, GAIN
    )
    assert_rounded(total, linear(values, weight.values) + residual.astype(np.float64))


@pytest.mark.parametrize("rows", [2, 70])
def test_bad_calls_name_their_argument_and_change_nothing(rows):
    x, w, cache = integers((rows, K)), formats.make("int4").pack(), np.ones((2, 2, 1, 16), BF16)
    with pytest.raises(ValueError, match=r"residual has shape \(1, 48\)"):
        kachel.linear_add_norm(x, w, integers((1, N)), GAIN)
    residual = np.ones((rows, N), BF16)
    with pytest.raises(ValueError, match="weight has shape"):
        kachel.linear_add_norm(x, w, residual, GAIN[1:], out=residual)
    table, indices = np.ones((4, 8), FP32), np.zeros(rows, INT32)
    good = {
        "cos": table,
        "sin": table,
        "positions": indices,
        "k_cache": cache,
        "v_cache": cache.copy(),
        "slots": indices,
    }
    for change, message in [
        ({"q_norm": GAIN[:16]}, "k_norm is missing"),
        ({"slots": indices[1:]}, "slots has shape"),
        ({"sin": table[1:]}, "sin has shape"),
        ({"v_cache": cache[1:].copy()}, "v_cache has shape"),
        ({"k_cache": np.ones((2, 2, 2, 16), BF16), "v_cache": np.ones((2, 2, 2, 16), BF16)}, "w has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            kachel.linear_qkv(x, w, **good | change)
    assert (cache == 1).all()
    assert (residual == 1).all()
