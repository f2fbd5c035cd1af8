"""grouped_matmul."""

import numpy as np
import pytest

import kachel
import reference
from reference import BF16, assert_rounded, integers

SIZES = [(5, 24, 40), (0, 8, 16), (70, 16, 8), (3, 8, 0)]
A = [integers((m, k), seed=m) for m, _, k in SIZES]
B = [integers((k, n), seed=n) for _, n, k in SIZES]


def test_each_pair_has_its_own_sizes_and_bias(library):
    biases = [integers(n, seed=k) for _, n, k in SIZES]
    a, b, bias = ([library.make(array) for array in arrays] for arrays in (A, B, biases))
    results = kachel.grouped_matmul(a, b, bias=bias)
    for result, left, right, shift in zip(results, A, B, biases, strict=True):
        assert isinstance(result, library.array_class)
        assert_rounded(library.read(result), reference.matmul(left, right) + shift.astype(np.float64))


def test_out_and_beta(writable_library):
    make = writable_library.make
    out = [make(np.ones((m, n), BF16)) for m, n, _ in SIZES]
    results = kachel.grouped_matmul([make(a) for a in A], [make(b) for b in B], out=out, alpha=2, beta=3)
    for result, given, left, right in zip(results, out, A, B, strict=True):
        assert result is given
        assert_rounded(writable_library.read(given), 2 * reference.matmul(left, right) + 3)


def test_no_groups():
    assert kachel.grouped_matmul([], []) == []


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "list_of_b has 3 arrays", {"list_of_b": B[:3]}),
        (TypeError, "list_of_b is of type ndarray: pass a list", {"list_of_b": B[0]}),
        (TypeError, r"out\[0\] is of type NoneType", {"out": [None] * 4}),
        (ValueError, r"list_of_b\[1\] has shape \(16,\)", {"list_of_b": [B[0], B[1][:, 0], *B[2:]]}),
        (ValueError, r"list_of_b\[2\] has shape \(16, 8\)", {"list_of_b": [B[0], B[1], B[1], B[3]]}),
        (ValueError, "no out", {"beta": 1}),
    ],
)
def test_bad_calls(error, message, arguments):
    with pytest.raises(error, match=message):
        kachel.grouped_matmul(**{"list_of_a": A, "list_of_b": B, **arguments})
