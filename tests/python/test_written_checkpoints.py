"""Checkpoints that their own libraries wrote, by data/written/write.py.

Each form of weight costs two kernels. So by default all are read and matched with their models, and a sample is packed.
"""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import formats
import kachel
import moe_models
import reference
from architectures import logits, transformers
from kachel._checkpoints._checkpoint import Checkpoint
from kachel.nn._load_plan import LoadPlan
from models import torch, values
from reference import FP8

from safetensors.torch import load_file, save_file  # isort: skip

WRITTEN = Path(__file__).parent / "data" / "written"
NAMES = sorted(each.parent.name for each in WRITTEN.glob("*/model.safetensors"))
SEED = int(os.environ.get("KACHEL_TEST_SEED") or 0)
SAMPLE = NAMES if os.environ.get("KACHEL_TEST_ALL") else random.Random(SEED).sample(NAMES, 1)
SMOOTHED = WRITTEN / "nvidia-modelopt.int8"
# These two do not give their quantised weights, so the products are those of the floats, and differ by the rounding.
ROUNDED = ("nvidia-modelopt", "auto-round")
ROUNDING = {"int8": 0.015, "fp8": 0.04, "int4": 0.14, "nvfp4": 0.14, "mxfp4": 0.15}
ROUNDING_TO_16_BITS = 0.004

pytestmark = pytest.mark.filterwarnings("ignore:Kachel leaves")


def values_of(plain):
    """By the formula in docs/checkpoints.md."""

    def spread(groups):
        return formats.spread(groups, plain.codes.shape, (plain.group_rows, plain.group_size), plain.group_index)

    if plain.format == "int4":
        return (plain.codes - (8.0 if plain.zeros is None else spread(plain.zeros))) * spread(plain.scales)
    if plain.format == "mxfp4":
        return formats.E2M1[plain.codes] * 2 ** (spread(plain.scales) - 127)
    if plain.format == "nvfp4":
        factor = plain.global_scale.reshape(*plain.codes.shape[:-2], 1, 1)
        return formats.E2M1[plain.codes] * spread(plain.scales.view(FP8)) * factor
    return (plain.codes.view(FP8) if plain.format == "fp8" else plain.codes).astype(float) * spread(plain.scales)


def expected_products(name):
    """Under the names of the file's layers. transformers splits and renames Mixtral's experts when it saves them."""
    with np.load(WRITTEN / name / "products.npz") as file:
        products = dict(file)
    if name == "nvidia-modelopt.nvfp4-experts":
        first, second = (products.pop(f"model.layers.0.mlp.experts.{each}_proj") for each in ("gate_up", "down"))
        for part, stacked in zip(("w1", "w3", "w2"), (*np.split(first, 2, -1), second), strict=True):
            products |= {f"model.layers.0.block_sparse_moe.experts.{e}.{part}": each for e, each in enumerate(stacked)}
    return products


def assert_close_to_the_library(name, key, format, weight):
    x = np.random.default_rng(0).integers(-4, 5, (2, weight.shape[-1]))
    error = reference.relative_error(x @ weight.swapaxes(-1, -2), expected_products(name)[key])
    assert error < (ROUNDING[format] if name.startswith(ROUNDED) else ROUNDING_TO_16_BITS), key


def model_for(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


@pytest.mark.parametrize("name", NAMES)
def test_each_layer_has_the_librarys_values_and_each_tensor_its_place(name):
    checkpoint = Checkpoint(WRITTEN / name)
    assert len(checkpoint.layers) >= 6
    for key, layer in checkpoint.layers.items():
        plain, factors = layer.read(), 1 if layer.input_scales is None else layer.input_scales.read().astype(float)
        assert_close_to_the_library(name, key, plain.format, values_of(plain) * factors)
    plan = LoadPlan(model_for(WRITTEN / name), checkpoint, [])
    assert len(plan.experts) == name.endswith(("experts", "stacked"))


@pytest.mark.parametrize("name", SAMPLE)
def test_packing_keeps_the_values(name):
    layers = Checkpoint(WRITTEN / name).layers
    if any(layer.input_scales for layer in layers.values()):
        with pytest.raises(ValueError, match=r"pre_quant_scale scales its layer's input.* use kachel\.nn\.load"):
            kachel.load(WRITTEN / name)
        model = kachel.nn.load(model_for(WRITTEN / name), WRITTEN / name)
        weights = {key: model.get_submodule(key).weight for key in layers}
    else:
        weights = kachel.load(WRITTEN / name)
    assert weights.keys() == layers.keys()
    for key, w in weights.items():
        np.testing.assert_allclose(w.unpack(), values_of(layers[key].read()), rtol=2**-23, atol=0)


@pytest.mark.parametrize(
    "name", [each for each in NAMES if each.endswith("stacked") or each.startswith("amd-quark.mxfp4-")]
)
def test_the_experts_of_gpt_oss_get_their_gates_rows_first(name):
    """Its second weight is square, so only its values show whether it lies the right way."""
    checkpoint = Checkpoint(WRITTEN / name)
    ((stored, _),) = LoadPlan(model_for(WRITTEN / name), checkpoint, []).experts
    for part, kind in {"w1": "gate_up_proj", "w2": "down_proj"}.items():
        in_file = [values_of(layer.read()) for key, layer in checkpoint.layers.items() if key.endswith(kind)]
        expected = in_file[0] if len(in_file) == 1 else np.stack(in_file)
        if part == "w1":
            expected = np.concatenate([expected[:, 0::2], expected[:, 1::2]], 1)
        np.testing.assert_array_equal(values_of(stored.weights[part].read()), expected)
    assert stored.biases.keys() == {"bias1", "bias2"}


def test_smoothed_layers_scale_their_inputs_also_after_saving(tmp_path):
    model, dense = kachel.nn.from_pretrained(SMOOTHED, dtype=torch.float32, device_map="cpu"), model_for(SMOOTHED)
    state = moe_models.unpacked_state(model, dense)
    for key, factors in load_file(SMOOTHED / "model.safetensors").items():
        if key.endswith("pre_quant_scale"):
            assert (factors != 1).any()
            state[key.replace("pre_quant_scale", "weight")] *= factors
    dense.load_state_dict(state)
    assert reference.relative_error(values(logits(model)), values(logits(dense))) < moe_models.ALLOWED_ERROR

    model.save_pretrained(tmp_path)
    assert torch.equal(logits(kachel.nn.load(model_for(SMOOTHED), tmp_path)), logits(model))

    plain = kachel.nn.convert(dense, "int8", skip=["lm_head"])
    plain.save_pretrained(tmp_path)
    assert torch.equal(logits(kachel.nn.load(model, tmp_path)), logits(plain))


def test_the_input_of_one_expert_cannot_be_scaled(tmp_path):
    shutil.copytree(WRITTEN / "nvidia-modelopt.nvfp4-experts", tmp_path, dirs_exist_ok=True)
    factors = {"model.layers.0.block_sparse_moe.experts.1.w2.pre_quant_scale": torch.ones(32)}
    save_file(load_file(tmp_path / "model.safetensors") | factors, tmp_path / "more.safetensors")
    with pytest.raises(ValueError, match="scales the input of one expert"):
        kachel.nn.load(model_for(tmp_path), tmp_path / "more.safetensors")


@pytest.mark.parametrize("name", NAMES)
def test_in_shards_and_with_configs_as_windows_saves_them(tmp_path, name):
    """Each layer's tensors are spread over the shards."""
    tensors = load_file(WRITTEN / name / "model.safetensors")
    homes = {key: f"model-0000{1 + i % 3}-of-00003.safetensors" for i, key in enumerate(sorted(tensors))}
    for file in set(homes.values()):
        save_file({key: each for key, each in tensors.items() if homes[key] == file}, tmp_path / file)
    texts = {file.name: file.read_text() for file in (WRITTEN / name).glob("*.json")}
    for file, text in (texts | {"model.safetensors.index.json": json.dumps({"weight_map": homes}, indent=2)}).items():
        (tmp_path / file).write_text(text, encoding="utf-8-sig", newline="\r\n")
    again, original = (
        {key: values_of(layer.read()) for key, layer in Checkpoint(folder).layers.items()}
        for folder in (tmp_path, WRITTEN / name)
    )
    np.testing.assert_equal(again, original)


@pytest.mark.filterwarnings("ignore")
def test_fusing_keeps_the_scaling_of_inputs():
    model = kachel.nn.load(model_for(SMOOTHED), SMOOTHED).bfloat16()
    before = logits(model)
    assert reference.relative_error(values(logits(kachel.nn.fuse(model))), values(before)) < moe_models.ALLOWED_ERROR
