"""kachel.nn.Experts by itself."""

import copy
import io
import os

import numpy as np
import pytest

import formats
import kachel
import libraries
import reference
from compiling import compiled
from experts import HIDDEN, Case, torch
from formats import EXPERTS
from models import values


@pytest.mark.parametrize("own_gate", [False, True])
@pytest.mark.parametrize("tokens", [0, 1, 7])
def test_the_sum_over_the_slots(torch_library, tokens, own_gate):
    case = Case(tokens=tokens)
    layer = case.layer(torch_library, own_gate)
    case.assert_close(layer(*case.inputs(torch_library)))


@pytest.mark.parametrize("own_gate", [False, True])
def test_a_slot_of_no_expert_adds_nothing_whatever_its_weight(torch_library, own_gate):
    case = Case()
    case.ids[:3, 1], case.ids[3] = [-1, EXPERTS, 2**32], [-(2**32), 2**31]
    case.weights[:4, 1] = np.nan
    result = case.layer(torch_library, own_gate)(*case.inputs(torch_library))
    case.assert_close(result)
    assert not result[3].any()


def test_leading_dimensions_and_float32(torch_library):
    case = Case(tokens=6)
    x, ids, weights = (each.unflatten(0, (2, 3)) for each in case.inputs(torch_library))
    result = case.layer(torch_library)(x.float(), ids.int(), weights.bfloat16())
    assert (result.dtype, result.shape) == (torch.float32, (2, 3, HIDDEN))
    case.assert_close(result.flatten(0, 1))


@pytest.mark.parametrize("own_gate", [False, True])
def test_many_rows_are_quantised_and_the_choice_is_saved(torch_library, own_gate):
    if torch_library.device == "cpu" and not os.environ.get("KACHEL_TEST_ALL"):
        pytest.skip("compiles several more kernels: set KACHEL_TEST_ALL")
    case = Case(tokens=260)
    case.x = reference.normal(case.x.shape) / reference.BF16.type(16)
    first, layer, inputs = case.layer(torch_library), case.layer(torch_library, own_gate), case.inputs(torch_library)
    first.activations = "fp8"
    layer.load_state_dict(first.state_dict())
    quantized = kachel.quantize(inputs[0], "fp8")
    case.x = values(quantized.codes.float() * quantized.scales)
    case.assert_close(layer(*inputs))


@pytest.mark.parametrize("compile", [False, True])
def test_gradients_reach_x_the_router_and_the_biases(torch_library, compile):
    case = Case()
    case.ids[0, 0] = -1
    layer, (x, ids, weights) = case.layer(torch_library).requires_grad_(), case.inputs(torch_library)
    leaves = [x.requires_grad_(), weights.requires_grad_(), layer.bias1, layer.bias2]
    wide = [torch.tensor(values(each), requires_grad=True) for each in leaves]
    factors = reference.integers(case.x.shape, seed=5)
    ((compiled(layer) if compile else layer)(x, ids, weights) * torch_library.make(factors)).sum().backward()
    (case.expected(*wide) * torch.tensor(factors.astype(float))).sum().backward()
    for leaf, wanted in zip(leaves, wide, strict=True):
        assert reference.relative_error(values(leaf.grad), values(wanted.grad)) < 8e-3


def test_a_weight_that_changed_since_the_forward_pass_stops_the_backward_pass(torch_library):
    case = Case()
    layer, (x, *routing) = case.layer(torch_library), case.inputs(torch_library)
    result = layer(x.requires_grad_(), *routing)
    layer.load_state_dict(Case(seed=1).layer(torch_library).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("own_gate", [False, True])
def test_one_graph_serves_any_number_of_tokens(torch_library, own_gate):
    layer = Case().layer(torch_library, own_gate)
    function = compiled(layer)
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 7):
            inputs = Case(tokens=tokens).inputs(torch_library)
            assert torch.equal(function(*inputs), layer(*inputs))


def test_a_state_dict_loads_in_place_and_copies_are_apart(torch_library):
    first, second = Case(), Case(seed=1)
    layer, pickled = first.layer(torch_library), io.BytesIO()
    torch.save(layer, pickled)
    copies = [copy.deepcopy(layer), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)]
    copies.append(copy.deepcopy(layer).cpu().to(layer.w1.device))
    addresses = [each.data_ptr() for each in layer.buffers()]
    layer.load_state_dict(second.layer(torch_library).state_dict())
    assert [each.data_ptr() for each in layer.buffers()] == addresses
    second.assert_close(layer(*second.inputs(torch_library)))
    for each in copies:
        first.assert_close(each(*first.inputs(torch_library)))


def test_a_state_dict_that_does_not_fit_is_refused():
    layer = Case().layer()
    state = layer.state_dict()
    with pytest.raises(RuntimeError, match=r'Missing key.*"w2\.kachel"'):
        layer.load_state_dict({key: each for key, each in state.items() if not key.startswith(("w2", "down"))})
    ungated = formats.make("int4", layer.w1.shape, group_size=32).pack()
    other = kachel.nn.Experts(ungated, layer.w2, layer.bias1, layer.bias2, activation=torch.tanh)
    with pytest.raises(RuntimeError, match="w1 was not loaded: gated is False"):
        layer.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="cannot be assigned"):
        layer.gate_up_proj = torch.zeros(1)


def test_a_state_that_is_refused_for_w2_leaves_w1():
    layer, state = Case().layer(), Case(seed=1).layer().state_dict()
    before = layer.w1.unpack()
    without_w2 = {key: each for key, each in state.items() if not key.startswith("w2")}
    for bad in (
        without_w2 | {"down_proj": torch.zeros(1, 2, 3)},
        without_w2 | {"down_proj": torch.full(layer.w2.shape, torch.nan)},
        state | {"bias2": torch.zeros(1)},
    ):
        with pytest.raises(RuntimeError, match="w2 was not loaded"):
            layer.load_state_dict(bad)
        assert np.array_equal(layer.w1.unpack(), before)


def test_a_state_ends_activations_that_do_not_suit_it():
    other = Case().layer()
    w1 = kachel.pack(torch.zeros(other.w1.shape), "int8", gated=True)
    layer = kachel.nn.Experts(w1, other.w2, other.bias1, other.bias2, activations="int8")
    layer.load_state_dict(other.state_dict())
    assert layer.activations is None


def test_bad_arguments():
    case = Case()
    w1, w2 = case.w1.pack(), case.w2.pack()
    for arguments, options, message in [
        ((formats.make("int4").pack(), w2), {}, r"w1 has shape \(48, 256\): it must be \[E, N, K\]"),
        ((w1, w2.shard(0, 0, 2)), {}, "w1 has 4 experts and w2 has 2"),
        ((w2, w1), {}, "w1 is not gated"),
        ((w1, w2), {"activation": "relu"}, "its K must be 192"),
        ((w1, w2), {"activation": "swish"}, "activation is 'swish'"),
        ((w1, w2), {"activations": "int8"}, "no kernel multiplies the int4 codes and scales of w1"),
        ((w1, w2, torch.zeros(192)), {}, r"bias1 has shape \(192,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            kachel.nn.Experts(*arguments, **options)
    x, ids, weights = case.inputs()
    with pytest.raises(ValueError, match="ids has"):
        case.layer()(x, weights, ids)
    with pytest.raises(ValueError, match="shape"):
        case.layer()(x, ids[1:], weights[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("own_gate", [False, True])
def test_one_cuda_graph_serves_any_routing_and_new_values(own_gate):
    library = libraries.load("torch-cuda")
    first, second = Case(), Case(seed=1)
    layer, inputs, graph = first.layer(library, own_gate), first.inputs(library), torch.cuda.CUDAGraph()
    layer(*inputs)
    with torch.cuda.graph(graph):
        result = layer(*inputs)
    layer.load_state_dict(second.layer(library).state_dict())
    for old, new in zip(inputs, second.inputs(library), strict=True):
        old.copy_(new)
    graph.replay()
    second.assert_close(result)
