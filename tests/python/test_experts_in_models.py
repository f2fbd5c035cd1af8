"""convert and load on the experts of transformers' models."""

import copy
import gc
import os
import weakref

import numpy as np
import pytest

import checkpoints
import kachel
import moe_models
import reference
from architectures import logits, transformers
from compiling import compiled
from experts import ALLOWED_ERROR, HIDDEN, INNER, Case
from formats import EXPERTS
from models import torch, values
from moe_models import MODELS, assert_same_logits, assert_same_values, build, experts_of, quantised_file

EVERYTHING = bool(os.environ.get("KACHEL_TEST_ALL"))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NAME = "model.layers.0.mlp.experts"


def needs(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def convert(model, **options):
    return kachel.nn.convert(model, "int4", group_size=32, **options)


def on_meta(name):
    model = build(name)
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False):
            setattr(module, key, torch.nn.Parameter(parameter.to("meta")))
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_gives_the_logits_of_its_unpacked_weights(name, device):
    needs(device)
    dense, model = build(name), convert(build(name), device=device)
    before = dense.get_submodule(NAME).gate_up_proj.detach().clone()
    dense.load_state_dict(dense.state_dict() | moe_models.unpacked_state(model, dense))
    assert reference.relative_error(values(dense.get_submodule(NAME).gate_up_proj), values(before)) < 0.12
    assert_same_logits(model, dense)
    assert moe_models.packed_share(model, dense) > 0.95


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("qwen3_moe", "gptq_in_act_order"),
        ("qwen3_moe", "compressed_tensors"),
        ("mixtral", "gptq"),
        ("mixtral", "awq"),
        ("mixtral", "nvfp4"),
        ("deepseek_v3", "block_fp8"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_a_loaded_model_has_exactly_the_stored_values(tmp_path, name, make, device):
    needs(device)
    checkpoint, dense = quantised_file(build(name), tmp_path, getattr(moe_models, make))
    model = kachel.nn.load(on_meta(name), checkpoint.write(tmp_path), device=device)
    assert_same_values(model, dense)
    assert_same_logits(model, dense)
    assert moe_models.packed_share(model, dense) > 0.95

    checkpoint, dense = quantised_file(build(name, seed=1), tmp_path, lambda *a: getattr(moe_models, make)(*a[:2], 99))
    addresses = [each.data_ptr() for each in model.get_submodule(NAME).buffers()]
    assert_same_values(kachel.nn.load(model, checkpoint.write(tmp_path)), dense)
    assert [each.data_ptr() for each in model.get_submodule(NAME).buffers()] == addresses


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_a_saved_model_comes_back(tmp_path, name):
    model = convert(build(name))
    model.save_pretrained(tmp_path)
    for again in (kachel.nn.load(on_meta(name), tmp_path), kachel.nn.load(convert(build(name, seed=1)), tmp_path)):
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(logits(again), logits(model))


def test_a_float_state_dict_is_quantised_as_convert_does():
    model = convert(build("gpt_oss", seed=1))
    model.load_state_dict(build("gpt_oss").state_dict())
    torch.testing.assert_close(model.state_dict(), convert(build("gpt_oss")).state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Kachel leaves")
def test_experts_that_a_tool_has_split_into_linear_layers(tmp_path):
    """gpt-oss's own files have them stacked, so transformers has no mapping for these."""
    checkpoint, dense = quantised_file(build("gpt_oss"), tmp_path, moe_models.gptq, chosen=())
    tensors, experts = (
        {key: each for key, each in checkpoint.tensors.items() if NAME not in key},
        dense.get_submodule(NAME),
    )
    places = {
        "gate_proj": (experts.gate_up_proj.mT[:, 0::2], experts.gate_up_proj_bias[:, 0::2]),
        "up_proj": (experts.gate_up_proj.mT[:, 1::2], experts.gate_up_proj_bias[:, 1::2]),
        "down_proj": (experts.down_proj.mT, experts.down_proj_bias),
    }
    for seed, (e, kind) in enumerate((e, kind) for e in range(EXPERTS) for kind in places):
        weight, bias = (each.detach()[e] for each in places[kind])
        layer = moe_models.gptq(f"{NAME}.{e}.{kind}", weight.shape, seed)
        tensors |= layer.tensors | {f"{NAME}.{e}.{kind}.bias": bias.numpy().copy()}
        weight.copy_(torch.tensor(layer.values))
    model = kachel.nn.load(on_meta("gpt_oss"), checkpoints.Checkpoint(layer.config, tensors, None).write(tmp_path))
    assert_same_values(model, dense)


def without(*parts):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if any(part in key for part in parts)]


def with_a_float_expert(tensors):
    without("experts.1.w2")(tensors)
    tensors["model.layers.0.block_sparse_moe.experts.1.w2.weight"] = np.ones((HIDDEN, INNER), np.float32)


def with_another_order(tensors):
    tensors["model.layers.0.block_sparse_moe.experts.1.w3.g_idx"] = np.arange(HIDDEN, dtype=np.int32) % 2


def with_biases(value):
    def change(tensors):
        layers = {key.removesuffix("scales"): each for key, each in tensors.items() if key.endswith("scales")}
        tensors.update({f"{key}bias": np.full(each.shape[1], value, np.float16) for key, each in layers.items()})

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("experts.3.w3"), r"does not fit .*gate_up_proj in the model"),
        (without("experts.3."), r"gives experts of the shape \(3, 192, 64\), and the model has \(4, 192, 64\)"),
        (without(".w2."), r"is quantised, and .*down_proj is not, or is missing"),
        (with_a_float_expert, r"experts\.1\.w2\.weight is not quantised, unlike other parts of"),
        (with_another_order, r"experts\.0\.w1 with 7 more should make one weight.* differ in their group_index"),
        (with_biases(1), "is a bias of experts that have none in the model"),
        (lambda tensors: tensors["model.layers.0.block_sparse_moe.experts.3.w2.scales"].fill(np.nan), "NaN"),
    ],
)
def test_a_refused_checkpoint_changes_nothing(tmp_path, change, message):
    checkpoint, _ = quantised_file(build("mixtral"), tmp_path, moe_models.gptq)
    change(checkpoint.tensors)
    model = build("mixtral", seed=1)
    with pytest.raises(ValueError, match=message):
        kachel.nn.load(model, checkpoint.write(tmp_path))
    torch.testing.assert_close(model.state_dict(), build("mixtral", seed=1).state_dict(), rtol=0, atol=0)


def test_biases_of_zero_are_dropped(tmp_path):
    checkpoint, dense = quantised_file(build("mixtral"), tmp_path, moe_models.gptq)
    with_biases(0)(checkpoint.tensors)
    assert_same_values(kachel.nn.load(build("mixtral"), checkpoint.write(tmp_path)), dense)


def assert_computes_as(layer, dense):
    dense.load_state_dict(dense.state_dict() | moe_models.float_tensors(layer, dense))
    x, ids, weights = Case().inputs()
    with torch.no_grad():
        result, expected = (each(64 * x.float(), ids, weights) for each in (layer, dense))
    assert reference.relative_error(values(result), values(expected)) < ALLOWED_ERROR


@pytest.mark.parametrize(
    ("name", "changes", "activation"),
    [
        ("mixtral", {}, "swiglu"),
        ("mixtral", {"act_fn": lambda gate: gate * gate.sigmoid()}, "swiglu"),
        ("mixtral", {"act_fn": torch.nn.GELU()}, None),
        ("mixtral", {"act_fn": torch.nn.PReLU()}, None),
        ("mixtral", {"act_fn": lambda gate: torch.nn.functional.silu(gate).clamp(max=1e5)}, None),
        ("mixtral", {"act_fn": transformers.activations.ACT2FN["gelu_new"]}, "geglu_tanh"),
        ("gpt_oss", {}, "swiglu_oai"),
        ("gpt_oss", {"limit": 7.25}, None),
        ("gpt_oss", {"alpha": 1.7}, None),
    ],
)
def test_a_gate_is_known_by_what_it_computes(name, changes, activation):
    dense = build(name).get_submodule(NAME)
    for key, value in changes.items():
        dense._modules.pop(key, None)
        setattr(dense, key, value)
    layer = convert(copy.deepcopy(dense))
    assert layer.activation == activation if activation else callable(layer.activation)
    assert_computes_as(layer, dense)


def test_a_models_own_gate_is_copied_and_compiled_with_its_layer():
    dense = build("mixtral").get_submodule(NAME)
    dense.act_fn = torch.nn.PReLU()
    layer, inputs = convert(dense), Case().inputs()
    twin = copy.deepcopy(layer).bfloat16()
    with torch.no_grad():
        before = twin(*inputs)
        assert torch.equal(compiled(twin)(*inputs), before)
        layer.act_fn.weight.fill_(3)
        assert torch.equal(twin(*inputs), before)
        twin.load_state_dict(layer.state_dict())
        assert not torch.equal(twin(*inputs), before)


def test_the_float_weights_are_freed_and_packed_one_expert_at_a_time(monkeypatch):
    model, shapes = build("gpt_oss"), []
    model.get_submodule(NAME).limit = 3.0  # so that its own gate is kept
    weights = [weakref.ref(each) for each in model.get_submodule(NAME).parameters() if each.ndim == 3]
    monkeypatch.setattr(
        kachel.nn._convert, "pack", lambda w, *a, **k: shapes.append(w.shape) or kachel.pack(w, *a, **k)
    )
    convert(model)
    gc.collect()
    assert [each() for each in weights] == [None, None]
    assert {len(shape) for shape in shapes} == {2}


def test_ties_hooks_skip_and_refusals():
    first, second, third = (build("mixtral", seed).get_submodule(NAME) for seed in range(3))
    second.gate_up_proj, second.down_proj, calls = first.gate_up_proj, first.down_proj, []
    second.register_forward_hook(lambda *_: calls.append(1))
    model = torch.nn.ModuleDict({"a": first, "b": second, "c": third})
    third.down_proj.data[2, 3, 4] = torch.nan
    with pytest.raises(ValueError, match=r"c\.down_proj\[2\] cannot be packed: weight\[3, 4\] is NaN"):
        convert(model)
    assert not experts_of(model)
    model = copy.deepcopy(convert(model, skip=["c"]))
    assert list(experts_of(model)) == ["a", "b"]
    assert model.a.w1 is model.b.w1
    model.b(*Case().inputs())
    assert calls == [1]


def test_experts_with_a_forward_of_their_own_are_left():
    class Doubled(transformers.models.mixtral.modeling_mixtral.MixtralExperts):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    model = build("mixtral")
    model.get_submodule(NAME).__class__ = Doubled
    with pytest.warns(UserWarning, match="Kachel leaves"):
        assert not experts_of(convert(model))
