"""Files that releases wrote, which every later one must load. They are never written again.

Beside each, a .npz file has the values that the release itself gave for it.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import kachel

RELEASE = Path(__file__).parent / "data" / "f8fd867"


def assert_holds(actual, stem):
    with np.load(RELEASE / f"{stem}.npz") as expected:
        assert actual.keys() == set(expected)
        for name, values in actual.items():
            np.testing.assert_array_equal(values, expected[name], err_msg=name, strict=True)


def values_of(model):
    packed = {name: each for name, each in model.named_modules() if isinstance(each, kachel.nn.Linear)}
    values = {f"{name}.weight": np.asarray(each.weight.unpack()) for name, each in packed.items()}
    return values | {name: each.detach().numpy() for name, each in model.named_parameters()}


def test_save_of_every_format_and_variant():
    loaded = kachel.load(RELEASE / "weights.safetensors")
    assert_holds({name: w.unpack() for name, w in loaded.items()}, "weights")
    properties = {name: [w.format, w.group_size, w.sparse, w.gated] for name, w in loaded.items()}
    assert json.loads(json.dumps(properties)) == json.loads((RELEASE / "weights.json").read_text())


def test_a_state_dict():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(160, 4), torch.nn.Linear(4, 3, bias=False), torch.nn.LayerNorm(3))
    kachel.nn.convert(model, "int8").load_state_dict(torch.load(RELEASE / "state_dict.pt", weights_only=True))
    assert_holds(values_of(model), "state_dict")


@pytest.mark.filterwarnings("ignore:Kachel leaves")
@pytest.mark.parametrize("name", ["llama", "mixtral", "nomic_bert"])
def test_a_folder_from_save_pretrained(name):
    """Llama is tied and in shards. transformers renamed Mixtral's tensors, and concatenated NomicBERT's q, k and v."""
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(RELEASE / name)
    model = getattr(transformers, config.architectures[0])(config)
    assert_holds(values_of(kachel.nn.load(model, RELEASE / name)), name)


@pytest.mark.filterwarnings("ignore:Kachel leaves")
@pytest.mark.parametrize(("format", "group_size"), [("nvfp4", None), ("fp8", (-1, -1)), ("fp8", (12, 16))])
def test_concatenated_layers_whose_rows_share_scales(tmp_path, format, group_size):
    """The release let transformers concatenate q, k and v in every format, as this save does."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(RELEASE / "nomic_bert")
    saved = kachel.nn.convert(transformers.NomicBertModel(config), format, group_size=group_size)
    del saved._weight_conversions
    tensors = {name: each for name, each in saved.state_dict().items() if each.dtype != torch.bool}
    saved.save_pretrained(tmp_path, state_dict=tensors)
    whole = next(w for name, w in kachel.load(tmp_path).items() if "Wqkv" in name)
    parts = [getattr(saved.layers[0].self_attn, f"{each}_proj").weight.unpack() for each in "qkv"]
    np.testing.assert_array_equal(whole.unpack(), torch.cat(parts).numpy())
    loaded = kachel.nn.load(transformers.NomicBertModel(config), tmp_path)
    np.testing.assert_equal(values_of(loaded), values_of(saved))
