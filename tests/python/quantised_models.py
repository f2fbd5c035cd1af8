"""Writes a model of transformers as another tool's checkpoint. Importing this skips a test without the libraries."""

import copy
import json
import re

import numpy as np
import pytest

import checkpoints
import formats
from models import tensor, torch
from reference import FP16, FP32

transformers = pytest.importorskip("transformers")
compressed_tensors = pytest.importorskip("compressed_tensors")
from compressed_tensors import quantization  # noqa: E402
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

# All else, such as the routers and the head, stays in floats.
CHOSEN = re.compile(r"_proj\.weight$|experts\.(gate_up|down)_proj$")
INPUT_SCALE = 2**-7  # static. Normal inputs exceed its range, in int8 and in fp8.
_IGNORED = ["lm_head", "re:.*mlp.gate$", "re:.*shared_expert_gate$"]


def write(model, folder, quantise):
    """Returns the float model that has the checkpoint's values.

    `quantise` takes float weights by name, and gives a quantization_config, the file's tensors and the values.
    """
    model.save_pretrained(folder)
    floats = load_file(folder / "model.safetensors")
    config, tensors, values = quantise({name: each for name, each in floats.items() if CHOSEN.search(name)})
    rest = {name: each.clone() for name, each in floats.items() if name not in values}
    (folder / "model.safetensors").unlink()
    save_file(rest | tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    options = {"config": copy.deepcopy(model.config), "dtype": torch.float32, "attn_implementation": "eager"}
    return type(model).from_pretrained(None, state_dict=rest | values, **options)


def by_compressed_tensors(preset, inputs=None, **changes):
    """The library itself rounds to nearest, writes the tensors and reads them back.

    `changes` are to the preset's weights, and `inputs` to its activations.
    """

    def quantise(weights):
        scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = scheme.weights.model_copy(update=changes)
        if inputs is not None:
            scheme.input_activations = scheme.input_activations.model_copy(update=inputs)
        layers = torch.nn.ModuleList(map(_linear, weights.values()))
        config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
        quantization.apply_quantization_config(layers, config)
        for layer in layers:
            _calibrate(layer, scheme.weights)
        compressor = compressed_tensors.ModelCompressor.from_pretrained_model(layers)
        compressor.compress_model(layers)
        tensors = {
            name.removesuffix("weight") + part: each.clone()
            for name, layer in zip(weights, layers, strict=True)
            for part, each in layer.state_dict().items()
        }
        settings = compressor.quantization_config.model_dump(mode="json")
        compressor.decompress_model(layers)
        values = {name: layer.weight.detach().float() for name, layer in zip(weights, layers, strict=True)}
        return settings | {"ignore": _IGNORED, "quantization_status": "compressed"}, tensors, values

    return quantise


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    return layer


def _calibrate(layer, arguments):
    rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    groups = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    least, most, global_scale = groups.amin((1, 3)), groups.amax((1, 3)), None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = generate_gparam(least.min(), most.max())
    scales, zeros = calculate_qparams(least, most, arguments, global_scale)
    layer.weight_scale.data = scales.reshape(layer.weight_scale.shape).to(layer.weight_scale.dtype)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data.copy_(zeros.reshape(layer.weight_zero_point.shape))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(INPUT_SCALE)


def symmetric_gptq(name, shape, seed):
    weight = formats.make("int4", shape, seed=seed)
    scales = weight.arrays["scales"].astype(FP16).T
    qzeros = checkpoints.words(np.full(scales.shape, 7))
    tensors = checkpoints.named(
        name, qweight=checkpoints.words(weight.arrays["weight"]).T, qzeros=qzeros, scales=scales
    )
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    return checkpoints.Checkpoint(config, tensors, weight.values)


def with_random_codes(make, shrink=256, **more):
    """`make` is one of `checkpoints`. Its scales shrink to a model's size. MXFP4 is for stacked experts alone."""

    def quantise(weights):
        tensors, values = {}, {}
        for seed, (name, weight) in enumerate(weights.items()):
            if (weight.ndim == 3) != (make is checkpoints.mxfp4):
                continue
            turned = (lambda each: each.mT) if weight.ndim == 3 else (lambda each: each)
            layer = make(name.removesuffix(".weight"), tuple(turned(weight).shape), seed=seed)
            for key, array in layer.tensors.items():
                if "scale" in key:
                    array = array - np.uint8(np.log2(shrink)) if array.dtype == np.uint8 else array / shrink
                tensors[key] = tensor(np.ascontiguousarray(array)).contiguous()
            values[name] = turned(tensor((layer.values / shrink).astype(FP32))).contiguous()
        return layer.config | more, tensors, values

    return quantise
