"""moe_sort against a stable sort. The contract suite has what holds for all operators."""

import os

import numpy as np
import pytest

import kachel

EVERYTHING = os.environ.get("KACHEL_TEST_ALL") == "1"
SEED = int(os.environ.get("KACHEL_TEST_SEED") or 0)
SIMULATORS = ["sim:sm90", "sim:sm80", "sim:gfx942", "sim:gfx950", "sim:gfx1201"]
# The usual run takes one simulator with 64 lanes, and one with 32.
CHOSEN = SIMULATORS if EVERYTHING else [SIMULATORS[2 + SEED % 2], SIMULATORS[[0, 1, 4][SEED % 3]]]


def drawn_ids(tokens, slots, experts, routing):
    draw = np.random.default_rng([SEED, tokens, experts])
    ids = draw.integers(0, max(experts, 1), (tokens, slots), np.int32)
    if routing == "skewed":
        ids[draw.random(ids.shape) < 0.9] = experts - 1
    if routing == "wild":
        others = np.array([-1, experts, experts + 512, 2**31 - 1, -(2**31)], np.int32)
        ids = np.where(draw.random(ids.shape) < 0.3, draw.choice(others, ids.shape), ids)
    return ids


def assert_sorted(ids, experts, order, offsets):
    flat = ids.flatten()
    kept = np.flatnonzero((flat >= 0) & (flat < experts))
    expected = np.full(flat.size, -1, np.int32)
    expected[: len(kept)] = kept[np.argsort(flat[kept], kind="stable")]
    np.testing.assert_array_equal(order, expected, strict=True)
    np.testing.assert_array_equal(
        offsets, np.bincount(flat[kept], minlength=experts).cumsum(dtype=np.int32), strict=True
    )


@pytest.mark.parametrize("simulator", CHOSEN)
@pytest.mark.parametrize(
    ("tokens", "slots", "experts", "routing", "radix"),
    [
        (1, 8, 128, "even", False),
        (0, 8, 5, "even", True),
        (5, 2, 0, "wild", True),
        (171, 3, 9, "wild", False),
        (1400, 6, 2, "skewed", False),
        (1, 1, 1, "even", True),
        (700, 6, 7, "skewed", True),
        (256, 8, 512, "wild", True),
        (683, 3, 513, "wild", True),
    ],
)
def test_both_ways_on_the_simulator(monkeypatch, simulator, tokens, slots, experts, routing, radix):
    monkeypatch.setenv("KACHEL_TARGET", simulator)
    ids = drawn_ids(tokens, slots, experts, routing)
    assert_sorted(ids, experts, *kachel.moe_sort(ids, experts, config={"radix": radix}))


@pytest.mark.parametrize("routing", ["even", "skewed", "wild"])
def test_any_size_on_the_gpu(torch_library, routing):
    if torch_library.device == "cpu":
        pytest.skip("the simulator is too slow for these")
    sizes = [(tokens, 8, 128) for tokens in (1, 2, 3, 4, 33, 256, 1000, 1025, 4096, 100_000)]
    sizes += [(777, 2, 8), (70_000, 10, 512), (5000, 6, 513), (3, 1, 300_000), (40_000, 3, 300_000), (2**21, 2, 3)]
    for tokens, slots, experts in sizes:
        ids = drawn_ids(tokens, slots, experts, routing)
        for config in (None, {"radix": True}, *([{"radix": False}] if ids.size * experts < 2**28 else [])):
            results = kachel.moe_sort(torch_library.make(ids), experts, config=config)
            assert_sorted(ids, experts, *map(torch_library.read, results))


def test_ids_of_any_rank_and_strides(writable_library):
    ids = drawn_ids(60, 6, 11, "wild").reshape(3, 20, 6)
    for part in (np.s_[:, 3:, 1:5], np.s_[1, :, ::2], np.s_[0, :, 0]):
        results = kachel.moe_sort(writable_library.make(ids)[part], 11)
        assert_sorted(ids[part], 11, *map(writable_library.read, results))


def test_the_order_and_offsets_serve_grouped_linear(torch_library):
    torch = torch_library.torch
    ids = torch_library.make(drawn_ids(6, 2, 4, "wild"))
    x = torch.arange(1, 7, device=ids.device, dtype=torch.bfloat16)[:, None].expand(6, 64)
    w = torch.arange(1, 5, device=ids.device, dtype=torch.bfloat16)[:, None, None].expand(4, 16, 64) / 64
    order, offsets = kachel.moe_sort(ids, 4)
    y = kachel.grouped_linear(x[order // 2], kachel.pack(w, "bf16"), offsets)
    expected = torch.where(order >= 0, (order // 2 + 1) * (ids.flatten()[order] + 1), 0)
    assert torch.equal(y[:, 0].int(), expected)


@pytest.mark.parametrize(
    ("ids", "experts", "message"),
    [
        (np.zeros((2, 2), np.int64), 4, "ids has dtype int64: convert it to int32"),
        (np.zeros((2, 2), np.float32), 4, "ids has type fp32"),
        (np.zeros((), np.int32), 4, "ids has shape"),
        (np.broadcast_to(np.int32(0), (2**20, 2**11)), 4, "Split it"),
        (np.zeros((2, 2), np.int32), -1, "experts is -1"),
    ],
)
def test_bad_calls(ids, experts, message):
    with pytest.raises(ValueError, match=message):
        kachel.moe_sort(ids, experts)
