"""shard gives exactly the values that the whole weight has there."""

import numpy as np
import pytest

import formats
import kachel
import reference
from reference import FP32, K, N, assert_rounded, integers


def assert_shards(w, values, dim, world_size, read=np.asarray):
    for rank, expected in enumerate(np.array_split(values, world_size, dim)):
        part = w.shard(dim, rank, world_size)
        assert (part.format, part.device, part.sparse) == (w.format, w.device, w.sparse)
        assert_rounded(read(part.unpack()), expected, FP32)


@pytest.mark.parametrize(("dim", "world_size"), [(0, 2), (-2, 5), (1, 2), (-1, 4)])
@pytest.mark.parametrize("kind", [kind for kind in formats.KINDS if kind != "gated"])
def test_every_kind(kind, dim, world_size):
    weight = formats.of_kind(kind)
    assert_shards(weight.pack(), weight.values, dim, world_size)


def test_a_shard_stays_in_its_framework_and_can_be_cut_again(library):
    weight = formats.make("int4", zeros=True)
    second_third = weight.pack(library).shard(1, 1, 3)
    assert_shards(second_third, weight.values[:, 86:171], 1, 2, library.read)


@pytest.mark.parametrize("kind", ["int4 with zeros", "fp8 in blocks", "nvfp4"])
def test_cuts_at_odd_columns(kind):
    weight = formats.of_kind(kind)
    assert_shards(weight.pack(), weight.values, 1, 3)


def test_a_cut_inside_a_group_multiplies_rightly(library):
    """7392 is 57.75 groups."""
    weight, x = formats.make("int4", (16, 29568), zeros=True), integers((2, 29568))
    w = weight.pack(library)
    for rank in range(4):
        columns = slice(rank * 7392, (rank + 1) * 7392)
        y = kachel.linear(library.make(x[:, columns]), w.shard(1, rank, 4))
        assert_rounded(library.read(y), reference.linear(x[:, columns], weight.values[:, columns]))


def test_blocks_stay_blocks_unless_they_are_cut():
    w = formats.make("fp8", (128, K), group_size=(32, 128)).pack()
    assert [w.shard(0, 1, world_size).group_size for world_size in (2, 3)] == [(32, 128), 128]


def test_a_gate_goes_with_its_rows():
    weight = formats.make("fp8", group_size=(32, 128), gated=True)
    gate, up = (np.array_split(half, 5) for half in np.split(weight.values, 2))
    for rank in range(5):
        part = weight.pack().shard(0, rank, 5)
        assert part.gated
        assert_rounded(part.unpack(), np.concatenate([gate[rank], up[rank]]), FP32)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_experts(dim):
    weight = formats.make("nvfp4", (formats.EXPERTS, N, K))
    assert_shards(weight.pack(), weight.values, dim, 3)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_rank_may_get_nothing(dim):
    weight = formats.make("int4", (2, 2))
    assert_shards(weight.pack(), weight.values, dim, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 0, 2), "dim is 2"),
        (("k", 0, 2), "dim is 'k'"),
        ((0, 2, 2), "rank is 2: use an integer from 0 to 1"),
        ((0, -1, 2), "rank is -1"),
        ((0, 0, 0), "world_size is 0"),
        ((1, 0, 3), "sparse.*column 86"),
        ((1, 1, 3), "sparse.*column 86"),
    ],
)
def test_shard_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        formats.of_kind("sparse").pack().shard(*arguments)
