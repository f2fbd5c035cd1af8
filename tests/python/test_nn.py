"""kachel.nn.Linear."""

import io

import numpy as np
import pytest

import formats
import kachel
import reference
from models import X, assert_computes, layer_of, tensor, torch, values
from reference import BF16, BIAS, FP32, WEIGHT, K, N, assert_rounded, integers


def test_linear(torch_library):
    layer, weight = layer_of(torch_library)
    assert (layer.in_features, layer.out_features, layer.weight.format) == (K, N, "int4")
    assert "Linear(kachel.PackedWeight(shape=(48, 256), format='int4'" in repr(layer)
    assert_computes(torch_library, layer, weight)


def test_a_weight_from_another_framework_is_shared(torch_library):
    w = kachel.pack(WEIGHT, "bf16").to(torch_library.device)
    layer = kachel.nn.Linear(w, torch_library.make(BIAS))
    (memory,) = layer.buffers()
    before = memory.clone()
    w.update(torch_library.make(-WEIGHT))
    assert not torch.equal(memory, before)
    assert_computes(torch_library, layer, -WEIGHT)


def test_float32_is_rounded_on_the_way_in_only(torch_library):
    layer, weight = layer_of(torch_library)
    x = torch_library.make(X.astype(FP32) * FP32.type(1 + 2**-12))
    assert_rounded(torch_library.read(layer(x)), reference.linear(X, weight, BIAS), FP32)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_rounded(torch_library.read(layer(x)), reference.linear(X, weight, BIAS))


def test_linear_refuses():
    w = kachel.pack(WEIGHT, "bf16")
    for arguments, error, message in [
        ({"weight": tensor(WEIGHT)}, TypeError, "weight is of type Tensor"),
        ({"weight": kachel.pack(WEIGHT[None], "bf16")}, ValueError, "grouped_linear"),
        ({"bias": True}, TypeError, "bias is of type bool"),
        ({"bias": tensor(BIAS[1:])}, ValueError, r"bias has shape \(47,\)"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
        ({"activation": "swiglu"}, ValueError, "gated=True"),
        ({"activations": "fp8"}, ValueError, "no kernel multiplies the bf16 codes"),
        ({"weight": kachel.pack(WEIGHT, "int4"), "activations": "int8"}, ValueError, "pack it with activations='int8'"),
    ]:
        with pytest.raises(error, match=message):
            kachel.nn.Linear(**{"weight": w} | arguments)


@pytest.mark.parametrize(("activations", "kept"), [("fp8", "fp8"), ("int8", None)])
def test_a_packed_state_ends_the_static_scale_and_activations_that_do_not_suit_it(activations, kept):
    layer = kachel.nn.Linear(kachel.pack(WEIGHT, activations), activations=activations)
    layer.static_scale = 1e-3
    layer.load_state_dict(kachel.nn.Linear(kachel.pack(WEIGHT, "int4")).state_dict())
    assert (layer.weight.format, layer.activations, layer.static_scale) == ("int4", kept, None)


def test_a_state_with_no_gate_or_another_bias_is_refused_and_changes_nothing():
    layer = kachel.nn.Linear(kachel.pack(tensor(-WEIGHT), "int4", gated=True), tensor(BIAS), activation="swiglu")
    before = layer.weight.unpack()
    ungated = kachel.nn.Linear(kachel.pack(WEIGHT, "int4"), tensor(BIAS)).state_dict()
    short_bias = {"weight": tensor(WEIGHT), "bias": tensor(BIAS[1:])}
    for state, message in [(ungated, "is not gated"), (short_bias, r"bias has shape \(47,\)")]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
        assert layer.weight.gated
        assert torch.equal(layer.weight.unpack(), before)


@pytest.mark.parametrize("activation", [None, "gelu_tanh", "swiglu"])
def test_gradients_are_right(torch_library, activation):
    layer, weight = layer_of(torch_library, "gated", activation=activation)
    x = (torch_library.make(X) / 64).requires_grad_()
    layer.bias.requires_grad_()
    exact_x, exact_bias = (each.detach().double().requires_grad_() for each in (x, layer.bias))
    sums = exact_x @ tensor(weight, x.device).T + exact_bias
    gelu, silu = torch.nn.GELU("tanh"), torch.nn.SiLU()
    exact = {None: sums, "gelu_tanh": gelu(sums), "swiglu": silu(sums[..., : N // 2]) * sums[..., N // 2 :]}[activation]
    y, factors = layer(x), torch_library.make(integers(exact.shape, seed=3))
    (y * factors).sum().backward()
    (exact * factors).sum().backward()
    for result, expected in [(y, exact), (x.grad, exact_x.grad), (layer.bias.grad, exact_bias.grad)]:
        assert reference.relative_error(values(result), values(expected)) < reference.ALLOWED_ERROR[BF16]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # from PyTorch's own set-up of forward mode
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("dual", ["x", "bias"])
def test_a_tangent_is_refused(torch_library, dual, requires_grad):
    layer, forward_ad = layer_of(torch_library)[0], torch.autograd.forward_ad
    inputs = {"x": torch_library.make(X).requires_grad_(requires_grad), "bias": layer.bias}
    with forward_ad.dual_level():
        inputs[dual] = forward_ad.make_dual(inputs[dual], torch.ones_like(inputs[dual]))
        with pytest.raises(ValueError, match=f"{dual} has a tangent"):
            torch.func.functional_call(layer, {"bias": inputs["bias"]}, inputs["x"])


def test_a_backward_pass_notices_new_values(torch_library):
    layer, other = (layer_of(torch_library, seed=seed)[0] for seed in range(2))
    y = layer(torch_library.make(X).requires_grad_())
    layer.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_operator_is_well_formed(torch_library):
    layer, x = layer_of(torch_library)[0], torch_library.make(X).requires_grad_()
    arguments = (x, None, None, None, layer._store.memory, layer._store.form, layer.bias, None, None, False, "")
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert set(torch.library.opcheck(torch.ops.kachel.linear, arguments, test_utils=checks).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_m_and_every_layer_of_a_shape(torch_library):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        lambda layer, x: layer(x), fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for seed, m in enumerate([2, 6, 7, 5]):
        (layer, weight), x = layer_of(torch_library, seed=seed), integers((m, K))
        assert_rounded(torch_library.read(compiled(layer, torch_library.make(x))), reference.linear(x, weight, BIAS))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the compiler's own imports
def test_compiled_by_inductor(torch_library):
    layer, weight = layer_of(torch_library)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for x in (X, X[:, :2], X.swapaxes(0, 1)):
        with torch.no_grad():
            assert_rounded(torch_library.read(compiled(torch_library.make(x))), reference.linear(x, weight, BIAS))


def test_a_compiled_gradient(torch_library):
    (layer, weight), x = layer_of(torch_library), torch_library.make(X).requires_grad_()
    torch.compiler.reset()
    torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(x).sum().backward()
    assert_rounded(torch_library.read(x.grad), np.broadcast_to(weight.sum(0), X.shape))


@pytest.mark.parametrize("kind", formats.KINDS)
def test_a_state_dict_brings_its_own_kind_of_weight(torch_library, tmp_path, kind):
    from safetensors.torch import load_file, save_file

    source, weight = layer_of(torch_library, kind)
    state = source.state_dict()
    assert {type(each) for each in state.values()} == {torch.Tensor}
    save_file(state, tmp_path / "layer.safetensors")
    torch.save(state, buffer := io.BytesIO())
    buffer.seek(0)
    for loaded in (
        load_file(tmp_path / "layer.safetensors", torch_library.device),
        torch.load(buffer, weights_only=True),
    ):
        target = layer_of(torch_library, seed=1)[0]
        target.bias.zero_()
        target.load_state_dict(loaded)
        assert_computes(torch_library, target, weight)


@pytest.mark.parametrize("kind", [kind for kind in formats.KINDS if "act-order" not in kind])
def test_loading_the_same_kind_is_in_place(torch_library, kind):
    (source, weight), target = layer_of(torch_library, kind), layer_of(torch_library, kind, seed=1)[0]
    before = target.weight
    target.load_state_dict(source.state_dict())
    assert target.weight is before
    assert_computes(torch_library, target, weight)


def test_another_order_of_groups_replaces_the_weight(torch_library):
    (source, weight), (target, _) = (layer_of(torch_library, "int4 in act-order", seed) for seed in range(2))
    target.load_state_dict(source.state_dict())
    assert_computes(torch_library, target, weight)


def test_a_wrong_state_dict_is_refused_and_changes_nothing(torch_library):
    layer, weight = layer_of(torch_library)
    good = layer_of(torch_library, "int4 with zeros", seed=1)[0].state_dict() | {"bias": torch.zeros(N)}
    narrow = kachel.nn.Linear(kachel.pack(WEIGHT[1:], "bf16")).state_dict()
    for state, message in [
        ({key: each for key, each in good.items() if key != "zeros"}, "lacks the tensor"),
        (good | {"scales": good["scales"] * torch.nan}, r"scales\[0, 0\]"),
        (good | {"codes": good["codes"].half()}, "has the dtype float16"),
        (narrow, r"shape \(47, 256\) in the state_dict"),
        ({"bias": layer.bias}, 'Missing key.*"kachel"'),
        (layer.state_dict() | {"zeros": good["zeros"]}, 'Unexpected key.*"zeros"'),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
        assert_computes(torch_library, layer, weight)
