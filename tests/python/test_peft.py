"""LoRA on packed layers."""

import copy

import numpy as np
import pytest

import kachel
import reference
from models import torch, values
from test_from_pretrained import build_any
from test_transformers_checkpoints import packed_layers

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:Could not find a config", "ignore::FutureWarning"
)

ALLOWED_ERROR = 0.02  # A packed layer rounds its input to bf16, and a float32 one does not.


def packed(name="llama", device="cpu"):
    return kachel.nn.convert(build_any(name).to(device), "int4", skip=["lm_head"])


def unpacked(name):
    """The float model with the values of the packed one."""
    model = build_any(name)
    for key, layer in packed_layers(packed(name)).items():
        model.get_submodule(key).weight.data = layer.weight.float().clone().as_subclass(torch.Tensor)
    return model


def tokens(model):
    return torch.arange(1, 7, device=model.device)[None]


@torch.no_grad()
def logits(model):
    return values(model(tokens(model)).logits)


def assert_close(actual, expected):
    assert reference.relative_error(actual, expected) < ALLOWED_ERROR


def test_the_loss_falls_and_the_adapter_comes_back(torch_library, tmp_path):
    device = torch_library.make(reference.BIAS).device
    build_any("llama").save_pretrained(tmp_path / "base")

    def base():
        return kachel.nn.from_pretrained(tmp_path / "base", "int4", dtype=torch.bfloat16).to(device)

    model = kachel.nn.add_lora(base(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")).train()
    model.gradient_checkpointing_enable()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, losses = torch.optim.Adam(trained, lr=0.02), []
    for _ in range(6):
        optimizer.zero_grad()
        (loss := model(tokens(model), labels=tokens(model)).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert len(trained) == 2 * 7
    assert losses[-1] < losses[0] - 1  # The frozen head keeps it well above 0.
    model.eval().save_pretrained(tmp_path / "adapter")
    np.testing.assert_array_equal(logits(kachel.nn.load_lora(base(), tmp_path / "adapter")), logits(model))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_gradients_and_merging_agree_with_peft_on_the_float_model(tmp_path, name):
    floats = peft.get_peft_model(unpacked(name), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    floats.eval().save_pretrained(tmp_path)
    model = kachel.nn.load_lora(packed(name), tmp_path, is_trainable=True).eval()
    gradients = []
    for each in (model, floats):
        each(tokens(each), labels=tokens(each)).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]))
    assert_close(*map(values, gradients))

    before = logits(model)
    model.merge_adapter()
    assert_close(logits(model), before)
    model.unmerge_adapter()
    np.testing.assert_array_equal(logits(model), before)

    expected = floats.merge_and_unload()
    repacked = kachel.nn.merge_lora(copy.deepcopy(model), "int8")
    torch.testing.assert_close(model.merge_and_unload().state_dict(), expected.state_dict())
    torch.testing.assert_close(
        repacked.state_dict(), kachel.nn.convert(expected, "int8", skip=["lm_head"]).state_dict()
    )


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]])
@pytest.mark.parametrize(
    "merge", [kachel.nn.merge_lora, lambda model: model.merge_and_unload()], ids=["ours", "peft's"]
)
def test_a_merged_model_has_16_bit_layers_and_saves(tmp_path, targets, merge):
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    merged = merge(kachel.nn.add_lora(packed().bfloat16(), config))
    assert merged.model.layers[0].self_attn.q_proj.weight.dtype is torch.bfloat16
    assert len(packed_layers(merged)) == (0 if targets == "all-linear" else 6)
    merged.save_pretrained(tmp_path)
    again = type(merged).from_pretrained(tmp_path, device_map="cpu")
    torch.testing.assert_close(again.state_dict(), merged.state_dict(), rtol=0, atol=0)


def test_a_second_adapter_may_have_other_layers(tmp_path):
    expected = {}
    for target in ("q_proj", "up_proj"):
        alone = kachel.nn.add_lora(packed(), peft.LoraConfig(target_modules=[target], init_lora_weights=False))
        alone.save_pretrained(tmp_path / target)
        expected[target] = logits(alone)
    model = kachel.nn.load_lora(packed(), tmp_path / "q_proj", "q_proj")
    kachel.nn.load_lora(model, tmp_path / "up_proj", "up_proj")
    for target, wanted in expected.items():
        model.set_adapter(target)
        np.testing.assert_array_equal(logits(model), wanted)


def test_bad_calls_change_nothing():
    model = packed()
    with pytest.raises(ValueError, match="use_dora, which needs the base layers' float weights"):
        kachel.nn.add_lora(model, peft.LoraConfig(use_dora=True))
    with pytest.raises(ValueError, match="init_lora_weights='pissa'"):
        kachel.nn.add_lora(model, peft.LoraConfig(init_lora_weights="pissa"))
    with pytest.raises(TypeError, match="IA3Config"):
        kachel.nn.add_lora(model, peft.IA3Config())
    with pytest.raises(TypeError, match="pass what add_lora"):
        kachel.nn.merge_lora(model)
    model = kachel.nn.add_lora(model, peft.LoraConfig())
    with pytest.raises(ValueError, match="format is 'int3'"):
        kachel.nn.merge_lora(model, "int3")
    assert len(packed_layers(model)) == 7
