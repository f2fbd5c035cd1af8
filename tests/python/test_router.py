"""topk_softmax as DeepSeek's router, against that model's own arithmetic."""

import math

import pytest

import kachel

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    return request.param


def routed(logits, k, scoring, bias, groups, top_groups):
    scores = logits.double().sigmoid() if scoring == "sigmoid" else logits.double().softmax(-1)
    choice = (scores if bias is None else scores + bias).unflatten(-1, (groups, -1))
    merits = choice.topk(1 if bias is None else min(2, choice.shape[-1])).values.sum(-1)
    kept = torch.zeros_like(merits, dtype=torch.bool).scatter(-1, merits.topk(top_groups).indices, True)
    indices = choice.masked_fill(~kept[..., None], -math.inf).flatten(-2).topk(k).indices
    return scores.gather(-1, indices), indices.int()


@pytest.mark.parametrize(
    ("experts", "k", "scoring", "has_bias", "groups", "top_groups"),
    [
        pytest.param(256, 8, "sigmoid", True, 8, 4, id="DeepSeek-V3"),
        pytest.param(160, 6, "softmax", False, 8, 3, id="DeepSeek-V2"),
        pytest.param(384, 8, "sigmoid", True, 1, 1, id="no groups"),
        pytest.param(17, 3, "softmax", True, 17, 5, id="groups of one"),
        pytest.param(1023, 32, "sigmoid", False, 3, 2, id="the most"),
    ],
)
def test_it_chooses_as_the_model_does(device, experts, k, scoring, has_bias, groups, top_groups):
    logits = torch.randn(3, 7, experts).to(device)
    bias = torch.randn(experts).to(device) / 4 if has_bias else None
    options = {"scoring": scoring, "bias": bias, "groups": groups, "top_groups": top_groups}
    scores, expected = routed(logits, k, **options)
    for renormalize in (False, True):
        values, indices = kachel.topk_softmax(logits, k, renormalize=renormalize, **options)
        assert torch.equal(indices, expected)
        wanted = scores / scores.sum(-1, keepdim=True) if renormalize else scores
        torch.testing.assert_close(values.double(), wanted, rtol=2e-6, atol=0)


def test_odd_rows_give_distinct_experts_in_range(device):
    logits = torch.tensor([math.nan, -math.inf, math.inf, 0, 0], device=device)[:, None].repeat(1, 256)
    logits[4, 200] = math.nan
    options = {"scoring": "sigmoid", "bias": torch.zeros(256, device=device), "groups": 8, "top_groups": 4}
    values, indices = kachel.topk_softmax(logits, 8, renormalize=True, **options)
    assert indices.tolist() == [list(range(8))] * 4 + [[200, *range(7)]]
    expected = torch.tensor([math.nan, 0, 0.125, 0.125, math.nan], device=device)[:, None].expand(5, 8)
    torch.testing.assert_close(values, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("experts", "k", "options", "message"),
    [
        (64, 8, {"scoring": "tanh"}, "scoring is 'tanh'"),
        (64, 8, {"bias": torch.zeros(8)}, "bias has shape"),
        (64, 8, {"groups": 5}, "groups is 5"),
        (64, 8, {"groups": 0}, "groups is 0"),
        (64, 8, {"top_groups": 2}, "top_groups is 2"),
        (64, 9, {"groups": 8}, "k is 9"),
        (64, 33, {"scoring": "sigmoid"}, "k is 33"),
        (1025, 8, {"scoring": "sigmoid"}, "at most 1024 experts"),
    ],
)
def test_bad_calls(experts, k, options, message):
    with pytest.raises(ValueError, match=message):
        kachel.topk_softmax(torch.zeros(2, experts), k, **options)
