"""kachel.nn.load."""

import numpy as np
import pytest

import checkpoints
import kachel
import libraries
from models import Model, assert_same_output, tensor, torch
from reference import BF16, FP16, K, N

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
    "a tensor that would change the result": ({"layers.0.act.scales": np.ones(N, FP16)}, r"has layers\.0\.act\.scales"),
    "another shape": ({"embedding.weight": np.ones((1, K), FP16)}, r"embedding\.weight has the shape \(1, 256\)"),
    "a head that is not tied": (
        {"head.weight": np.ones((10, K), FP16)},
        r"head\.weight differs from embedding\.weight",
    ),
    "another layer": (checkpoints.awq("layers.1.proj").tensors, r"layers\.1\.proj is not in the model"),
    "another kind of layer": (checkpoints.awq("embedding").tensors, "is a Embedding in the model"),
    "a layer of another shape": (
        checkpoints.awq("layers.0.back").tensors,
        r"has the shape \(48, 256\), and in the model",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, name):
    (change, message), checkpoint, model = FAULTS[name], quantised()[0], Model()
    checkpoint.tensors = {key: array for key, array in (checkpoint.tensors | change).items() if array is not None}
    with pytest.raises(ValueError, match=rf"model\.safetensors.*{message}"):
        kachel.nn.load(model, checkpoint.write(tmp_path))
    assert type(model.layers[0].proj) is torch.nn.Linear
    assert_same_output(model, Model())


def test_experts_and_buffers_without_values_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"holds experts.*grouped_linear"):
        kachel.nn.load(Model(), checkpoints.mxfp4().write(tmp_path))
    model = on_meta()
    model.register_buffer("angles", torch.empty(4, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="angles is a buffer on the meta device"):
        kachel.nn.load(model, quantised()[0].write(tmp_path))
