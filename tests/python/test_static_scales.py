"""8-bit activations for another tool's checkpoint."""

import pytest

import checkpoints
import kachel
import quantised_models
from models import torch
from quantised_models import INPUT_SCALE, by_compressed_tensors
from test_from_pretrained import write_awq
from test_transformers_checkpoints import build, packed_layers

from compressed_tensors import quantization  # isort: skip
from safetensors.torch import load_file, save_file  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore:Kachel leaves")

STATIC = {"dynamic": False, "strategy": "tensor"}
PRESETS = {"int8": by_compressed_tensors("W8A8", STATIC), "fp8": by_compressed_tensors("FP8")}


def written(folder, quantise, name="llama"):
    return quantised_models.write(build(name), folder, quantise)


def load(folder, activations=None, device="cpu"):
    return kachel.nn.from_pretrained(folder, activations=activations, device_map=device)


def choices(model):
    return {(layer.activations, layer.static_scale) for layer in packed_layers(model).values()}


def change(folder, ending, value):
    tensors = load_file(folder / "model.safetensors")
    tensors = {
        name: each.clone().fill_(value) if name.endswith(ending) else each.clone() for name, each in tensors.items()
    }
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("format", PRESETS)
def test_a_layer_rounds_its_input_as_the_checkpoints_library_does(torch_library, tmp_path, format):
    floats, name = written(tmp_path, PRESETS[format]), "model.layers.0.mlp.down_proj"
    layer = load(tmp_path, format, torch_library.device).get_submodule(name)
    x = (2 * torch.randn(70, layer.in_features)).bfloat16().float()
    arguments = quantization.QuantizationArgs(num_bits=8, type="int" if format == "int8" else "float")
    rounded = quantization.lifecycle.fake_quantize(x, torch.tensor([INPUT_SCALE]), torch.zeros(1), arguments)
    assert rounded.max() < x.max()
    expected = floats.get_submodule(name)(rounded)
    ways = [layer, torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")]
    for way in ways:
        error = way(x.to(torch_library.device)).cpu() - expected
        assert error.norm() < 1e-3 * expected.norm()  # Hopper keeps 14 bits of a sum of fp8.


def test_scales_come_only_when_asked_for_and_are_saved(tmp_path):
    written(tmp_path / "theirs", PRESETS["fp8"])
    assert choices(load(tmp_path / "theirs")) == {(None, None)}
    model = load(tmp_path / "theirs", "fp8")
    model.save_pretrained(tmp_path / "ours")
    (other := load(tmp_path / "theirs")).load_state_dict(model.state_dict())
    for each in (model, other, load(tmp_path / "ours"), load(tmp_path / "ours", "fp8")):
        assert choices(each) == {("fp8", INPUT_SCALE)}
    assert choices(load(tmp_path / "ours", "bf8")) == {("bf8", None)}


@pytest.mark.parametrize(
    ("quantise", "format"),
    [(by_compressed_tensors("W8A8"), "int8"), (by_compressed_tensors("W8A8", STATIC | {"symmetric": False}), "int8")],
)
def test_each_row_gets_its_own_scale_where_no_static_one_serves(tmp_path, quantise, format):
    written(tmp_path, quantise)
    change(tmp_path, "input_zero_point", 3)
    assert choices(load(tmp_path, format)) == {(format, None)}


def test_a_scale_for_fp4_is_not_taken_for_fp8(tmp_path):
    layer = checkpoints.modelopt_nvfp4("0")
    assert "0.input_scale" in layer.tensors
    model = torch.nn.Sequential(torch.nn.Linear(*layer.values.shape[::-1], bias=False))
    assert choices(kachel.nn.load(model, layer.write(tmp_path), activations="fp8")) == {("fp8", None)}


def test_experts_quantise_by_rows(tmp_path):
    build("stacked experts").save_pretrained(tmp_path / "floats")
    kachel.nn.from_pretrained(tmp_path / "floats", "int4", skip=["self_attn", "lm_head"]).save_pretrained(tmp_path)
    assert load(tmp_path, "fp8").model.layers[0].mlp.experts.activations == "fp8"
    with pytest.raises(ValueError, match="no kernel multiplies the int4 codes"):
        load(tmp_path, "int8")


def test_refusals_come_while_loading(tmp_path):
    write_awq(tmp_path / "awq")
    with pytest.raises(ValueError, match=r"no kernel multiplies the int4 .* exactly by int8 .* or choose 'fp8'"):
        load(tmp_path / "awq", "int8")
    written(tmp_path / "fp8", PRESETS["fp8"])
    change(tmp_path / "fp8", "input_scale", 0)
    with pytest.raises(
        ValueError, match=r"input_scale is 0\.0 in float32, and a static scale must be a positive float"
    ):
        load(tmp_path / "fp8", "fp8")
