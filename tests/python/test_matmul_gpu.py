"""What only a GPU can test of matmul: graphs, streams, scratch and devices."""

import gc
import itertools

import pytest

import kachel
import reference
from gpu import NEEDS_A_GPU, capture, hold_stream, random_bf16, torch, wrong_rounds
from kachel._frameworks import framework_of
from kachel._native import Type
from reference import ALLOWED_ERROR, BF16, assert_rounded, integers

pytestmark = NEEDS_A_GPU

# M, N and K. The second is large enough that aligned copies of a and b pay.
ALIGNED, UNALIGNED = (520, 1024, 2048), (2047, 2049, 2051)
each_shape = pytest.mark.parametrize("shape", [ALIGNED, UNALIGNED], ids=["no scratch", "scratch"])


def operands(shape, seed=0):
    m, n, k = shape
    return random_bf16(m, k, seed), random_bf16(k, n, 1000 + seed)


def alone(a, b):
    """A checked result, from a call with nothing before, beside or after it."""
    torch.cuda.synchronize()
    c = kachel.matmul(a, b)
    torch.cuda.synchronize()
    expected = a.double() @ b.double()
    assert float((c.double() - expected).norm() / expected.norm()) < ALLOWED_ERROR[BF16]
    return c


def test_a_large_unaligned_product_takes_scratch_from_the_framework(library, monkeypatch):
    if library.device == "cpu":
        pytest.skip("too large for the simulator")
    m, n, k = UNALIGNED
    a, b = integers((m, k)), integers((k, n), seed=1)
    arrays = library.make(a), library.make(b)
    if hasattr(library, "torch"):  # whose arrays the extension makes without calling Python
        before = library.torch.cuda.memory_stats()["allocation.all.allocated"]
        result = kachel.matmul(*arrays)
        assert library.torch.cuda.memory_stats()["allocation.all.allocated"] == before + 2
    else:
        framework = framework_of("a", arrays[0])
        types, empty = [], framework.empty
        monkeypatch.setattr(framework, "empty", lambda *request: (types.append(request[1]), empty(*request))[1])
        result = kachel.matmul(*arrays)
        assert types == [Type.bf16, Type.uint8]
    assert_rounded(library.read(result), reference.matmul(a, b))


@each_shape
def test_scratch_is_taken_only_if_needed_and_goes_back(shape):
    a, b = operands(shape)
    out = alone(a, b)
    gc.collect()
    before = torch.cuda.memory_stats()
    kachel.matmul(a, b, out=out)
    after = torch.cuda.memory_stats()
    taken, freed = (
        after[f"allocation.all.{kind}"] - before[f"allocation.all.{kind}"] for kind in ("allocated", "freed")
    )
    assert taken == freed == (shape == UNALIGNED)


@each_shape
def test_a_graph_survives_a_larger_call_and_replays_twice(shape):
    a, b = operands(shape)
    graph, c = capture(lambda: kachel.matmul(a, b))
    alone(*operands([side + 1024 for side in shape]))
    for seed in (1, 2):
        for array, values in zip((a, b), operands(shape, seed), strict=True):
            array.copy_(values)
        graph.replay()
        assert torch.equal(c, alone(a, b))


def test_a_loop_over_batches_shares_its_scratch_in_a_graph():
    m, n, k = UNALIGNED
    a, b = random_bf16(2 * m, k, 0).view(2, 1, m, k), random_bf16(2 * k, n, 1).view(2, k, n)
    graph, c = capture(lambda: kachel.matmul(a, b))
    graph.replay()
    assert torch.equal(c, alone(a, b))


@each_shape
def test_two_streams(shape):
    inputs = [operands(shape, seed) for seed in range(3)]
    expected = [alone(a, b) for a, b in inputs]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    results = [torch.zeros_like(c) for _ in range(20) for c in expected]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            hold_stream()
    for out, (a, b), stream in zip(results, itertools.cycle(inputs), itertools.cycle(streams)):
        with torch.cuda.stream(stream):
            kachel.matmul(a, b, out=out)
    assert wrong_rounds(results, expected) == []


@each_shape
def test_matmul_joins_the_current_stream_and_does_not_wait(shape):
    new_a, new_b = operands(shape)
    expected = alone(new_a, new_b)
    with torch.cuda.stream(torch.cuda.Stream()):
        a, b, out = map(torch.zeros_like, (new_a, new_b, expected))
        # A first allocation on this stream may wait for the device.
        kachel.matmul(a, b, out=out)
        torch.cuda.synchronize()
        hold_stream(1_000_000_000)
        released = torch.cuda.Event()
        released.record()
        kachel.matmul(a.copy_(new_a), b.copy_(new_b), out=out)
        assert not released.query()
    assert wrong_rounds([out], [expected]) == []


@pytest.mark.parametrize("multicast", [2, 4])
def test_blocks_of_a_multicast_outlive_each_others_arrivals(multicast):
    """With a short K the stores pile up, and a stage's release waits behind them while the other blocks finish."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper multicasts")
    a, b = operands((768, 27648, 128))
    expected = alone(a, b)
    config = {"tile": (128, 128, 64), "persistent": True, "unstable.multicast": multicast}
    out = torch.zeros_like(expected)
    for _ in range(5000):
        kachel.matmul(a, b, out=out, config=config)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(("home", "away"), [("cuda:0", "cpu"), ("cpu", "cuda:0")])
@pytest.mark.parametrize("name", ["b", "bias", "out"])
def test_an_array_on_another_device_is_refused(name, home, away):
    shapes = {"a": (16, 40), "b": (40, 24), "bias": (24,), "out": (16, 24)}
    arrays = {each: torch.ones(shape, dtype=torch.bfloat16, device=home) for each, shape in shapes.items()}
    arrays[name] = arrays[name].to(away)
    with pytest.raises(ValueError, match=rf"\b{name} is on {away}"):
        kachel.matmul(**arrays)
    assert bool((arrays["out"] == 1).all())
