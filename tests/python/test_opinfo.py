"""The small operators on the shapes and options of PyTorch's own samples, which hold small integers here."""

import functools
import random

import pytest

import small_operators as small
from compiling import torch

# Importing the samples takes about ten seconds, and the simulator a run of g++ for most.
MOST_ON_A_SIMULATOR = 24


def with_batch(check, spatial):
    """Kachel wants N, which PyTorch does not."""
    return lambda x, *rest, **keywords: check(x if x.ndim == spatial + 2 else x[None], *rest, **keywords)


def check_topk(x, k, dim=-1, largest=True, _sorted=True):
    small.check_topk(torch.atleast_1d(x if largest else -x).movedim(dim, -1), k)


def check_reduce(reduction, x, dim=None, keepdim=False):
    small.check_reduce(x, reduction, dim if x.ndim > 0 else None)


def check_einsum(operands, equation):
    """A lone operand is multiplied by one."""
    if len(operands) == 1:
        left, arrow, right = equation.partition("->")
        operands, equation = [*operands, operands[0].new_ones(())], f"{left},{arrow}{right}"
    small.check_einsum(equation, *operands)


def check_conv(spatial, x, w, bias, **window):
    """PyTorch also takes a list for `padding`, which here would have pairs."""
    window = {name: tuple(value) if isinstance(value, list) else value for name, value in window.items()}
    small.check_conv(
        x if x.ndim == spatial + 2 else x[None],
        like(w, x.device),
        bias if bias is None else like(bias, x.device),
        **window,
    )


CHECKS = {
    **{f"nn.functional.conv{dims}d": functools.partial(check_conv, dims) for dims in (1, 2, 3)},
    **{f"nn.functional.max_pool{dims}d": with_batch(small.check_max_pool, dims) for dims in (1, 2, 3)},
    **{f"nn.functional.avg_pool{dims}d": with_batch(small.check_avg_pool, dims) for dims in (1, 2, 3)},
    **{name: functools.partial(check_reduce, name.removeprefix("a")) for name in ("sum", "mean", "amax", "amin")},
    "nn.functional.unfold": with_batch(small.check_unfold, 2),
    "topk": check_topk,
    "einsum": check_einsum,
}


def like(tensor, device):
    if isinstance(tensor, torch.Tensor):
        return small.integers(tensor.shape, torch.float32, device, most=9)
    return [like(each, device) for each in tensor]


@pytest.mark.parametrize("target", small.TARGETS)
@pytest.mark.parametrize("name", CHECKS)
def test_pytorchs_samples(name, target, monkeypatch):
    device = small.device_for(target, monkeypatch)
    if device == "cpu" and not small.EVERYTHING:
        pytest.skip("set KACHEL_TEST_ALL=1 for these")
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    samples = list(next(op for op in op_db if op.name == name).sample_inputs("cpu", torch.float32))
    assert samples
    random.Random(small.SEED).shuffle(samples)
    for sample in samples[: MOST_ON_A_SIMULATOR if device == "cpu" else None]:
        print(sample.summary())
        CHECKS[name](like(sample.input, device), *sample.args, **sample.kwargs)
