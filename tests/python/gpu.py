"""Tools for the tests of streams and graphs. Importing this skips them where there is no PyTorch."""

import itertools

import pytest

torch = pytest.importorskip("torch")
NEEDS_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")]


def random_bf16(rows, cols, seed, scale=1.0):
    generator = torch.Generator("cuda").manual_seed(seed)
    return (torch.randn(rows, cols, device="cuda", generator=generator) * scale).bfloat16()


def hold_stream(cycles=50_000_000):
    """Stalls the current stream, so that the launches behind it run back to back, not at the pace of Python."""
    torch.cuda._sleep(cycles)


def capture(work):
    graph = torch.cuda.CUDAGraph()
    # JAX polls its streams from a thread of its own, which in the default mode would break a long capture, and JAX too.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = work()
    return graph, result


def wrong_rounds(results, expected):
    """The indices at which `results` differs from `expected`, which repeats."""
    torch.cuda.synchronize()
    differs = [(result != right).any() for result, right in zip(results, itertools.cycle(expected))]
    return torch.stack(differs).nonzero().flatten().tolist()
