"""kachel.nn.load on models of transformers, and what save_pretrained writes of them."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import checkpoints
import kachel
import reference
from models import tensor, torch, values
from reference import FP16, FP32

transformers = pytest.importorskip("transformers")
from safetensors.torch import load_file  # noqa: E402
from transformers import conversion_mapping  # noqa: E402
from transformers import core_model_loading as loading  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Kachel leaves")

SIZES = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = {"intermediate_size": 64}
# The names of a configuration's class and the model's, and more of the configuration.
MODELS = {
    "llama": ("llama", "AutoModelForCausalLM", WIDE),
    "a renamed head": ("gpt_neox", "AutoModelForCausalLM", WIDE),
    "stacked experts": ("mixtral", "AutoModelForCausalLM", WIDE | {"num_key_value_heads": 2, "num_local_experts": 12}),
    "a split layer": ("nomic_bert", "AutoModel", WIDE | {"pad_token_id": 0}),
    "falcon": ("falcon", "AutoModelForCausalLM", {}),
    "bloom": ("bloom", "AutoModelForCausalLM", {}),
    "mpt": ("mpt", "AutoModelForCausalLM", {}),
}
RENAMED = ["a renamed head", "stacked experts", "a split layer"]


def build(name, seed=0):
    kind, auto, more = MODELS[name]
    torch.manual_seed(seed)
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **SIZES | more)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model


def output(model):
    with torch.no_grad():
        return values(model(torch.arange(1, 7)[None])[0])


def assert_same_weights(model, expected):
    held = dict(model.named_parameters(remove_duplicate=False))
    held |= {f"{name}.weight": each.weight.unpack() for name, each in packed_layers(model).items()}
    wanted = dict(expected.named_parameters(remove_duplicate=False))
    assert held.keys() == wanted.keys()
    for name, each in held.items():
        assert torch.equal(each, wanted[name]), name


def packed_layers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, kachel.nn.Linear)}


def quantise_file(model, folder, chosen, make=checkpoints.awq):
    """Saves a model under its files' names, with random codes for some layers. Returns the checkpoint, and the model
    that transformers itself loads from their values."""
    model.save_pretrained(folder)
    floats, tensors = load_file(folder / "model.safetensors"), {}
    for seed, (name, weight) in enumerate(floats.items()):
        if name.endswith(".weight") and weight.ndim == 2 and any(part in name for part in chosen):
            layer = make(name.removesuffix(".weight"), tuple(weight.shape), seed=seed)
            layer.tensors[name.removesuffix("weight") + "scales"] /= 64
            tensors |= layer.tensors
            floats[name] = tensor((layer.values / 64).astype(FP32))
        else:
            tensors[name] = weight.numpy().copy()
    expected = type(model).from_pretrained(None, config=copy.deepcopy(model.config), state_dict=floats).eval()
    return checkpoints.Checkpoint(layer.config, tensors, None), expected


def gptq_in_act_order(name, shape, seed):
    return checkpoints.gptq(name, shape, group_size=16, act_order=True, seed=seed)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", RENAMED)
def test_another_tools_file_under_the_names_of_files(tmp_path, name, packed):
    checkpoint, expected = quantise_file(build(name), tmp_path, ["attn", "attention", "embed_out"], gptq_in_act_order)
    model = kachel.nn.load(build(name, seed=1), checkpoint.write(tmp_path))
    if packed:
        kachel.nn.load(model, tmp_path)
    assert len(packed_layers(model)) >= 3
    assert checkpoint.tensors.keys() != model.state_dict().keys()
    assert_same_weights(model, expected)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
@pytest.mark.parametrize("name", RENAMED)
def test_a_saved_model_comes_back(tmp_path, name, format):
    from safetensors.torch import save_file

    model = kachel.nn.convert(build(name), format)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    save_file({key: each.clone() for key, each in model.state_dict().items()}, tmp_path / "state")
    for path in (tmp_path, tmp_path / "state"):
        again = kachel.nn.load(build(name, seed=1), path)
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_base_model_takes_its_part_of_a_checkpoint(tmp_path):
    checkpoint, expected = quantise_file(build("llama"), tmp_path, ["proj"])
    model = kachel.nn.load(build("llama", seed=1).model, checkpoint.write(tmp_path), ignore=["lm_head"])
    assert_same_weights(model, expected.model)


def test_a_model_as_from_pretrained_leaves_it(tmp_path):
    build("stacked experts", seed=1).save_pretrained(tmp_path / "floats")
    before = (tmp_path / "floats" / "model.safetensors").read_bytes()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    checkpoint, expected = quantise_file(build("stacked experts"), tmp_path, ["attn"])
    assert_same_weights(kachel.nn.load(model, checkpoint.write(tmp_path)), expected)
    assert (tmp_path / "floats" / "model.safetensors").read_bytes() == before


def test_what_transformers_knows_to_be_unused_is_dropped(tmp_path):
    checkpoint, expected = quantise_file(build("llama"), tmp_path, ["proj"])
    checkpoint.tensors |= checkpoints.awq("model.layers.1.eh_proj").tensors
    model = build("llama", seed=1)
    model._keys_to_ignore_on_load_unexpected = {r"model\.layers\.1\..*", "norm"}
    assert_same_weights(kachel.nn.load(model, checkpoint.write(tmp_path)), expected)


def test_a_missing_expert_is_refused(tmp_path):
    checkpoint, _ = quantise_file(build("stacked experts"), tmp_path, ["attn"])
    del checkpoint.tensors["model.layers.0.block_sparse_moe.experts.3.w3.weight"]
    with pytest.raises(ValueError, match=r"does not fit .*gate_up_proj in the model"):
        kachel.nn.load(build("stacked experts"), checkpoint.write(tmp_path))


def give_llama_a_mapping(monkeypatch, *transforms):
    usual = conversion_mapping.get_checkpoint_conversion_mapping

    def mapping(kind):
        return copy.deepcopy(list(transforms)) if kind == "llama" else usual(kind)

    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", mapping)


CONVERTERS = {
    "permuted rows": (["wq.weight"], "q_proj.weight", loading.Interleave(0), None),
    "permuted columns": (["wq.weight"], "q_proj.weight", loading.Interleave(1), "columns rearranged"),
    "transposed": (["wq.weight"], "q_proj.weight", loading.Transpose(), "columns rearranged"),
    "joined": (["wq_a.weight", "wq_b.weight"], "q_proj.weight", loading.Concatenate(0), "cannot join"),
}


@pytest.mark.parametrize("name", CONVERTERS)
def test_a_converter_is_followed_exactly_or_refused(tmp_path, monkeypatch, name):
    sources, target, operation, refusal = CONVERTERS[name]
    give_llama_a_mapping(monkeypatch, loading.WeightConverter(list(sources), target, [operation]))
    checkpoint, expected = quantise_file(build("llama"), tmp_path, ["wq"])
    if refusal:
        with pytest.raises(ValueError, match=f"layer .*wq.*{refusal}"):
            kachel.nn.load(build("llama"), checkpoint.write(tmp_path))
        return
    model = kachel.nn.load(build("llama", seed=1), checkpoint.write(tmp_path))
    assert_same_weights(model, expected)
    model.save_pretrained(tmp_path / "saved")
    assert_same_weights(kachel.nn.load(build("llama", seed=2), tmp_path / "saved"), expected)


def test_a_converter_with_no_reverse_does_not_stop_convert(monkeypatch):
    class OneWay(loading.ConversionOps):
        def convert(self, input_dict, **_):
            return input_dict

    give_llama_a_mapping(monkeypatch, loading.WeightConverter("wq.weight", "q_proj.weight", [OneWay()]))
    assert len(packed_layers(kachel.nn.convert(build("llama"), "int4"))) == 8


def test_a_weight_that_files_keep_under_a_bare_name(tmp_path, monkeypatch):
    rules = {"blocks": "layers", "q_proj": "q_proj.weight"}
    give_llama_a_mapping(monkeypatch, *(loading.WeightRenaming(*rule) for rule in rules.items()))
    model = kachel.nn.convert(build("llama"), "int4")
    model.save_pretrained(tmp_path)
    assert "model.blocks.0.self_attn.q_proj" in kachel.load(tmp_path)
    again = kachel.nn.load(build("llama", seed=1), tmp_path)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


ACTIVATIONS = {
    "a renamed head": ("gpt_neox.layers.0.mlp", "act", "dense_4h_to_h"),
    "falcon": ("transformer.h.0.mlp", "act", "dense_4h_to_h"),
    "bloom": ("transformer.h.0.mlp", "gelu_impl", "dense_4h_to_h"),
    "mpt": ("transformer.blocks.0.ffn", "act", "down_proj"),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_awq_divides_an_activation_by_its_scales(tmp_path, name):
    mlp, act, down = ACTIVATIONS[name]
    checkpoint, expected = quantise_file(build(name), tmp_path, [mlp])
    unscaled, weight = output(expected), expected.get_submodule(f"{mlp}.{down}").weight
    scales = np.random.default_rng(0).uniform(0.1, 4, weight.shape[1]).astype(FP16)
    weight.data /= tensor(scales)
    checkpoint.tensors[f"{mlp}.{act}.scales"] = scales
    model = kachel.nn.load(build(name, seed=1), checkpoint.write(tmp_path), ignore=[act])
    result = output(model)
    assert reference.relative_error(result, output(expected)) < 1e-2 < reference.relative_error(result, unscaled) / 10

    model.save_pretrained(tmp_path / "saved")
    np.testing.assert_array_equal(output(kachel.nn.load(build(name, seed=2), tmp_path / "saved")), result)
    np.testing.assert_array_equal(output(kachel.nn.load(model, tmp_path, ignore=[act])), result)


@pytest.mark.parametrize(
    ("scales", "message"), [(np.ones(63, FP16), "a float for each input"), (np.zeros(64, FP16), "cannot be divided")]
)
def test_wrong_scales_of_an_activation_are_refused(tmp_path, scales, message):
    checkpoint, _ = quantise_file(build("a renamed head"), tmp_path, ["mlp"])
    checkpoint.tensors["gpt_neox.layers.0.mlp.act.scales"] = scales
    with pytest.raises(ValueError, match=rf"act\.scales has .*{message}"):
        kachel.nn.load(build("a renamed head"), checkpoint.write(tmp_path))


FROM_PRETRAINED = """
import json, sys
sys.modules["kachel"] = None
import transformers
for folder in sys.argv[1:]:
    try:
        getattr(transformers, json.load(open(f"{folder}/config.json"))["architectures"][0]).from_pretrained(folder)
        print("loaded")
    except RuntimeError as error:
        print(error)
"""


def test_from_pretrained_refuses_packed_layers_without_kachel(tmp_path):
    models = {name: kachel.nn.convert(build(name), "int4") for name in RENAMED}
    models["one layer, by hand"] = by_hand = build("llama")
    by_hand.lm_head = kachel.nn.Linear(kachel.pack(by_hand.lm_head.weight.detach(), "int4"))

    checkpoint, _ = quantise_file(build("llama"), tmp_path, ["proj"])
    config = build("llama").config
    config.quantization_config = checkpoint.config
    models["from AWQ"] = kachel.nn.load(transformers.LlamaForCausalLM(config), checkpoint.write(tmp_path))
    assert config.quantization_config == checkpoint.config
    assert models["from AWQ"].config is models["from AWQ"].model.config

    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        assert "awq" not in (tmp_path / name / "config.json").read_text()
    command = [sys.executable, "-c", FROM_PRETRAINED, *(tmp_path / name for name in models)]
    verdicts = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert ["mismatched_sizes" in verdict for verdict in verdicts] == [True] * len(models)
