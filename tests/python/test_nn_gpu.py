"""kachel.nn under CUDA graphs."""

import copy
import gc

import pytest

import kachel
from gpu import NEEDS_A_GPU, capture, torch
from models import Model, assert_same_output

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


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the compiler's own imports
@torch.no_grad()
def test_the_compilers_own_graphs_follow_a_replaced_weight():
    layer = converted(0).layers[0].proj
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, mode="reduce-overhead")
    for format in ("bf16", "int8", "fp8"):
        layer.load_state_dict(kachel.nn.convert(Model(1).cuda(), format).layers[0].proj.state_dict())
        for m in (3, 3, 3, 200, 200, 200, 3):
            x = torch.randn(m, layer.in_features, device="cuda", dtype=torch.bfloat16)
            assert torch.equal(compiled(x), layer(x))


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
