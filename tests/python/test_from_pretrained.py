"""Kachel's quantiser in transformers' from_pretrained."""

import importlib.util
import json
import weakref
from pathlib import Path

import numpy as np
import pytest

import architectures
import checkpoints
import kachel
from models import torch
from test_released_files import assert_holds, values_of
from test_transformers_checkpoints import RENAMED, assert_same_weights, build, output, packed_layers, quantise_file

transformers = pytest.importorskip("transformers")
from transformers import AutoModelForCausalLM  # noqa: E402

from kachel.integrations.transformers import _packing  # noqa: E402
from kachel.nn import KachelConfig  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Kachel leaves", "ignore:You passed `quantization_config`")

RELEASE = Path(__file__).parent / "data" / "f8fd867"


@pytest.fixture(autouse=True)
def _on_the_simulator(monkeypatch, request):
    if request.node.get_closest_marker("gpu") is None:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def assert_same_state(model, expected):
    assert packed_layers(model).keys() == packed_layers(expected).keys()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False)


def build_any(name):
    if name == "gpt_oss":  # whose experts are transposed and interleaved, and have biases
        return architectures.tiny(name)
    return gpt2() if name == "gpt2" else build(name)


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss", *RENAMED])
def test_packing_while_loading_gives_what_convert_gives(tmp_path, name):
    floats = build_any(name)
    floats.save_pretrained(tmp_path, max_shard_size="20KB")
    model = type(floats).from_pretrained(tmp_path, quantization_config=KachelConfig("int4", symmetric=False))
    head = [key for key, each in floats.named_modules() if each is floats.get_output_embeddings()]
    assert_same_state(model, kachel.nn.convert(floats, "int4", symmetric=False, skip=head))
    assert len(packed_layers(model)) >= 4
    np.testing.assert_array_equal(output(model), output(floats))


def test_only_one_float_weight_is_held_at_a_time(tmp_path, monkeypatch):
    build("llama").save_pretrained(tmp_path)
    seen, alive = [], []

    def pack(values, *args, **kwargs):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(values))
        return kachel.pack(values, *args, **kwargs)

    monkeypatch.setattr(_packing, "pack", pack)
    model = kachel.nn.from_pretrained(tmp_path, "int4", skip=[])
    assert alive == [0] * 8 == [0] * len(packed_layers(model))


def test_a_new_head_stays_trainable_and_a_wrong_shape_is_refused(tmp_path):
    build("llama").save_pretrained(tmp_path)
    classifier = transformers.AutoModelForSequenceClassification
    model = kachel.nn.from_pretrained(tmp_path, "int4", skip=[], model_class=classifier)
    assert type(model.score) is torch.nn.Linear
    assert model.score.weight.std() > 0
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=KachelConfig("int4"), intermediate_size=32)


def test_layers_that_the_model_keeps_in_float32_stay(tmp_path):
    config = transformers.T5Config(vocab_size=32, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "floats")
    model = kachel.nn.from_pretrained(tmp_path / "floats", "int4", dtype=torch.float16)
    model.save_pretrained(tmp_path / "packed")
    for each in (model, kachel.nn.from_pretrained(tmp_path / "packed")):
        dense = each.encoder.block[0].layer[1].DenseReluDense
        assert (type(dense.wi), dense.wo.weight.dtype) == (kachel.nn.Linear, torch.float32)
        assert each.lm_head.weight is each.shared.weight


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss", *RENAMED])
def test_what_save_pretrained_wrote_loads_in_every_way(tmp_path, name):
    saved = kachel.nn.convert(build_any(name), "int4")
    saved.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    for options in ({"quantization_config": KachelConfig()}, {"ignore_mismatched_sizes": True}, {}):
        model, report = type(saved).from_pretrained(tmp_path / "first", output_loading_info=True, **options)
        assert_same_state(model, saved)
        assert not any(report.values())
    np.testing.assert_array_equal(output(model), output(saved))
    model.save_pretrained(tmp_path / "second", variant="packed", max_shard_size="20KB")
    assert_same_state(kachel.nn.from_pretrained(tmp_path / "second", variant="packed"), saved)


def test_the_activations_are_saved_too(tmp_path):
    build("llama").save_pretrained(tmp_path / "floats")
    kachel.nn.from_pretrained(tmp_path / "floats", "int8", activations="int8").save_pretrained(tmp_path / "packed")
    for load in (kachel.nn.from_pretrained, AutoModelForCausalLM.from_pretrained):
        assert {layer.activations for layer in packed_layers(load(tmp_path / "packed")).values()} == {"int8"}


@pytest.mark.parametrize("name", ["llama", "mixtral", "nomic_bert"])
def test_a_folder_whose_config_does_not_name_kachel_loads_or_is_refused(name):
    model = kachel.nn.from_pretrained(RELEASE / name)
    assert_holds(values_of(model), name)
    assert_holds(values_of(type(model).from_pretrained(RELEASE / name, quantization_config=KachelConfig())), name)
    for options in ({}, {"ignore_mismatched_sizes": True}):
        with pytest.raises(ValueError, match="is a packed layer of Kachel's, which this call would leave random"):
            type(model).from_pretrained(RELEASE / name, **options)


def write_awq(folder, name="llama"):
    checkpoint, expected = quantise_file(build(name), folder, ["proj", "attention"], checkpoints.awq)
    settings = json.loads((folder / "config.json").read_text())
    checkpoint.write(folder)
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": checkpoint.config}))
    return expected


@pytest.mark.parametrize("name", ["llama", "a renamed head"])
def test_another_tools_checkpoint_keeps_its_codes(tmp_path, name):
    expected = write_awq(tmp_path, name)
    model = kachel.nn.from_pretrained(tmp_path)
    assert_same_weights(model, expected)
    assert model.config.quantization_config["quant_method"] == "kachel"
    assert not model.training
    assert model.generate(torch.tensor([[1, 2]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)


def test_bad_calls(tmp_path):
    write_awq(tmp_path / "awq")
    build("llama").save_pretrained(tmp_path / "floats")
    with pytest.raises(ValueError, match="is quantised already, and format is 'int8': leave that out"):
        kachel.nn.from_pretrained(tmp_path / "awq", "int8")
    with pytest.raises(ValueError, match="not quantised, and there is no format"):
        kachel.nn.from_pretrained(tmp_path / "floats")
    with pytest.raises(ValueError, match="skip has 'head', which matches no module"):
        kachel.nn.from_pretrained(tmp_path / "floats", "int4", skip=["head"])
    with pytest.raises(ValueError, match="format is 'int3'"):
        KachelConfig("int3")
    with pytest.raises(ValueError, match="there is no format"):
        KachelConfig(group_size=64)


class OtherCpu(str):
    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, other):
        return self is other


@pytest.mark.parametrize("stored", [False, True])
def test_device_maps(tmp_path, stored):
    pytest.importorskip("accelerate")
    expected = build("llama")
    (kachel.nn.convert(expected, "int4", skip=["lm_head"]) if stored else expected).save_pretrained(tmp_path)
    format = None if stored else "int4"
    kachel.nn.convert(expected, "int4", skip=["lm_head"])
    # To transformers these two are different devices, so accelerate dispatches the model.
    two_devices = {"model": torch.device("cpu"), "lm_head": OtherCpu("cpu")}
    # The floats take 49 kB.
    automatic = {"device_map": "auto", "max_memory": {"cpu": 30_000}}
    for options in ({"device_map": "cpu"}, {"device_map": two_devices}, automatic):
        np.testing.assert_array_equal(output(kachel.nn.from_pretrained(tmp_path, format, **options)), output(expected))
    with pytest.raises(ValueError, match="offloads a part of the model to the disk"):
        kachel.nn.from_pretrained(tmp_path, format, device_map="auto", max_memory={"cpu": 10_000})


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_float_model_never_has_to_fit(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 8}
    with torch.device("cuda"):
        floats = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)).bfloat16().eval()
    floats.save_pretrained(tmp_path / "floats")
    float_bytes, tokens = 2 * floats.num_parameters(), torch.arange(9, device="cuda")[None]
    kachel.nn.convert(floats, "int4", skip=["lm_head"]).save_pretrained(tmp_path / "packed")
    two_devices = {"model": 0, "lm_head": "cuda:0"} if importlib.util.find_spec("accelerate") else None
    for folder, format, device_map in [("floats", "int4", None), ("packed", None, None), ("packed", None, two_devices)]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model = kachel.nn.from_pretrained(tmp_path / folder, format, device_map=device_map)
        assert torch.cuda.max_memory_allocated() - before < float_bytes / 2
        assert_same_state(model, floats)
        floats.model.rotary_emb = model.model.rotary_emb  # whose frequencies were not rounded to bf16
        assert torch.equal(model(tokens).logits, floats(tokens).logits)
