"""kachel.nn under CUDA graphs, and on streams."""

import copy
import gc

import pytest

import kachel
import libraries
from gpu import NEEDS_A_GPU, capture, hold_stream, random_bf16, torch
from models import Model, X, assert_computes, assert_same_output, layer_of

pytestmark = NEEDS_A_GPU


def converted(seed):
    return kachel.nn.convert(Model(seed).cuda(), "bf16")


@torch.no_grad()
def test_a_replay_sees_new_tokens_and_a_loaded_state_dict():
    model, tokens = converted(0), torch.arange(6, device="cuda")
    model(tokens)  # cuBLAS cannot set itself up during a capture
    graph, logits = capture(lambda: model(tokens))
    model.load_state_dict(converted(1).state_dict())
    tokens += 2
    graph.replay()
    assert torch.equal(logits.cpu(), Model(1)(tokens.cpu()))


@pytest.mark.parametrize("use", [lambda layer, x: layer(x), lambda layer, x: layer.weight * 1], ids=["call", "values"])
@pytest.mark.parametrize(
    ("kind", "other_kind"), [("bf16", "int8"), ("int4", "int4 with zeros"), ("int4 in act-order", "int4 in act-order")]
)
@torch.no_grad()
def test_a_captured_layer_refuses_a_state_that_needs_other_memory(kind, other_kind, use):
    gpu = libraries.load("torch-cuda")
    (layer, _), (other, weight), x = layer_of(gpu, kind), layer_of(gpu, other_kind, seed=1), gpu.make(X)
    before = use(layer, x)
    graph, y = capture(lambda: use(layer, x))
    with pytest.raises(RuntimeError, match="a CUDA graph has captured"):
        layer.load_state_dict(other.state_dict(), assign=True)
    graph.replay()
    assert torch.equal(y, before)
    duplicate = copy.deepcopy(layer)
    duplicate.load_state_dict(other.state_dict())
    assert_computes(gpu, duplicate, weight)


@torch.no_grad()
def test_a_replay_is_right_after_a_wipe_and_a_load():
    gpu = libraries.load("torch-cuda")
    layer, x = layer_of(gpu, "int4 in act-order")[0], gpu.make(X)
    before, state = layer(x), copy.deepcopy(layer.state_dict())
    graph, y = capture(lambda: layer(x))
    for each in (*layer.buffers(), layer.bias):
        each.zero_()
    layer.load_state_dict(state, assign=True)
    graph.replay()
    assert torch.equal(y, before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the compiler's own imports
@torch.no_grad()
def test_the_compilers_own_graphs_follow_a_loaded_state_dict():
    layer = converted(0).layers[0].proj
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, mode="reduce-overhead")
    for seed in (1, 2):
        layer.load_state_dict(converted(seed).layers[0].proj.state_dict())
        for m in (3, 3, 3, 200, 200, 200, 3):
            x = torch.randn(m, layer.in_features, device="cuda", dtype=torch.bfloat16)
            assert torch.equal(compiled(x), layer(x))


def test_a_recorded_stream_keeps_a_dropped_weight_from_being_reused():
    w, x, side = kachel.pack(random_bf16(48, 256, 0), "bf16"), random_bf16(6, 256, 1), torch.cuda.Stream()
    expected, (size,), address = kachel.linear(x, w), w._packed.allocation.shape, w._packed.allocation.address
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.empty_like(expected)  # or the allocator would call the driver, which may wait for the stream
        hold_stream(2_000_000_000)
        y = kachel.linear(x, w)
    w.record_stream(side)
    del w
    others = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(8)]
    assert side.query() or address not in [each.data_ptr() for each in others]
    for each in others:
        each.zero_()
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


def test_moving_a_model_gives_its_memory_back():
    def requested():
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    model = kachel.nn.convert(Model(), "bf16")
    gc.collect()
    before = requested()
    assert model.cuda().layers[0].proj.weight.device == "cuda:0"
    assert requested() >= before + 2 * 2 * 48 * 256
    model.cpu()
    assert requested() <= before
    assert_same_output(copy.deepcopy(model).cuda(), model)
