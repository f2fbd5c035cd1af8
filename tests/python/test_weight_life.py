"""A weight through updates, wipes, pickles, and the parts of PyTorch that hold or exchange tensors."""

import copy
import gc
import io
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import formats
import kachel
from models import Model, X, assert_computes, assert_same_output, layer_of, tensor, torch
from reference import FP32, K, N, assert_rounded, normal


@pytest.mark.parametrize("kind", formats.KINDS)
def test_loading_restores_wiped_memory(torch_library, kind):
    layer, weight = layer_of(torch_library, kind)
    state, before = copy.deepcopy(layer.state_dict()), layer.weight
    for each in (*layer.buffers(), layer.bias):
        each.zero_()
    layer.load_state_dict(state)
    assert layer.weight is before
    assert_computes(torch_library, layer, weight)


def test_loading_floats_restores_wiped_memory(torch_library):
    wiped, intact = (layer_of(torch_library, "int4 in act-order")[0] for _ in range(2))
    next(wiped.buffers()).zero_()
    for layer in (wiped, intact):
        layer.load_state_dict({"weight": torch_library.make(normal((N, K)))}, strict=False)
    assert torch.equal(wiped.weight.unpack(), intact.weight.unpack())


def test_a_state_without_a_global_scale_does_not_inherit_one():
    layer = kachel.nn.Linear(formats.of_kind("nvfp4").pack())
    state, before = layer.state_dict(), layer.weight.unpack()
    factor = state.pop("global_scale").item()
    description = state["kachel"].numpy().tobytes().replace(b', "global_scale"', b"")
    layer.load_state_dict(state | {"kachel": torch.tensor(list(description), dtype=torch.uint8)})
    assert factor != 1
    assert_rounded(layer.weight.unpack() * FP32.type(factor), before, FP32)


def test_a_captured_layer_takes_a_state_in_place_or_not_at_all(monkeypatch):
    monkeypatch.setattr(kachel.nn._store.Store, "is_captured", True)  # the simulator has no graphs
    layer = kachel.nn.Linear(formats.of_kind("int4").pack(), torch.zeros(N))
    weight, bias = layer.weight, layer.bias
    with pytest.raises(RuntimeError, match=r"a CUDA graph has captured.*deepcopy"):
        layer.load_state_dict(kachel.nn.Linear(formats.of_kind("int8").pack(), torch.ones(N)).state_dict())
    assert not bias.any()
    layer.load_state_dict(layer.state_dict() | {"bias": torch.ones(N)}, assign=True)
    assert layer.weight is weight
    assert layer.bias is bias
    assert bias.all()


@pytest.mark.parametrize("kind", formats.KINDS)
def test_a_weight_is_pickled(torch_library, kind):
    weight = formats.of_kind(kind)
    w = weight.pack(torch_library)
    again = pickle.loads(pickle.dumps(w))
    assert repr(again) == repr(w)
    assert_rounded(torch_library.read(again.unpack()), weight.values, FP32)


def test_a_pickle_holds_the_stored_form():
    w = formats.of_kind("int4").pack()
    assert kachel.nn.Linear(w.to("cpu")).state_dict()["codes"].numpy().tobytes() in pickle.dumps(w)
    assert isinstance(pickle.loads(pickle.dumps(w)).unpack(), np.ndarray)


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, map_location="cpu")


def test_a_converted_model_is_pickled(torch_library):
    model = kachel.nn.convert(Model(), "bf16", device=torch_library.device).eval()
    model.twin = kachel.nn.Linear(model.layers[0].proj.weight).eval()
    for again, device in [
        (pickle.loads(pickle.dumps(model)), torch_library.device),
        (through_torch_save(model), "cpu"),
    ]:
        assert again.twin.weight.device == device
        assert next(again.twin.buffers()) is next(again.layers[0].proj.buffers()) is not next(model.twin.buffers())
        assert not any(module.training for module in again.modules())
        assert_same_output(again, Model())


def test_a_converted_model_goes_the_way_to_a_worker():
    model = kachel.nn.convert(Model(), "bf16").share_memory()
    assert_same_output(pickle.loads(ForkingPickler.dumps(model)), Model())


def test_the_simulator_has_no_streams_to_record():
    assert formats.of_kind("int4").pack().record_stream(None) is None


def test_a_dropped_layer_frees_its_weight_without_the_collector():
    layer = kachel.nn.Linear(formats.of_kind("int4").pack())
    allocation = weakref.ref(layer.weight._packed.allocation.array)
    gc.disable()
    try:
        del layer
        assert allocation() is None
    finally:
        gc.enable()


def offloaded():
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)


def with_offloading(layer, x):
    with offloaded():
        return layer(x)


def compiled(layer, x):
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, backend="aot_eager")(x)


def checkpointed(layer, x):
    from torch.utils.checkpoint import checkpoint

    return checkpoint(layer, x, use_reentrant=False)


@pytest.mark.parametrize("run", [torch.nn.Module.__call__, with_offloading, checkpointed, compiled])
def test_a_backward_pass_is_right_or_notices_an_update(torch_library, run):
    weight, x = formats.of_kind("int4"), torch_library.make(X).requires_grad_()
    w = weight.pack(torch_library)
    run(kachel.nn.Linear(w.to(w.device)), x).sum().backward()  # the layer is gone by then
    assert_rounded(torch_library.read(x.grad), np.broadcast_to(weight.values.sum(0), X.shape))
    y = run(kachel.nn.Linear(w), x)
    w.update(**formats.of_kind("int4", seed=1).on(torch_library))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_compiled_backward_pass_refuses_an_offloaded_copy_of_the_weight():
    layer = kachel.nn.Linear(formats.of_kind("int4").pack())
    y = with_offloading(lambda x: compiled(layer, x), tensor(X).requires_grad_())
    with pytest.raises(RuntimeError, match="do not offload its buffer"):
        y.sum().backward()


class ReadsTheWeight(torch.nn.Sequential):
    def forward(self, x):
        return self[0](x), x @ self[0].weight.T


@pytest.mark.parametrize("requires_grad", [False, True])
def test_functional_call_uses_the_given_buffers(torch_library, requires_grad):
    mine, other = (ReadsTheWeight(layer_of(torch_library, seed=seed)[0]) for seed in range(2))
    x = torch_library.make(X).requires_grad_(requires_grad)
    before = mine(x)
    assert all(map(torch.equal, torch.func.functional_call(mine, dict(other.named_buffers()), x), other(x)))
    assert all(map(torch.equal, mine(x), before))


def test_functional_call_refuses_what_it_cannot_use(torch_library):
    (layer, weight), other = layer_of(torch_library), layer_of(torch_library, seed=1)[0]
    for given, error, message in [
        ({name: each.clone() for name, each in other.named_buffers()}, RuntimeError, "a copy is no weight"),
        ({"codes": other.state_dict()["codes"]}, RuntimeError, "codes .* cannot be assigned"),
        ({"weight": other.weight.unpack()}, TypeError, "weight"),
    ]:
        with pytest.raises(error, match=message):
            torch.func.functional_call(layer, given, torch_library.make(X))
        assert_computes(torch_library, layer, weight)
