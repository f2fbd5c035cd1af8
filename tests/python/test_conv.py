"""conv and its gradients against PyTorch in float64. The contract suite has what holds for all operators."""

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


@pytest.fixture(params=["sim:sm90", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request, monkeypatch):
    return small.device_for(request.param, monkeypatch)


def channels_last(shape, device, dtype=BF16):
    return integers((shape[0], *shape[2:], shape[1]), dtype, device).movedim(-1, 1)


def some(cases, count=1):
    """Each costs the simulator a few kernels, so without a GPU the usual run takes few."""
    everything = small.EVERYTHING or torch.cuda.is_available()
    return cases if everything else random.Random(small.SEED).sample(list(cases), count)


def random_layer(draw, device):
    dims = draw.choice([1, 2, 2, 3])
    groups, inputs, outputs = draw.choice(
        [(1, 3, 16), (1, 64, 24), (1, 40, 72), (1, 13, 5), (2, 64, 64), (3, 8, 24), (3, 1, 2), (1, 1, 9)]
        + [(draw.choice([3, 8]), each, each) for each in (1, 1, 2, 4, 8)]
    )
    size = [draw.randint(1, [17, 5, 3][dims - 1]) for _ in range(dims)]
    window = {
        "stride": [draw.choice([1, 1, 2, 2, 3, 9]) for _ in size],
        "dilation": [draw.choice([1, 1, 1, 2, 3]) for _ in size],
        "padding": [(draw.randint(0, 3), draw.randint(0, 3)) for _ in size],
        "groups": groups,
    }
    spans = [(taps - 1) * apart + 1 for taps, apart in zip(size, window["dilation"], strict=True)]
    pixels = [span + draw.randint(0, [60, 12, 3][dims - 1]) for span in spans]
    dtype = draw.choice([BF16, BF16, torch.float16, torch.float32])
    x, w = (
        channels_last(shape, device, dtype) if draw.random() < 0.7 else integers(shape, dtype, device)
        for shape in ([draw.randint(1, 2), groups * inputs, *pixels], [groups * outputs, inputs, *size])
    )
    return x, w, integers([len(w)], dtype, device) if draw.random() < 0.5 else None, window


@pytest.mark.parametrize("number", some(range(48 if torch.cuda.is_available() else 16)))
def test_random_layers(device, number):
    x, w, bias, window = random_layer(random.Random(f"{small.SEED} {number}"), device)
    small.check_conv(x, w, bias, passes="yxw" if small.EVERYTHING or device == "cuda" else "yxw"[number % 3], **window)


IM2COL = {
    "1-D": ((3, 72, 50), (16, 72, 3), {"stride": 2, "padding": 1}),
    "2-D": ((2, 64, 9, 7), (64, 64, 3, 2), {"stride": (1, 2), "dilation": (2, 1), "padding": [(2, 0), (1, 3)]}),
    "3-D": ((2, 128, 3, 4, 5), (16, 64, 2, 3, 1), {"padding": (1, 0, 2), "groups": 2}),
    "multicast": ((2, 64, 12, 12), (256, 64, 2, 2), {"config": {"unstable.multicast": 2}}),
    "past its corners' reach": ((1, 64, 2, 2, 20), (8, 64, 1, 1, 2), {"dilation": 17}),
}


@pytest.mark.parametrize(("name", "written"), some([(name, written) for name in IM2COL for written in "yxw"], 2))
def test_tma_in_im2col_mode(hopper, name, written):
    x, w, window = IM2COL[name]
    small.check_conv(channels_last(x, hopper), channels_last(w, hopper), passes=written, **window)


@pytest.mark.parametrize(("inputs", "groups"), some([(1, 4), (4, 2), (40, 2), (3, 1)]))
def test_a_nan_reaches_only_its_own_group_and_taps(device, inputs, groups):
    x, w = channels_last((1, inputs * groups, 3, 7), device), channels_last((inputs * groups, inputs, 3, 3), device)
    x[0, -1, 2, 6] = torch.nan
    small.check_conv(x, w, passes="yw", groups=groups)


@pytest.mark.parametrize(("size", "dilation", "groups"), some([(1, 1, 1), (2, 2, 1), (2, 1, 8), (3, 1, 1)]))
def test_inputs_that_no_filter_reaches_get_zeros(device, size, dilation, groups):
    x, w = channels_last((1, 8, 11), device), channels_last((8, 8 // groups, size), device)
    window = {"stride": 4 if size < 3 else 3, "dilation": dilation, "groups": groups}
    dy = torch.ones_like(functional.conv1d(x.float(), w.float(), **window), dtype=BF16)
    dx = kachel.conv_backward_input(dy, w, [11], **window, out=torch.full_like(x, torch.nan))
    assert_rounded(dx, torch.nn.grad.conv1d_input(x.shape, wide(w), wide(dy), **window))


def test_autograd_also_when_compiled_and_of_gradients(device):
    shapes = [(1, 8, 5), (8, 8, 3)]
    leaves = [*(channels_last(shape, device, torch.float32) for shape in shapes), integers([8], torch.float32, device)]
    ours, theirs = ([make(each).clone().requires_grad_() for each in leaves] for make in (torch.clone, wide))

    def layer(x, w, bias):
        return kachel.conv(x, w, bias, padding="same", activation="relu")

    def gradients(y, of):
        return torch.autograd.grad(y, of, y.clamp(max=1).detach(), create_graph=True)

    first = gradients(layer(*ours), ours), gradients(functional.conv1d(*theirs, padding="same").relu(), theirs)
    second = [
        torch.autograd.grad(sum((g * g).sum() for g in each[:2]), of[:2])
        for each, of in zip(first, (ours, theirs), strict=True)
    ]
    for result, expected in [*zip(*first, strict=True), *zip(*second, strict=True)]:
        assert_rounded(result.detach(), expected.detach())
    y = compiled(layer)(*ours)
    assert_same(torch.autograd.grad(y, ours, y.clamp(max=1).detach()), tuple(each.detach() for each in first[0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: kachel.conv(x, x),
        lambda x: kachel.conv_backward_input(x, x, (5,)),
        lambda x: kachel.conv_backward_weight(x, x, 1),
    ],
)
def test_one_tensor_may_be_both_inputs_when_compiled(function):
    x = channels_last((8, 8, 3), "cpu", torch.float32).requires_grad_()
    assert_same(*(torch.autograd.grad(way(x).sum(), x) for way in (compiled(function), function)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 3}, "groups is 3"),
        ({"groups": 2}, r"w has shape \(4, 4, 3\)"),
        ({"stride": 0}, "stride is"),
        ({"dilation": 4}, "The window must fit"),
        ({"padding": "same", "stride": 2}, "padding is 'same'"),
        ({"bias": torch.ones(3)}, "bias has shape"),
        ({"activation": "swiglu"}, "activation is"),
        ({"w": torch.ones(4, 4, 3, 3)}, "the same one to three spatial"),
        ({"w": torch.ones(4, 4, 3).half()}, "w has type"),
    ],
)
def test_bad_calls(change, message):
    with pytest.raises(ValueError, match=message):
        kachel.conv(**{"x": torch.ones(1, 4, 6), "w": torch.ones(4, 4, 3)} | change)


def test_gradients_refuse_a_dy_of_another_layer():
    with pytest.raises(ValueError, match=r"dy has shape \(1, 4, 5\)"):
        kachel.conv_backward_input(torch.ones(1, 4, 5), torch.ones(4, 4, 3), [6])
    with pytest.raises(ValueError, match=r"dy has shape \(1, 4, 5\)"):
        kachel.conv_backward_weight(torch.ones(1, 4, 6), torch.ones(1, 4, 5), 3)
