"""The operators under graphs and overlapped launches, and on the longest row."""

import pytest

import kachel
from gpu import NEEDS_A_GPU, capture, hold_stream, random_bf16, torch, wrong_rounds

pytestmark = NEEDS_A_GPU


def chain(x, weight, between=lambda: None):
    """Each operator reads what the one before it wrote."""
    y = x
    for step in (
        lambda y: kachel.layer_norm(y, weight, weight),
        lambda y: kachel.add_rms_norm_quantize(y, x, weight, "fp8", 128)[1],
        kachel.transpose,
        kachel.transpose,
        lambda y: kachel.rms_norm(y, weight),
        kachel.softmax,
        lambda y: kachel.quantize(y, "int8").codes,
    ):
        y = step(y)
        between()
    return y


@pytest.mark.parametrize("shape", [(1, 4096), (8, 28672), (512, 5120)])
def test_overlapped_launches_give_the_same_bits(shape):
    inputs = [random_bf16(*shape, seed) for seed in range(2)]
    weight = random_bf16(1, shape[1], 2)[0]
    expected = [chain(x, weight, torch.cuda.synchronize) for x in inputs]
    hold_stream()
    assert wrong_rounds([chain(inputs[i % 2], weight) for i in range(100)], expected) == []


def test_a_graph_replays_on_new_values():
    x, weight = random_bf16(16, 20480, 0), random_bf16(1, 20480, 1)[0]
    graph, result = capture(lambda: chain(x, weight))
    for seed in (2, 3):
        x.copy_(random_bf16(16, 20480, seed))
        graph.replay()
        assert torch.equal(result, chain(x, weight))


def test_the_longest_row():
    x = torch.zeros(2**31 - 1, dtype=torch.float16, device="cuda")
    x[-1], x[5] = 30, 29
    assert kachel.reduce(x, "sum").item() == 59
    assert kachel.topk_softmax(x, 3)[1].tolist() == [2**31 - 2, 5, 0]
