"""Holds the small operators against PyTorch in float64. Importing this skips the tests where there is no PyTorch."""

import os

import pytest

import kachel
from compiling import torch

functional = torch.nn.functional

EVERYTHING = os.environ.get("KACHEL_TEST_ALL") == "1"
SEED = int(os.environ.get("KACHEL_TEST_SEED") or 0)
SIMULATORS = ["sim:sm90", "sim:sm80", "sim:gfx942", "sim:gfx950", "sim:gfx1201"]
TARGETS = [*(SIMULATORS if EVERYTHING else [SIMULATORS[SEED % 5]]), pytest.param("cuda", marks=pytest.mark.gpu)]


def device_for(target, monkeypatch):
    if target != "cuda":
        monkeypatch.setenv("KACHEL_TARGET", target)
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return "cuda"


def integers(shape, dtype, device, most=3):
    return torch.randint(-most, most + 1, shape, generator=torch.Generator().manual_seed(SEED)).to(device, dtype)


def assert_rounded(result, expected, divides=False):
    """Sums of small integers are exact, so only a division can take a result off the nearest value of its type."""
    tolerance = torch.finfo(result.dtype).eps if divides else 0
    wanted = expected if divides else expected.to(result.dtype).double()
    torch.testing.assert_close(result.cpu().double(), wanted, rtol=tolerance, atol=0, equal_nan=True)


def wide(x):
    return x.cpu().double()


def check_max_pool(x, kernel_size, return_indices=False, **window):
    theirs = getattr(functional, f"max_pool{x.ndim - 2}d")(wide(x), kernel_size, return_indices=True, **window)
    ours = kachel.pool(x, "max", kernel_size, return_indices=return_indices, **window)
    assert_rounded(ours[0] if return_indices else ours, theirs[0])
    if return_indices:
        assert torch.equal(ours[1].cpu().long(), theirs[1])


def check_avg_pool(x, size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None):
    """With a divisor of its own, PyTorch's mean is a sum."""
    window = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    divisor = {"divisor_override": 1} if divisor_override else {}
    theirs = getattr(functional, f"avg_pool{x.ndim - 2}d")(wide(x), size, **window, **divisor)
    assert_rounded(kachel.pool(x, "sum" if divisor else "mean", size, **window), theirs, divides=not divisor)


def check_unfold(x, size, dilation=1, padding=0, stride=1):
    window = {"dilation": dilation, "padding": padding, "stride": stride}
    assert torch.equal(wide(kachel.im2col(x, size, **window)), functional.unfold(wide(x), size, **window))


def check_topk(x, k):
    values, indices = kachel.topk(x, k)
    theirs = wide(x).sort(descending=True, stable=True)
    assert values.dtype == x.dtype
    assert_rounded(values, theirs.values[..., :k])
    assert torch.equal(indices.cpu().long(), theirs.indices[..., :k])


def check_reduce(x, reduction, dim):
    theirs = getattr(torch, {"max": "amax", "min": "amin"}.get(reduction, reduction))(
        wide(x), () if dim is None else dim
    )
    assert_rounded(kachel.reduce(x, reduction, dim, out_dtype="fp32"), theirs, divides=reduction == "mean")


def check_einsum(equation, a, b):
    assert_rounded(kachel.einsum(equation, a, b), torch.einsum(equation, wide(a), wide(b)))


def check_conv(x, w, bias=None, passes="yxw", config=None, **window):
    """A pair in `padding` has the two sides. The passes are named after what they write."""
    inputs = [wide(each).requires_grad_() for each in (x, w)]
    padded, theirs = inputs[0], dict(window)
    if isinstance(window.get("padding"), list):
        padded = functional.pad(padded, [side for pair in reversed(theirs.pop("padding")) for side in pair])
    y = getattr(functional, f"conv{x.ndim - 2}d")(padded, inputs[1], bias if bias is None else wide(bias), **theirs)
    dy = integers(y.movedim(1, -1).shape, x.dtype, x.device, most=2).movedim(-1, 1)
    dy = dy if x.stride(1) == 1 else dy.contiguous()
    dx, dw = torch.autograd.grad(y, inputs, wide(dy))
    if "y" in passes:
        assert_rounded(kachel.conv(x, w, bias, **window, config=config), y.detach())
    if "x" in passes:
        assert_rounded(kachel.conv_backward_input(dy, w, x.shape[2:], **window, config=config), dx)
    if "w" in passes:
        assert_rounded(kachel.conv_backward_weight(x, dy, w.shape[2:], **window, config=config), dw)
