"""The order of the row operators' sums: reductions in two passes, and batch invariance."""

import os

import pytest

import kachel

torch = pytest.importorskip("torch")

EVERYTHING = os.environ.get("KACHEL_TEST_ALL") == "1"
INVARIANT = {"batch_invariant": True}
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


def assert_reduces(x, reduction):
    """Sums of small integers are exact in any order."""
    expected = REDUCTIONS[reduction](x.double(), -1).float()
    torch.testing.assert_close(kachel.reduce(x, reduction, out_dtype="fp32"), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "reduction", "dtype"),
    [
        ((1100, 264), "mean", torch.bfloat16),  # in segments
        ((37, 264), "mean", torch.bfloat16),
        ((2999, 3), "max", torch.float32),
        ((5, 1001), "max", torch.float32),
    ],
)
def test_reduce_takes_the_columns_of_a_matrix(device, shape, reduction, dtype):
    x = torch.randint(-9, 0, shape, device=device).to(dtype)
    x[-1, 0], x[0, -1] = torch.nan, -torch.inf
    for each in REDUCTIONS if EVERYTHING else [reduction]:
        assert_reduces(x.T, each)


def test_reduce_takes_long_rows_in_segments(device):
    x = torch.randint(1, 4, (2, 2**18 + 5), device=device).bfloat16()
    for reduction in REDUCTIONS if EVERYTHING else ["mean"]:
        assert_reduces(x, reduction)


def fused(x, weight):
    q, total = kachel.add_rms_norm_quantize(x, x, weight, "int8", config=INVARIANT)
    return torch.cat([q.codes.float(), q.scales, total.float()], -1)


def quantized(x, _):
    q = kachel.quantize(x, "int8", config=INVARIANT)
    return torch.cat([q.codes.float(), q.scales], -1)


OPERATORS = {
    "layer_norm": lambda x, weight: kachel.layer_norm(x, weight, weight, out_dtype="fp32", config=INVARIANT),
    "rms_norm": lambda x, weight: kachel.rms_norm(x, weight, out_dtype="fp32", config=INVARIANT),
    "softmax": lambda x, _: kachel.softmax(x, out_dtype="fp32", config=INVARIANT),
    "sum": lambda x, _: kachel.reduce(x, "sum", out_dtype="fp32", config=INVARIANT),
    "topk_softmax": lambda x, _: kachel.topk_softmax(x, 5, renormalize=True, config=INVARIANT)[0],
    "quantize": quantized,
    "add_rms_norm_quantize": fused,
}
USUAL = [
    ("layer_norm", 1067, torch.float32),
    ("rms_norm", 2056, torch.bfloat16),
    ("sum", 40, torch.float32),
]
EVERY = [
    (name, cols, dtype)
    for name in OPERATORS
    for cols, dtype in [(40, torch.float16), (1067, torch.float32), (4096, torch.float32), (50257, torch.bfloat16)]
]


@pytest.mark.parametrize(("name", "cols", "dtype"), USUAL + EVERY if EVERYTHING else USUAL, ids=str)
def test_a_batch_invariant_row_has_the_same_bits_alone_and_in_any_place(device, name, cols, dtype):
    operator, rows = OPERATORS[name], 9
    x, weight = torch.randn(rows, cols, device=device).to(dtype), torch.randn(cols, device=device).to(dtype)
    x[1] += 50  # layer_norm takes another way for such a row.
    alone = torch.cat([operator(row[None].clone(), weight) for row in x])
    padded = torch.nn.functional.pad(x, (0, 1), value=torch.nan)
    for batch in (x, padded[:, :cols], x.T.contiguous().T):
        assert torch.equal(operator(batch, weight), alone)
