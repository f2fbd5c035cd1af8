"""stack and concat keep every value."""

import os

import numpy as np
import pytest

import formats
import kachel
import libraries
from reference import K, N, integers

EVERYTHING = os.environ.get("KACHEL_TEST_ALL") == "1"
SEED = int(os.environ.get("KACHEL_TEST_SEED") or 0)


@pytest.fixture(params=["numpy-cpu", pytest.param("torch-cuda", marks=pytest.mark.gpu)])
def library(request):
    return libraries.load(request.param)


def weights_of(kind, shapes):
    """Weights in act-order can be concatenated only if they have one order."""
    weights = [formats.of_kind(kind, shape, seed) for seed, shape in enumerate(shapes)]
    for weight in weights:
        if "group_index" in weight.arrays:
            weight.arrays["group_index"] = weights[0].arrays["group_index"]
    return weights


def assert_joined(library, join, weights, on_values):
    packed = [each.pack(library) for each in weights]
    joined = join(packed)
    expected = on_values([library.read(each.unpack()) for each in packed])
    np.testing.assert_array_equal(library.read(joined.unpack()).view(np.uint32), expected.view(np.uint32), strict=True)
    assert (joined.format, joined.sparse, joined.device) == (packed[0].format, packed[0].sparse, packed[0].device)
    return joined


def along_n(values):
    return np.concatenate(values, -2)


@pytest.mark.parametrize("kind", formats.KINDS)
def test_stack_makes_experts(library, kind):
    weights = weights_of(kind, [(N, K)] * 3)
    if kind == "nvfp4":
        weights[1].arrays["global_scale"] *= 3
    joined = assert_joined(library, kachel.stack, weights, np.stack)
    alone = weights[0].pack(library)
    assert (joined.group_size, joined.gated) == (alone.group_size, alone.gated)


def test_concat_keeps_each_row_of_each_expert_with_its_factor(library):
    assert_joined(library, kachel.concat, weights_of("int4 for int8", [(2, N, K), (2, 6, K)]), along_n)


def test_stack_joins_sets_of_experts(library):
    assert_joined(library, kachel.stack, weights_of("int4", [(2, N, K), (3, N, K)]), np.concatenate)


@pytest.mark.parametrize("kind", formats.KINDS)
def test_concat_joins_rows(library, kind):
    assert_joined(library, kachel.concat, weights_of(kind, [(0, K), (64, K), (0, K), (32, K), (6, K)]), along_n)


@pytest.mark.parametrize("kind", formats.KINDS)
def test_concat_joins_each_expert_with_its_like(library, kind):
    # Each kind has copies of its own to compile.
    if library.device == "cpu" and not EVERYTHING and kind != list(formats.KINDS)[SEED % len(formats.KINDS)]:
        pytest.skip("the seed has not chosen this kind")
    assert_joined(library, kachel.concat, weights_of(kind, [(3, 40, K), (3, 74, K)]), along_n)


@pytest.mark.parametrize(
    ("kind", "rows", "group_size"),
    [
        ("fp8 in blocks", (64, 32, 5), (32, 128)),
        ("fp8 in blocks", (48, 70), (16, 128)),
        ("fp8 for the tensor", (48, 16, 16), (16, -1)),
    ],
)
def test_concat_keeps_blocks_as_high_as_it_can(library, kind, rows, group_size):
    joined = assert_joined(library, kachel.concat, weights_of(kind, [(each, K) for each in rows]), along_n)
    assert joined.group_size == group_size


def test_a_gate_and_what_it_gates_serve_swiglu(library):
    weights = weights_of("int4", [(N // 2, K)] * 2)
    joined = assert_joined(library, lambda each: kachel.concat(each, gated=True), weights, along_n)
    x = library.make(integers((6, K)))
    whole = {name: library.make(along_n([each.arrays[name] for each in weights])) for name in weights[0].arrays}
    results = [
        kachel.linear(x, w, activation="swiglu") for w in (joined, kachel.pack(format="int4", gated=True, **whole))
    ]
    np.testing.assert_array_equal(*map(library.read, results))


def packed(kind, shape=(N, K), seed=0, **arrays):
    weight = formats.of_kind(kind, shape, seed)
    weight.arrays |= arrays
    return weight.pack()


@pytest.mark.parametrize(
    ("join", "make", "message"),
    [
        (kachel.stack, list, "weights is empty"),
        (
            kachel.stack,
            lambda: [packed("int4"), packed("fp8")],
            r"weights\[1\] has the format fp8, but weights\[0\] has int4",
        ),
        (kachel.stack, lambda: [packed("int4"), packed("int4", (16, K))], "has N 16"),
        (kachel.stack, lambda: [packed("int4"), packed("gated")], "has gated true"),
        (kachel.stack, lambda: [packed("fp8"), packed("fp8 for the tensor")], "has group_rows -1"),
        (kachel.concat, lambda: [packed("int4"), packed("int4", (N, 2 * K))], f"has K {2 * K}"),
        (kachel.concat, lambda: [packed("int4"), packed("int4 with zeros")], "has zeros true"),
        (kachel.concat, lambda: [packed("bf16"), packed("sparse")], "has sparse true"),
        (kachel.concat, lambda: [packed("int4"), packed("int4", (1, N, K))], "has experts: 1"),
        (kachel.concat, lambda: [packed("int4 in act-order", seed=each) for each in (0, 1)], "another group_index"),
        (lambda each: kachel.concat(each, gated=True), lambda: [packed("int4"), packed("int4", (16, K))], "A gate"),
    ],
)
def test_weights_that_one_cannot_hold_are_refused(join, make, message):
    weights = make()
    with pytest.raises(ValueError, match=message):
        join(weights)


def test_only_packed_weights_are_joined():
    with pytest.raises(TypeError, match=r"weights\[1\] is of type ndarray"):
        kachel.stack([packed("int4"), np.zeros((N, K))])
    with pytest.raises(TypeError, match="pass a list"):
        kachel.concat(packed("int4"))
