import numpy as np
import pytest

import kachel


@pytest.mark.parametrize(("dtype", "run"), [(np.float16, 8), (np.uint8, 16)])
def test_experts_go_into_the_shuffle_and_back(dtype, run):
    plain = np.random.default_rng(0).integers(0, 200, (3, 32, 64)).astype(dtype)
    blocks = plain.reshape(3, 2, 16, 64 // run, run)
    shuffled = kachel.ck_shuffle(plain)
    np.testing.assert_array_equal(shuffled, blocks.swapaxes(2, 3).reshape(plain.shape))
    np.testing.assert_array_equal(kachel.ck_unshuffle(shuffled), plain)


def test_a_block_may_not_span_two_experts():
    with pytest.raises(ValueError, match="8 rows"):
        kachel.ck_unshuffle(np.zeros((2, 8, 16), np.float16))


def test_shuffled_rows_may_have_gaps_between_them():
    plain = np.random.default_rng(0).integers(0, 200, (32, 48)).astype(np.uint8)
    padded = np.pad(kachel.ck_shuffle(plain), [(0, 0), (0, 5)])
    np.testing.assert_array_equal(kachel.ck_unshuffle(padded[:, :48]), plain)
