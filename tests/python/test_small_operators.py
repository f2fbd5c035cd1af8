"""pool, im2col, topk, reduce, einsum and smoothquant against PyTorch. The contract suite has what holds for all."""

import math
import random

import pytest

import kachel
import small_operators as small
from compiling import assert_same, compiled, torch
from small_operators import assert_rounded, functional, integers, wide

BF16 = torch.bfloat16


@pytest.fixture(params=small.TARGETS)
def device(request, monkeypatch):
    return small.device_for(request.param, monkeypatch)


def draws(device, usual=0):
    """Each costs the simulator a kernel or two, so the usual run takes few."""
    count = 40 if device == "cuda" else 12 if small.EVERYTHING else usual
    if count == 0:
        pytest.skip("set KACHEL_TEST_ALL=1 for these")
    return [random.Random(f"{small.SEED} {index}") for index in range(count)]


def any_layout(draw, shape, device, dtypes=(BF16, BF16, torch.float16, torch.float32)):
    """It is dense in some order, often channels-last, or a slice of such an array."""
    dims = list(range(len(shape)))
    order = draw.choice([dims, [*dims[:1], *dims[2:], *dims[1:2]], draw.sample(dims, len(dims))])
    margin = draw.choice([0, 0, 0, 1])
    whole = integers([shape[dim] + margin for dim in order], draw.choice(dtypes), device)
    return whole[tuple(slice(margin, None) for _ in dims)].permute([order.index(dim) for dim in dims])


def any_window(draw, dims, device):
    size = [draw.randint(1, 19 if dims == 1 else 5) for _ in range(dims)]
    window = {"stride": [draw.randint(1, 3) for _ in size], "padding": [draw.randint(0, each // 2) for each in size]}
    shape = [draw.randint(1, 2), draw.choice([1, 3, 8, 12]), *(2 * each + draw.randint(0, 4) for each in size)]
    return any_layout(draw, shape, device), size, window


def test_max_pools(device):
    for draw in draws(device):
        x, size, window = any_window(draw, draw.randint(1, 3), device)
        more = {"dilation": draw.randint(1, 2), "ceil_mode": draw.random() < 0.5}
        small.check_max_pool(x, size, draw.random() < 0.5, **window, **more)
        if draw.random() < 0.3:
            theirs = getattr(functional, f"max_pool{x.ndim - 2}d")(wide(x).abs(), size, **window)
            assert_rounded(kachel.pool(x, "absmax", size, **window), theirs)


def test_means_and_sums(device):
    for draw in draws(device, usual=1):
        x, size, window = any_window(draw, draw.randint(1, 3), device)
        more = {"ceil_mode": draw.random() < 0.5, "count_include_pad": draw.random() < 0.5}
        small.check_avg_pool(x, size, **window, **more, divisor_override=x.ndim > 3 and draw.random() < 0.3)


def test_im2col(device):
    for draw in draws(device):
        x, size, window = any_window(draw, 2, device)
        small.check_unfold(x, size, draw.randint(1, 2), **window)


def test_windows_at_the_edges(device):
    """With ceil_mode no window starts in the padding at the end. One that has only padding has no index."""
    x = -torch.arange(1.0, 6, device=device).view(1, 1, 5)
    assert kachel.pool(x, "max", 2, padding=1, ceil_mode=True, return_indices=True)[1].tolist() == [[[0, 1, 3]]]
    values, indices = kachel.pool(x, "max", 2, padding=[(3, 0)], return_indices=True)
    assert (values.tolist(), indices.tolist()) == ([[[-math.inf, -1, -2, -4]]], [[[-1, 0, 1, 3]]])
    x[0, 0, :2], x[0, 0, 2:4] = -math.inf, math.nan
    small.check_max_pool(x, 2, return_indices=True)


def test_strips_of_pixels_that_do_not_divide_the_height(device):
    x = integers((2, 4, 9, 5, 8), BF16, device, most=100).movedim(-1, 1)
    x[0, 3, 1, 4, 2], x[1, :, :, :3] = math.nan, -math.inf
    theirs = functional.max_pool3d(wide(x), 3, 1, 1)
    assert_rounded(kachel.pool(x, "max", 3, stride=1, padding=1, config={"strip": 4}), theirs)


def test_a_pool_follows_its_inputs_layout_under_torch_compile(torch_library):
    def pooled(x):
        return kachel.pool(x, "max", 3, stride=2, padding=[(0, 1), 1], ceil_mode=True)

    torch.compiler.reset()
    function = compiled(pooled)
    for side in (6, 7, 10):
        x = integers((2, side, side + 3, 8), BF16, torch_library.device).permute(0, 3, 1, 2)
        padded = functional.pad(wide(x), (0, 0, 0, 1), value=-math.inf)
        assert_rounded(pooled(x), functional.max_pool2d(padded, 3, 2, (0, 1), ceil_mode=True))
        assert pooled(x).is_contiguous(memory_format=torch.channels_last)
        assert_same(function(x), pooled(x))


def test_topk_of_any_k(device):
    sizes = [(2, 4200, 1100), (5, 100, 100), (1, 2049, 2049)]
    if device == "cuda" or small.EVERYTHING:
        sizes += [(3, 9000, 50), (9, 70, 3), (2, 1500, 64), (1, 1, 1), (3, 5, 0)]
    if device == "cuda":
        sizes += [(64, 128256, 50), (100, 151936, 1500), (7, 50257, 1000), (3, 50257, 50257), (70000, 130, 65)]
    for rows, cols, k in sizes:
        x = integers((rows, cols), BF16, device, most=200)
        x[0, ::7], x[-1, cols // 2 :], x[-1, 0] = math.nan, -math.inf, -0.0
        small.check_topk(x, k)


def test_reductions_over_any_dimensions(device):
    for draw in draws(device, usual=1):
        shape = [draw.choice([1, 2, 5, 8, 16]) for _ in range(draw.randint(0, 3))]
        shape.insert(draw.randint(0, len(shape)), draw.randint(1, 40) * (512 if device == "cuda" else 2))
        dim = draw.sample(range(len(shape)), draw.randint(1, len(shape)))
        x = any_layout(draw, shape, device)
        small.check_reduce(x, draw.choice(["sum", "mean", "max", "min"]), draw.choice([dim, dim, dim[0], None]))


def test_reductions_in_two_passes_and_of_whole_images(device):
    draws(device)
    x = integers((6, 3, 96, 64), BF16, device)
    small.check_reduce(x, "mean", (0, 2, 3))
    small.check_reduce(x.view(2, 1728, 32), "min", 1)
    small.check_reduce(x[:0], "sum", (0, 2))
    small.check_avg_pool(x, (96, 64))


def test_contractions(device):
    for draw in draws(device):
        extents = {letter: draw.choice([1, 2, 3, 8, 24 if device == "cuda" else 5]) for letter in "ghijkl"}
        terms = ["".join(draw.choices("ghijkl", k=draw.randint(0, 4))) for _ in range(2)]
        letters = sorted(set("".join(terms)))
        result = "".join(draw.sample(letters, draw.randint(len(letters) // 2, len(letters))))
        dtypes = [draw.choice([BF16, BF16, torch.float32])]
        a, b = (any_layout(draw, [extents[letter] for letter in term], device, dtypes) for term in terms)
        small.check_einsum(",".join(terms) + draw.choice([f"->{result}", f" -> {result}", ""]), a, b)


def test_a_contraction_whose_operands_have_no_common_order(device):
    """One operand is copied, as its view would have no vectors."""
    draws(device)
    a, b = integers((4, 24, 32, 48), BF16, device, most=2), integers((16, 48, 8, 24), BF16, device, most=2)
    small.check_einsum("aebf,dfce->abcd", a, b)
    small.check_einsum("aebf,dfce->cdab", a[..., 1:], b[:, 1:])


@pytest.mark.parametrize("result", ["bhqk", "qbhk", "qk", "kbq"])
def test_large_contractions(device, result):
    if device != "cuda":
        pytest.skip("the simulator is too slow for these")
    a = integers((3, 1000, 8, 600), BF16, device, most=2)
    equation, b = f"bqhd,bkhd->{result}", a.flip(1)
    assert_rounded(kachel.einsum(equation, a, b), torch.einsum(equation, a.double(), b.double()).cpu())


@pytest.mark.parametrize("group_size", [None, 32])
def test_smoothquant_is_quantize_of_the_product(device, group_size):
    if group_size:
        draws(device)
    x, smooth = integers((2, 3, 96), BF16, device, most=100), integers((4, 96), torch.float32, device, most=50) / 7
    ids = torch.tensor([3, 0, -1, 4, 1, 1, 2, 2**31 - 1, 0, 3, 2, 1], dtype=torch.int32, device=device).view(2, 3, 2)
    factors = torch.cat([smooth, smooth[:1] * 0])[torch.where((ids >= 0) & (ids < 4), ids, 4).long()]
    for chosen in (ids, ids[..., 1], ids.transpose(0, 1).contiguous().transpose(0, 1)):
        product = x[..., None, :] * factors if chosen.ndim == 3 else x * factors[..., 1, :]
        ours = kachel.quantize(x, "int8", group_size, smooth=smooth, ids=chosen)
        assert_same(ours, kachel.quantize(product, "int8", group_size))
    if group_size:
        assert_same(kachel.quantize(x, "fp8", 32, smooth=smooth[1]), kachel.quantize(x * smooth[1], "fp8", 32))


X = torch.zeros(2, 3, 5, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kachel.pool(X[0, 0], "max", 2), r"x has shape \(5, 5\): it must be \[N, C\]"),
        (lambda: kachel.pool(X, "max", (2, 2, 2)), r"size is \(2, 2, 2\)"),
        (lambda: kachel.pool(X, "max", 2.5), r"size is \(2.5,\)"),
        (lambda: kachel.pool(X, "max", 2, stride=0), r"stride is \(0,\)"),
        (lambda: kachel.pool(X, "max", 2, padding=[(0, -1), 0]), r"padding_after is \(-1, 0\)"),
        (lambda: kachel.pool(X, "max", 3, dilation=3), "the window spans 7"),
        (lambda: kachel.pool(X, "min", 2), "reduction is 'min'"),
        (lambda: kachel.pool(X, "mean", 2, return_indices=True), "return_indices is set"),
        (lambda: kachel.im2col(X, 2**20, padding=2**20), r"size is \(1048576, 1048576\)"),
        (lambda: kachel.topk(X, 6), "k is 6"),
        (lambda: kachel.reduce(X, "sum", 4), r"dim is \(4,\)"),
        (lambda: kachel.reduce(X, "sum", (1, -3)), "each at most once"),
        (lambda: kachel.reduce(X[:0], "max", (0, 1)), "no max or min"),
        (lambda: kachel.reduce(X, "sum", (0, 1), config={"batch_invariant": True}), "a single dimension"),
        (lambda: kachel.reduce(X, "sum", (0, 2), config={"warps": 1}), "no one stride walks"),
        (lambda: kachel.einsum("abcd->a", X, X), "each of the two operands"),
        (lambda: kachel.einsum("abc,abcd->a", X, X), r"a has shape \(2, 3, 5, 5\)"),
        (lambda: kachel.einsum('abcd,ab";->a', X, X), "two terms of letters"),
        (lambda: kachel.einsum("abcd,abcd->e", X, X), "'e' must be in an operand"),
        (lambda: kachel.einsum("abcd,abcd->aa", X, X), "only once"),
        (lambda: kachel.einsum("abcd,bacd->a", X, X), "equally long"),
        (lambda: kachel.einsum("aacd,efcd->a", X[:1], X), "equally long"),
        (lambda: kachel.quantize(X, "fp8", smooth=X[0, 0]), r"smooth has shape \(5, 5\)"),
        (lambda: kachel.quantize(X, "fp8", ids=X[..., 0].int()), "smooth is not"),
        (lambda: kachel.quantize(X, "fp8", smooth=X[0, 0], ids=X[0].int()), r"ids has shape \(3, 5, 5\)"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call()
