"""The faults that users of other attention libraries have met, and indices that are out of range."""

import math

import pytest

import kachel

torch = pytest.importorskip("torch")

import attention_checks  # noqa: E402
import attention_reference as reference  # noqa: E402
from attention_cases import (  # noqa: E402
    FP8,
    Case,
    arguments_of,
    poisoned,
)
from attention_checks import (  # noqa: E402
    BIASED,
    FP8_CACHE,
    LARGEST_INDEX,
    PACKED,
    PAGED,
    PLAIN,
    beyond_the_usual,
    check,
    check_case,
    on_kernels_of,
)

device = attention_checks.device


@on_kernels_of(PLAIN)
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 1), (14, 2), (3, 3)])
def test_any_ratio_of_heads(device, heads, kv_heads):
    check_case(PLAIN.but(heads=heads, kv_heads=kv_heads, q_lengths=(23,), k_lengths=(33,)), device)


@on_kernels_of(PLAIN)
@pytest.mark.parametrize("keys", [1, 63, 65, 129])
def test_padded_keys_stay_out_of_the_denominator(device, keys):
    """A padded key would have a score of 0, which is far above these."""
    arguments = arguments_of(PLAIN.but(q_lengths=(37,), k_lengths=(keys,)), device)
    arguments["q"].abs_()
    arguments["k"].abs_().neg_()
    check(arguments)


@on_kernels_of(PLAIN)
@pytest.mark.parametrize("score", [-57344, 57344])
def test_scores_far_from_zero(device, score):
    arguments = arguments_of(PLAIN.but(scale=1.0), device, flat=True)
    arguments["q"].fill_(32)
    arguments["k"].fill_(score / 32 / PLAIN.d)
    check(arguments)


@on_kernels_of(PLAIN)
@pytest.mark.parametrize("slope", [1, -1])
def test_scores_that_keep_rising_or_falling(device, slope):
    """The running maximum changes in every tile of keys, or in none, by more than fp32's exponent has room for."""
    arguments = arguments_of(PLAIN.but(q_lengths=(37,), k_lengths=(250,), scale=1.0), device)
    arguments["q"].zero_()[..., 0] = slope
    arguments["k"][..., 0] = torch.arange(250, device=device)[:, None]
    check(arguments)


@on_kernels_of(PLAIN)
@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_a_scale_that_is_not_positive(device, scale):
    check(arguments_of(PLAIN.but(scale=scale), device))


@on_kernels_of(PLAIN)
@pytest.mark.parametrize(("queries", "keys"), [(37, 0), (0, 70), (0, 0)])
def test_no_keys_or_no_queries(device, queries, keys):
    check_case(PLAIN.but(q_lengths=(queries,) * 2, k_lengths=(keys,) * 2), device)


@beyond_the_usual
def test_keys_that_a_batch_shares_by_a_stride_of_0(device):
    arguments = arguments_of(PLAIN.but(heads=4, kv_heads=2), device)
    check(
        arguments | {"k": arguments["k"][:1].expand(2, -1, -1, -1), "v": arguments["v"][:, :, :1].expand(-1, -1, 2, -1)}
    )


@on_kernels_of(BIASED)
@pytest.mark.parametrize("value", [-60000.0, -1e9, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize(("queries", "keys"), [(37, 70), (3, 70), (37, 600)], ids=["whole", "decoding", "split"])
def test_a_finite_mask_value_is_a_number_like_any_other(device, value, queries, keys):
    """Where it is on all keys of a row, it hides none of them. transformers masks with the least number."""
    arguments = arguments_of(BIASED.but(q_lengths=(queries,), k_lengths=(keys,)), device, flat=True)
    bias = arguments["bias"]
    bias.zero_()
    bias[:, :, ::2, :66] = value
    bias[:, :, ::3] = value
    check(arguments)


@on_kernels_of(BIASED)
def test_a_query_whose_first_tiles_are_all_hidden(device):
    arguments = arguments_of(BIASED.but(q_lengths=(37,), k_lengths=(200,)), device)
    arguments["bias"][..., ::2, :193] = -math.inf
    arguments["bias"][..., 4, :] = -math.inf
    check(arguments)


@on_kernels_of(PACKED)
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_empty_sequences_and_queries_before_the_first_key(device, align):
    check_case(PACKED.but(q_lengths=(0, 70, 5, 0, 9, 0), k_lengths=(0, 3, 0, 8, 66, 0), align=align), device)


@on_kernels_of(PACKED)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_neighbouring_sequence_or_head_does_no_harm(device, poison):
    arguments = arguments_of(PACKED.but(q_lengths=(20, 20, 20), k_lengths=(20, 20, 20)), device)
    rows = torch.ones(60, 2, 1, dtype=torch.bool, device=device)
    rows[20:40], rows[:, 1] = False, False
    for name in "qkv":
        arguments[name].masked_fill_(~rows, poison)
    check(arguments, rows=rows, only=[0, 2])


@on_kernels_of(PACKED)
def test_queries_of_no_sequence_give_0(device):
    arguments = arguments_of(PACKED.but(q_lengths=(20, 30), k_lengths=(20, 30)), device)
    arguments["cu_seqlens_q"][2] = 27
    poisoned((50, 2, PACKED.d), PACKED.dtype, device)  # The allocator is likely to use this memory for the result.
    out = kachel.attention(**arguments, return_lse=True)[0]
    reference.assert_rows(out, reference.expect(**arguments))


def assert_contained(arguments, good_rows):
    """Sequence 0 is well formed. There is NaN around each array and nowhere inside, so any would come from outside."""
    q = arguments["q"]
    rows = torch.zeros((*q.shape[:-1], 1), dtype=torch.bool, device=q.device)
    rows[:good_rows] = True
    for name in "kv":
        arguments[name].copy_(arguments[name].float().nan_to_num(1))
    check(arguments, rows=rows, only=[0], layout="dense")
    assert bool(kachel.attention(**arguments, return_lse=True)[0].isfinite().all())


@on_kernels_of(PACKED)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("rest", [(40, 61), (LARGEST_INDEX, LARGEST_INDEX), (40, 25), (45, -LARGEST_INDEX - 1)])
def test_cumulative_lengths_out_of_range(device, name, rest):
    arguments = arguments_of(PACKED.but(q_lengths=(20, 20, 20), k_lengths=(20, 20, 20)), device)
    arguments[name][2:] = torch.tensor(rest)
    assert_contained(arguments, good_rows=20)


@on_kernels_of(PAGED)
@pytest.mark.parametrize("page_size", [1, 5, 16, 128])
def test_decoding_and_prefill_in_one_call(device, page_size):
    """Unused slots and the pages before the window hold NaN, and unused entries of the table are wild."""
    check_case(PAGED.but(q_lengths=(1, 45, 0, 3, 1), k_lengths=(150, 45, 9, 131, 1), page_size=page_size), device)


@on_kernels_of(PAGED)
def test_page_numbers_over_65535(device):
    check_case(PAGED.but(q_lengths=(30, 1), k_lengths=(30, 50), kv_heads=1, page_size=1, spare_pages=65530), device)


@on_kernels_of(PAGED)
@pytest.mark.parametrize(
    ("name", "value"),
    [("block_table", each) for each in (-1, 9, 1 << 24, LARGEST_INDEX, -LARGEST_INDEX - 1)]
    + [("seqlens_k", each) for each in (-1, 1000, LARGEST_INDEX, -LARGEST_INDEX - 1)],
)
def test_pages_and_lengths_out_of_range(device, name, value):
    arguments = arguments_of(PAGED.but(q_lengths=(20, 20), k_lengths=(40, 60)), device)
    assert len(arguments["k"]) == 9
    arguments[name][1] = value
    assert_contained(arguments, good_rows=20)


@on_kernels_of(FP8_CACHE)
@pytest.mark.parametrize("length", [-1, 1000, LARGEST_INDEX])
def test_a_length_out_of_range_without_pages(device, length):
    arguments = arguments_of(FP8_CACHE, device)
    arguments["seqlens_k"][1] = length
    assert_contained(arguments, good_rows=1)


@on_kernels_of(FP8_CACHE)
def test_empty_parts_of_split_keys(device):
    """The longest sequence makes the keys split, and the others leave most parts, or all, empty."""
    longest = 20000 if device == "cuda" else 600
    check_case(FP8_CACHE.but(q_lengths=(1,) * 4, k_lengths=(0, longest, 1, 65)), device)


@beyond_the_usual
@pytest.mark.parametrize("queries", [1, 3])
def test_a_window_over_split_keys(device, queries):
    longest = 9000 if device == "cuda" else 520
    case = Case(cache="paged", causal=True, heads=8, kv_heads=2, q_lengths=(queries,) * 2)
    for left in (0, 63, 64, 127, 128, 257, longest // 2, longest - 2):
        check_case(case.but(k_lengths=(longest, longest // 2 + 1), window=(left, None)), device)


@on_kernels_of(FP8_CACHE)
def test_retrieval_from_a_long_cache_in_fp8(device):
    """One key has half of the weight. In a short sum the many small terms of the others would be lost beside it."""
    length = 2**17 if device == "cuda" else 512
    arguments = arguments_of(FP8_CACHE.but(q_lengths=(1,), k_lengths=(length,), scale=1.0), device)
    k, v = (torch.zeros(1, length, 2, FP8_CACHE.d, device=device) for _ in range(2))
    k[:, 3, :, 0] = 1
    v[:], v[:, 3] = 1, torch.arange(FP8_CACHE.d, device=device)
    arguments["q"].zero_()[..., 0] = math.log(length)
    arguments["k_scale"].fill_(1)
    check(arguments | {"k": k.to(FP8), "v": v.to(FP8)})


@on_kernels_of(FP8_CACHE)
def test_small_weights_on_a_cache_in_fp8_keep_the_bits_of_bf16(device):
    arguments = arguments_of(FP8_CACHE.but(q_lengths=(1,), k_lengths=(64,), scale=1.0), device)
    k, v = torch.zeros(1, 64, 2, FP8_CACHE.d, device=device), torch.full((1, 64, 2, FP8_CACHE.d), 448.0, device=device)
    k[:, -1, :, 0], v[:, -1] = 1, 0
    arguments["q"].zero_()[..., 0] = 17.5
    arguments["k_scale"].fill_(1)
    check(arguments | {"k": k.to(FP8), "v": v.to(FP8)})
