"""rope, append_kv and merge_attention. The contract suite has what holds for all operators."""

import math
import os

import pytest

import kachel

torch = pytest.importorskip("torch")

EVERYTHING = os.environ.get("KACHEL_TEST_ALL") == "1"
FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    return request.param


def normal(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def indices(values, device):
    return torch.as_tensor(values).to(device, torch.int32)


def assert_same_bits(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert torch.equal(*(each.contiguous().view(torch.uint8) for each in (result, expected)))


def tables(positions, turned, device):
    angles = torch.arange(positions)[:, None] * 10000 ** (-torch.arange(0, turned, 2) / turned)
    return angles.cos().to(device, torch.bfloat16), angles.sin().to(device, torch.bfloat16)


def rotated(x, cos, sin, positions, interleaved=False):
    """The products of two bf16 are exact in fp32, so there is only one right result."""
    turned = 2 * cos.shape[1]
    halves = (
        (slice(0, turned, 2), slice(1, turned, 2)) if interleaved else (slice(turned // 2), slice(turned // 2, turned))
    )
    first, second = (x[..., each].float() for each in halves)
    cos, sin = (table[positions.long()].float().unsqueeze(-2) for table in (cos, sin))
    result = x.clone()
    result[..., halves[0]], result[..., halves[1]] = first * cos - second * sin, second * cos + first * sin
    return result


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("cols", "turned"), [(64, 64), (88, 32), (16, 0)])
def test_rope_turns_the_start_of_each_head(device, interleaved, cols, turned):
    x, (cos, sin) = normal(2, 5, 3, cols, device=device), tables(9, turned, device)
    positions = indices(torch.randint(9, (2, 5)), device)
    for given in (positions, positions[0], positions[:, :1], None):
        expected = rotated(x, cos, sin, torch.arange(5, device=device) if given is None else given, interleaved)
        assert_same_bits(kachel.rope(x, cos, sin, given, interleaved=interleaved), expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_works_in_place_on_q_and_k_of_a_joined_projection(device, interleaved):
    qkv, (cos, sin) = normal(7, 4 + 1 + 1, 48, device=device), tables(9, 32, device)
    positions, expected = indices(torch.randint(9, (7,)), device), qkv.clone()
    expected[:, :5] = rotated(qkv[:, :5], cos, sin, positions, interleaved)
    qk = qkv[:, :5]
    assert kachel.rope(qk, cos, sin, positions, interleaved=interleaved, out=qk) is qk
    assert_same_bits(qkv, expected)


def test_a_position_that_the_tables_lack_gives_nan(device):
    x, (cos, sin) = normal(5, 2, 48, device=device), tables(9, 32, device)
    result = kachel.rope(x, cos, sin, indices([0, -1, 9, 2**31 - 1, -(2**31)], device))
    assert_same_bits(result[0], x[0])
    assert result[1:, :, :32].isnan().all()
    assert_same_bits(result[..., 32:], x[..., 32:])


def appended(rows, cache, slots):
    result = cache.clone()
    last_rows = {slot: row for row, slot in enumerate(slots.tolist()) if 0 <= slot < math.prod(cache.shape[:2])}
    result.view(torch.uint8).flatten(0, 1)[list(last_rows)] = rows.view(torch.uint8)[list(last_rows.values())]
    return result


def check_append(slots, pages, heads, cols, device):
    k, v = (normal(len(slots), heads, each, device=device) for each in cols)
    caches = [normal(pages, 5, heads, each, device=device) for each in cols]
    expected = [appended(rows, cache, slots) for rows, cache in zip((k, v), caches, strict=True)]
    assert kachel.append_kv(k, v, *caches, slots) is None
    for cache, wanted in zip(caches, expected, strict=True):
        assert_same_bits(cache, wanted)


def test_append_kv_skips_slots_out_of_range(device):
    check_append(indices([7, -1, 15, 14, 2**31 - 1, -(2**31), 1, -5, -1], device), 3, 5, (192, 128), device)


@pytest.mark.parametrize("rows", [2, 9, 257, 258, 1100, 8200, 50000])
def test_of_rows_with_one_slot_the_last_is_written(device, rows):
    """The two may lie in one block, in two, or in two launches. Slot 0 is what a load beyond the slots gives."""
    if device == "cpu" and rows > (8200 if EVERYTHING else 1100):
        pytest.skip("the simulator is too slow for so many rows")
    slots = torch.randint(1, rows, (rows,))
    slots[-1], slots[rows // 3] = slots[0].item(), 0
    check_append(indices(slots, device), rows // 5 + 1, 1, (8, 8), device)


def test_a_cache_in_fp8_holds_the_saturated_quotient(device):
    k = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16).view(32, 4, 512).to(device)
    k = k.nan_to_num(1, math.inf, -math.inf)
    v = normal(32, 4, 512, device=device)
    v[3, 2, 1] = math.nan
    k_scale, v_scale = torch.tensor([0.3, 1, 7, 0.011], device=device), torch.tensor(0.003, device=device)
    k_cache, v_cache = (torch.zeros(2, 16, 4, 512, device=device, dtype=FP8) for _ in range(2))
    kachel.append_kv(k, v, k_cache, v_cache, indices(range(32), device), k_scale=k_scale, v_scale=v_scale)
    for rows, cache, scale in [(k, k_cache, k_scale[:, None]), (v, v_cache, v_scale[None])]:
        # Next to a tie, either neighbour is right.
        one, other = (
            (rows.float() / scale * (1 + each)).clamp(-448, 448).to(FP8).float() for each in (-(2**-22), 2**-22)
        )
        stored = cache.float().flatten(0, 1)
        assert torch.equal((stored == one) | (stored == other), ~rows.isnan())
        assert torch.equal(stored.isnan(), rows.isnan())


def test_pytorch_knows_that_append_kv_writes_the_caches(device):
    def step(k, cache, slots):
        before = cache.sum()
        kachel.append_kv(k, k, cache[0], cache[1], slots)
        return cache.sum() - before

    cache = torch.zeros(2, 3, 4, 2, 8, device=device, dtype=torch.bfloat16)
    arguments = (torch.ones_like(cache[0, 0]), cache, indices([0, 5, 7, 11], device))
    assert torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")(*arguments) == 128
    assert cache.sum() == 128
    version = cache._version
    step(*arguments)
    assert cache._version > version


def parts_of(count, tokens, device):
    outs = normal(count, *tokens, 3, 40, device=device)
    return outs, 4 * normal(count, *tokens[:-1], 3, tokens[-1], device=device, dtype=torch.float32)


@pytest.mark.parametrize(("count", "tokens"), [(2, (2, 5)), (7, (5,))])
def test_a_list_and_a_stack_of_parts_give_the_same_bits(device, count, tokens):
    outs, lses = parts_of(count, tokens, device)
    lses += 1000  # An exponential of these would overflow.
    out, lse = kachel.merge_attention(outs, lses)
    expected = (lses.double().softmax(0).mT[..., None] * outs.double()).sum(0)
    torch.testing.assert_close(out.double(), expected, rtol=2**-8, atol=1e-5)
    torch.testing.assert_close(lse.double(), lses.double().logsumexp(0), rtol=2**-23, atol=0)
    listed = list(outs.clone())
    in_place, same_lse = kachel.merge_attention(listed, lses, out=listed[1])
    assert in_place is listed[1]
    assert_same_bits(in_place, out)
    assert_same_bits(same_lse, lse)


def test_a_part_without_keys_adds_nothing_whatever_it_holds(device):
    outs, lses = parts_of(40, (5,), device)
    kept = [3, 17, 38]
    expected = kachel.merge_attention(outs[kept], lses[kept])
    for part in set(range(40)) - set(kept):
        outs[part], lses[part] = [math.nan, math.inf][part % 2], -math.inf
    for result, wanted in zip(kachel.merge_attention(outs, lses), expected, strict=True):
        assert_same_bits(result, wanted)
    for parts in (slice(3), slice(0)):
        out, lse = kachel.merge_attention(outs[parts], lses[parts])
        assert_same_bits(out, torch.zeros_like(outs[0]))
        assert_same_bits(lse, lses[0])


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def floats(*shape):
    return zeros(*shape, dtype=torch.float32)


GOOD_CALLS = {
    "rope": {"x": zeros(2, 5, 3, 16), "cos": zeros(5, 8), "sin": zeros(5, 8)},
    "append_kv": {name: zeros(4, 2, 8) for name in "kv"}
    | {"k_cache": zeros(3, 4, 2, 8), "v_cache": zeros(3, 4, 2, 8), "slots": zeros(4, dtype=torch.int32)},
    "merge_attention": {"outs": [zeros(5, 3, 8)] * 2, "lses": [floats(3, 5)] * 2},
}
IN_FP8 = {name: zeros(3, 4, 2, 8, dtype=FP8) for name in ("k_cache", "v_cache")}


@pytest.mark.parametrize(
    ("operator", "changes", "message"),
    [
        ("rope", {"x": zeros(5, 16)}, r"x has shape \(5, 16\)"),
        ("rope", {"sin": zeros(5, 4)}, "sin has shape"),
        ("rope", {"cos": zeros(5, 16), "sin": zeros(5, 16)}, "one column for every two"),
        ("rope", {"cos": zeros(4, 8), "sin": zeros(4, 8)}, "a row for each position"),
        ("rope", {"positions": zeros(2, dtype=torch.int32)}, r"must broadcast to \(2, 5\)"),
        ("rope", {"positions": zeros(5, dtype=torch.int64)}, "positions has dtype int64: convert it to int32"),
        ("append_kv", {"v": zeros(3, 2, 8)}, "v has shape"),
        ("append_kv", {"k_cache": zeros(3, 2, 4, 8)}, "k_cache has shape"),
        ("append_kv", {"v_cache": zeros(2, 4, 2, 8)}, "v_cache has shape"),
        ("append_kv", {"v_cache": IN_FP8["v_cache"]}, "v_cache has type fp8"),
        ("append_kv", {"v_cache": GOOD_CALLS["append_kv"]["k_cache"]}, "overlaps"),
        ("append_kv", {"slots": zeros(5, dtype=torch.int32)}, "slots has shape"),
        ("append_kv", {"k_scale": floats(2)}, "only fp8 has scales"),
        ("append_kv", IN_FP8 | {"v_scale": floats(3)}, "v_scale has shape"),
        ("merge_attention", {"outs": [], "lses": []}, "outs has 0 arrays"),
        ("merge_attention", {"outs": [zeros(5, 3, 8)] * 33, "lses": [floats(3, 5)] * 33}, "stacked"),
        ("merge_attention", {"lses": [floats(3, 5)]}, "lses has 1 arrays"),
        ("merge_attention", {"lses": [floats(5, 3)] * 2}, r"lses\[0\] has shape"),
        ("merge_attention", {"outs": [zeros(5, 3, 8), zeros(5, 3, 4)]}, r"outs\[1\] has shape"),
        ("merge_attention", {"outs": zeros(5, 3, 8), "lses": floats(3, 5)}, "but stacked it must be"),
    ],
)
def test_bad_calls(operator, changes, message):
    with pytest.raises(ValueError, match=message):
        getattr(kachel, operator)(**GOOD_CALLS[operator] | changes)
