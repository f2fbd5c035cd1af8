"""The formats and the experts under graphs and on several streams."""

import numpy as np
import pytest

import formats
import kachel
import libraries
import reference
from gpu import NEEDS_A_GPU, capture, hold_stream, torch, wrong_rounds
from reference import BF16, FP32, INT32, assert_rounded, integers

pytestmark = NEEDS_A_GPU

SHAPE = (512, 1024)


@pytest.fixture
def gpu():
    return libraries.load("torch-cuda")


@pytest.mark.parametrize("kind", ["bf16", "int4", "int4 in act-order", "mxfp4"])
def test_offsets_may_change_between_replays(gpu, kind):
    weight, x = formats.of_kind(kind, (5, 96, 256)), integers((300, 256))
    w, on_gpu, offsets = weight.pack(gpu), gpu.make(x), gpu.make(np.zeros(5, INT32))
    graph, y = capture(lambda: kachel.grouped_linear(on_gpu, w, offsets))
    for ends in ([60, 120, 180, 240, 300], [0, 0, 299, 299, 300], [1, 2, 3, 3, 3], [0] * 5, [300] * 5):
        offsets.copy_(torch.tensor(ends))
        y.fill_(7)
        graph.replay()
        expected = np.zeros((300, 96))  # Kachel allocated y, so each replay writes all of it.
        expected[: ends[-1]] = formats.grouped_linear(x, weight.values, ends)
        assert_rounded(gpu.read(y), expected)


@pytest.mark.parametrize("m", [3, 520])
@pytest.mark.parametrize("kind", ["int4 with zeros", "fp8 in blocks", "nvfp4", "sparse"])
def test_a_replay_sees_an_update_of_every_part(gpu, kind, m):
    old, new, x = formats.of_kind(kind, SHAPE), formats.of_kind(kind, SHAPE, seed=1), integers((m, SHAPE[1]))
    if "global_scale" in old.arrays:
        old.arrays["global_scale"] *= 2
    w, on_gpu = old.pack(gpu), gpu.make(x)
    graph, y = capture(lambda: kachel.linear(on_gpu, w))
    w.update(**new.on(gpu))
    graph.replay()
    assert_rounded(gpu.read(y), reference.linear(x, new.values))


def test_quantize_and_linear_replay_together(gpu):
    w, x = formats.of_kind("fp8 in blocks", SHAPE).pack(gpu), gpu.make(integers((70, SHAPE[1])))
    graph, y = capture(lambda: kachel.linear(kachel.quantize(x, "fp8", 128), w))
    x.copy_(gpu.make(integers((70, SHAPE[1]), seed=1)))
    graph.replay()
    assert torch.equal(y, kachel.linear(kachel.quantize(x, "fp8", 128), w))


def test_each_call_has_its_own_scratch(gpu):
    """On two streams, and in a graph that is replayed after a larger call."""
    weight = formats.of_kind("int4 in act-order", SHAPE)
    w, values = weight.pack(gpu), [integers((m, SHAPE[1]), seed=m) for m in (3, 5, 520)]
    inputs = [gpu.make(x) for x in values]
    expected = [gpu.make(reference.linear(x, weight.values).astype(BF16)) for x in values]
    graph, y = capture(lambda: kachel.linear(inputs[0], w))
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(120):
        with torch.cuda.stream(streams[turn % 2]):
            if turn < 2:
                hold_stream()
            results.append(kachel.linear(inputs[turn % 3], w))
    graph.replay()
    assert wrong_rounds(results, expected) == []
    assert torch.equal(y, expected[0])


@pytest.mark.parametrize(
    ("kind", "experts", "x_format", "options"),
    [("gated", (), None, {"activation": "swiglu"}), ("fp8 in blocks", (), "fp8", {}), ("int4", (4,), None, {})],
)
def test_after_warm_up_nothing_compiles(gpu, kind, experts, x_format, options, tmp_path, monkeypatch):
    w = formats.of_kind(kind, (*experts, *SHAPE)).pack(gpu)
    inputs = [torch.ones(m, SHAPE[1], dtype=torch.bfloat16, device="cuda") for m in (1, 16, 40, 100, 300, 5000)]
    inputs = [kachel.quantize(x, x_format, 128) for x in inputs] if x_format else inputs
    assert kachel.warm_up(w, x_format or "bf16", group_size=128 if x_format else None, **options) > 0
    monkeypatch.setenv("KACHEL_CACHE_DIR", str(tmp_path))
    for x in inputs:
        if experts:
            kachel.grouped_linear(x, w, gpu.make(np.ones(experts, INT32)))
        else:
            kachel.linear(x, w, **options)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("kind", formats.KINDS)
def test_to_the_gpu_and_back(gpu, kind):
    weight, x = formats.of_kind(kind), integers((6, reference.K))
    on_gpu = weight.pack().to("cuda")
    assert_rounded(gpu.read(kachel.linear(gpu.make(x), on_gpu)), reference.linear(x, weight.values))
    assert_rounded(on_gpu.to("cpu").unpack(), weight.values, FP32)
