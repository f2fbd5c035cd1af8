"""kachel.nn.load."""

import types

import numpy as np
import pytest

import checkpoints
import kachel
import libraries
from models import Model, assert_same_output, dense, tensor, torch
from reference import BF16, FP16, FP32, K, N

NAMES = {"layers.0.proj": (N, K), "layers.0.back": (K, N)}


def quantised(make=checkpoints.awq):
    """A checkpoint as transformers saves one, and a float model that has the same values."""
    model, tensors = Model(seed=1), {}
    for seed, (name, shape) in enumerate(NAMES.items()):
        layer = make(name, shape, seed=seed)
        model.get_submodule(name).weight.data = tensor(layer.values.astype(BF16))
        tensors |= layer.tensors
    for name in ("embedding.weight", "layers.0.proj.bias", "factor"):
        tensors[name] = libraries.load("torch-cpu").read(model.state_dict()[name]).astype(FP16)
    return checkpoints.Checkpoint(layer.config, tensors, None), model


def on_meta():
    model = Model().to("meta")
    model.head.weight = model.embedding.weight
    return model


@pytest.mark.parametrize("make", [checkpoints.gptq, checkpoints.awq, checkpoints.block_fp8])
@pytest.mark.parametrize(
    "empty", [Model, on_meta, lambda: kachel.nn.convert(Model(), "bf16")], ids=["real", "meta", "packed"]
)
def test_the_whole_model_is_loaded(torch_library, tmp_path, make, empty):
    checkpoint, expected = quantised(make)
    model = empty()
    assert kachel.nn.load(model, checkpoint.write(tmp_path, 2), device=torch_library.device) is model
    assert [model.get_submodule(name).weight.device for name in NAMES] == [torch_library.device] * 2
    assert model.head.weight is model.embedding.weight
    assert model.head.weight.dtype is torch.bfloat16
    assert_same_output(model, expected)


def test_a_saved_state_dict_is_a_checkpoint(tmp_path):
    from safetensors.torch import save_file

    state = kachel.nn.convert(Model(seed=1), "bf16").state_dict()
    save_file({name: each.clone() for name, each in state.items()}, tmp_path / "model.safetensors")
    assert kachel.load(tmp_path).keys() == NAMES.keys()
    assert_same_output(kachel.nn.load(on_meta(), tmp_path), Model(seed=1))


def test_what_a_model_does_not_need(tmp_path):
    checkpoint, expected = quantised()
    spare = ["layers.0.proj.input_scale", "layers.0.k_scale", "layers.0.rotary_emb.inv_freq", "draft.norm.weight"]
    checkpoint.tensors |= dict.fromkeys(spare, np.ones(1, FP16)) | {"layers.0.back.bias": np.zeros(K, FP16)}
    checkpoint.tensors |= checkpoints.awq("draft.proj").tensors
    model = kachel.nn.load(Model(), checkpoint.write(tmp_path), ignore=["draft"])
    assert model.layers[0].back.bias is None
    assert_same_output(model, expected)


def test_a_bias_that_the_model_lacks_is_added(tmp_path):
    checkpoint, expected = quantised()
    checkpoint.tensors["layers.0.back.bias"] = np.full(K, 20, FP16)
    expected.layers[0].back.bias = torch.nn.Parameter(torch.full((K,), 20, dtype=torch.bfloat16))
    assert_same_output(kachel.nn.load(Model(), checkpoint.write(tmp_path)), expected)


FAULTS = {
    "a missing tensor": ({"layers.0.proj.bias": None}, r"lacks layers\.0\.proj\.bias"),
    "a tensor that would change the result": ({"layers.0.norm.weight": np.ones(N, FP16)}, r"has layers\.0\.norm\.w"),
    "the scales of no activation": ({"layers.0.act.scales": np.ones(N, FP16)}, r"has layers\.0\.act\.scales"),
    "a bad value in the first layer": ({"layers.0.back.scales": np.full((1, K), np.nan, FP16)}, "NaN or infinite$"),
    "a bad value in the last layer": ({"layers.0.proj.scales": np.full((2, N), np.nan, FP16)}, "NaN or infinite$"),
    "a very long name": ({"a." * 1000: np.ones(1, FP16)}, "is longer than 1024 characters"),
    "another shape": ({"embedding.weight": np.ones((1, K), FP16)}, r"embedding\.weight has the shape \(1, 256\)"),
    "a head that is not tied": (
        {"head.weight": np.ones((10, K), FP16)},
        r"head\.weight differs from embedding\.weight",
    ),
    "another layer": (checkpoints.awq("layers.1.proj").tensors, r"layers\.1\.proj is not in the model"),
    "another kind of layer": (checkpoints.awq("embedding").tensors, "Embedding is not a linear layer"),
    "a layer of another shape": (
        checkpoints.awq("layers.0.back").tensors,
        r"has the shape \(48, 256\), and in the model",
    ),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, name, packed):
    (change, message), checkpoint = FAULTS[name], quantised()[0]
    model = kachel.nn.convert(Model(), "bf16") if packed else Model()
    before = list(model.modules())
    checkpoint.tensors = {key: array for key, array in (checkpoint.tensors | change).items() if array is not None}
    with pytest.raises(ValueError, match=rf"model\.safetensors.*{message}") as refusal:
        kachel.nn.load(model, checkpoint.write(tmp_path))
    assert "ignore" not in str(refusal.value)
    assert list(model.modules()) == before
    assert_same_output(model, Model())


def test_a_model_from_inference_mode_with_weights_at_odd_addresses(tmp_path):
    checkpoint, expected = quantised()
    with torch.inference_mode():
        model = Model()
        for parameter in model.parameters():
            memory = bytearray(parameter.nbytes + 1)
            parameter.data = torch.frombuffer(memory, dtype=parameter.dtype, offset=1).view(parameter.shape)
    assert_same_output(kachel.nn.load(model, checkpoint.write(tmp_path)), expected)


def test_a_block_that_is_used_twice_is_stored_once(tmp_path):
    (checkpoint, expected), model = quantised(), Model()
    model.layers.append(model.layers[0])
    kachel.nn.load(model, checkpoint.write(tmp_path))
    assert isinstance(model.layers[1].proj, kachel.nn.Linear)
    assert_same_output(model, expected)


def test_packed_layers_that_are_tied_take_no_two_weights(tmp_path):
    model = torch.nn.Sequential(dense(bias=False), dense(bias=False))
    model[1].weight = model[0].weight
    kachel.nn.convert(model, "bf16")
    checkpoint = checkpoints.awq("0")
    checkpoint.tensors |= checkpoints.awq("1", seed=1).tensors
    with pytest.raises(ValueError, match="layer 1 differs from 0, to which the model ties it"):
        kachel.nn.load(model, checkpoint.write(tmp_path))
    checkpoint.tensors |= checkpoints.awq("1").tensors
    kachel.nn.load(model, checkpoint.write(tmp_path))
    np.testing.assert_array_equal(model[1].weight.unpack(), checkpoint.values)


def test_a_layer_keeps_its_hooks_and_its_own_forward_is_refused(tmp_path):
    (checkpoint, expected), model = quantised(), Model()
    for each in (model, expected):
        each.layers[0].back.register_forward_hook(lambda module, x, y: -y)
    assert_same_output(kachel.nn.load(model, checkpoint.write(tmp_path)), expected)

    model = Model()
    model.layers[0].proj.forward = lambda x: x
    with pytest.raises(ValueError, match=r"layers\.0\.proj cannot be packed, since a forward of its own"):
        kachel.nn.load(model, tmp_path)
    assert type(model.layers[0].back) is torch.nn.Linear


def test_much_that_stays_unpacked_is_reported(tmp_path):
    checkpoint, model = quantised()[0], Model()
    model.experts = torch.nn.Parameter(torch.empty(2, N, K))
    checkpoint.tensors["experts"] = np.ones((2, N, K), FP16)
    with pytest.warns(UserWarning, match=r"(?s)leaves 50% .* in experts") as said:
        kachel.nn.load(model, checkpoint.write(tmp_path))
    assert [each.filename for each in said] == [__file__]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers.0.proj.scales": np.ones((2, N), FP32)}, "differs from it in more than its values"),
        ({"layers.0.back.bias": np.ones(K, FP16)}, r"adds layers\.0\.back\.bias to a model that a CUDA graph"),
    ],
)
def test_what_a_captured_graph_could_not_follow_changes_nothing(tmp_path, monkeypatch, change, message):
    checkpoint, expected = quantised()
    model = kachel.nn.load(Model(), checkpoint.write(tmp_path))
    monkeypatch.setattr(type(model.layers[0].proj._store), "is_captured", True)
    checkpoint.tensors |= checkpoints.awq("layers.0.back", (K, N), seed=5).tensors | change
    with pytest.raises(ValueError, match=message):
        kachel.nn.load(model, checkpoint.write(tmp_path))
    assert_same_output(model, expected)


def test_an_offloaded_model_is_refused(tmp_path):
    model = on_meta()
    model.embedding._hf_hook = types.SimpleNamespace(offload=True)  # as accelerate's AlignDevicesHook has it
    with pytest.raises(ValueError, match="embedding is offloaded"):
        kachel.nn.load(model, quantised()[0].write(tmp_path))


def test_experts_and_buffers_without_values_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"holds experts.*nn.Experts"):
        kachel.nn.load(Model(), checkpoints.mxfp4().write(tmp_path))
    model = on_meta()
    model.register_buffer("angles", torch.empty(4, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="angles is a buffer on the meta device"):
        kachel.nn.load(model, quantised()[0].write(tmp_path))
