"""kachel.load on files that compressed-tensors itself writes, against its own reading of them."""

import numpy as np
import pytest

import kachel
from reference import K

torch = pytest.importorskip("torch")
compressed_tensors = pytest.importorskip("compressed_tensors")
from compressed_tensors import quantization  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

INT4 = {"num_bits": 4, "type": "int"}
INT8 = {"num_bits": 8, "type": "int"}
FP8 = {"num_bits": 8, "type": "float"}
GROUPS = {"strategy": "group", "group_size": 128}
SCHEMES = {
    "W4A16": ("W4A16", "int4"),
    "W4A16_ASYM": ("W4A16_ASYM", "int4"),
    "W4A8": ("W4A8", "int4"),
    "W8A16": ("W8A16", "int8"),
    "W8A8": ("W8A8", "int8"),
    "FP8": ("FP8", "fp8"),
    "FP8_DYNAMIC": ("FP8_DYNAMIC", "fp8"),
    "FP8_BLOCK": ("FP8_BLOCK", "fp8"),
    "MXFP8": ("MXFP8", "fp8"),
    "NVFP4": ("NVFP4", "nvfp4"),
    "MXFP4A16": ("MXFP4A16", "mxfp4"),
    "int4 by rows, with zeros": (INT4 | {"strategy": "channel", "symmetric": False}, "int4"),
    "int4 for the tensor, with a zero": (INT4 | {"strategy": "tensor", "symmetric": False}, "int4"),
    "fp8 in groups": (FP8 | GROUPS, "fp8"),
}


def scheme_for(scheme, targets):
    if isinstance(scheme, str):
        return quantization.preset_name_to_scheme(scheme, targets)
    return quantization.QuantizationScheme(targets=targets, weights=quantization.QuantizationArgs(**scheme))


def calibrate(layer, generator):
    """Any scales and zeros will do, as long as they differ and leave the codes spread out."""
    arguments = layer.quantization_scheme.weights
    unit = 1 / 2 ** (arguments.num_bits - 1)
    layer.weight.data = torch.randn(layer.weight.shape, generator=generator)
    layer.weight_scale.data = unit * 2.0 ** torch.randint(0, 3, layer.weight_scale.shape, generator=generator)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data.fill_(3)
    if hasattr(layer, "weight_zero_point"):
        zeros = torch.randint(-8, 8, layer.weight_zero_point.shape, generator=generator)
        layer.weight_zero_point.data.copy_(zeros * (not arguments.symmetric))


def write(folder, groups):
    """Returns each quantised layer's values, as the library decompresses them."""
    layers = {name: torch.nn.Linear(K, n, bias=False) for name, n in {"up": 140, "down": 128, "head": 8}.items()}
    model, generator = torch.nn.ModuleDict(layers), torch.Generator().manual_seed(0)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["head"])
    quantization.apply_quantization_config(model, config)
    for name in ("up", "down"):
        calibrate(model[name], generator)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    return {name: model[name].weight.detach() for name in ("up", "down")}


def assert_same_values(w, expected):
    assert len(expected.unique()) > 8
    # The library's own result is rounded to its type, and nvfp4's division comes before or after the product.
    rounding = torch.finfo(expected.dtype).eps * 2 if w.format == "nvfp4" else 0
    np.testing.assert_allclose(w.unpack(), expected.float().numpy(), rtol=rounding, atol=0, strict=True)


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme(tmp_path, name):
    scheme, format = SCHEMES[name]
    expected, loaded = write(tmp_path, {"group_0": scheme_for(scheme, ["Linear"])}), kachel.load(tmp_path)
    assert {name: w.format for name, w in loaded.items()} == {"up": format, "down": format}
    for layer, w in loaded.items():
        assert_same_values(w, expected[layer])


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (["Linear"], ["re:.*own$"]),
        (["re:.*"], ["down"]),
        (["re:[du]"], ["re:(?!up)"]),
        (["up", "down"], ["down"]),
    ],
    ids=["a pattern before a class", "a name before a pattern", "patterns in sorted order", "the last group"],
)
def test_each_layer_finds_its_own_group(tmp_path, narrow, wide):
    groups = {"narrow": scheme_for("W4A16", narrow), "wide": scheme_for("FP8_DYNAMIC", wide)}
    expected, loaded = write(tmp_path, groups), kachel.load(tmp_path)
    assert {name: w.format for name, w in loaded.items()} == {"up": "int4", "down": "fp8"}
    for layer, w in loaded.items():
        assert_same_values(w, expected[layer])


@pytest.mark.parametrize(
    ("scheme", "message"),
    [({"num_bits": 3} | GROUPS, "num_bits is 3"), (INT8 | {"strategy": "channel", "symmetric": False}, "symmetric is")],
)
def test_unsupported_schemes_are_named(tmp_path, scheme, message):
    write(tmp_path, {"group_0": scheme_for(scheme, ["Linear"])})
    with pytest.raises(ValueError, match=rf"config\.json: {message}"):
        kachel.load(tmp_path)
