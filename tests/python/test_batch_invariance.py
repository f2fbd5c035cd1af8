"""With batch_invariant, a row's bits depend on nothing but that row. Results are in fp32, which shows every bit."""

import numpy as np
import pytest

import kachel
import reference
from reference import BF16, FP32, normal

INVARIANT = {"batch_invariant": True}
# These make three segments, of which the last is short and ends inside a step.
N, K = 40, 3144


def assert_same_bits(result, expected):
    np.testing.assert_array_equal(result.view(np.uint32), expected.view(np.uint32))


def test_a_cluster_and_a_single_block_sum_alike():
    x, w = normal((20, K)), kachel.pack(normal((N, K), seed=1), "int4")
    alone = kachel.linear(x[17:18], w, out_dtype="fp32", config=INVARIANT | {"split_k": 3, "tile": (16, 64, 128)})
    serial = {"unstable.serial_segments": True, "tile": (32, 64, 64), "persistent": True}
    among = kachel.linear(x, w, out_dtype="fp32", config=INVARIANT | serial)
    assert_same_bits(among[17:18], alone)
    assert reference.relative_error(among, reference.linear(x, w.unpack())) < reference.ALLOWED_ERROR[BF16]
    other_order = kachel.linear(x[17:18], w, out_dtype="fp32", config={"split_k": 3, "tile": (16, 64, 128)})
    assert not np.array_equal(other_order, alone)


def test_matmul_sums_alike_with_either_operand_first():
    a, b = normal((9, K)), normal((N, K), seed=1).T
    first, second = (
        kachel.matmul(rows, b, out_dtype=FP32, config=INVARIANT | pins)
        for rows, pins in [(a[4:5], {"transpose_c": True}), (a, {"transpose_c": False, "split_k": 1})]
    )
    assert_same_bits(second[4:5], first)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"split_k": 2}, "split_k"),
        ({"unstable.k_groups": 2}, "unstable.k_groups is 2, but batch_invariant"),
        ({"unstable.stream_k": True}, "stream"),
        ({"batch_invariant": "yes"}, "batch_invariant='yes'. Give 0 or 1"),
    ],
)
def test_a_pin_that_would_change_the_order_is_refused(pins, message):
    with pytest.raises(ValueError, match=message):
        kachel.linear(normal((1, K)), kachel.pack(normal((N, K)), "int4"), config=INVARIANT | pins)
