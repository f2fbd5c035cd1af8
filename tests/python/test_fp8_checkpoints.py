"""The variants of fp8 checkpoints that transformers reads, against its own reading of them."""

import copy

import numpy as np
import pytest

import architectures
import checkpoints
import formats
import kachel
import moe_models
from architectures import transformers
from checkpoints import NAME, Checkpoint, named
from formats import EXPERTS
from models import tensor, torch
from reference import FP32, K, N

import ml_dtypes  # isort: skip
from transformers.integrations.finegrained_fp8 import Fp8Dequantize  # isort: skip

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32]}
MOE = "model.layers.0.mlp.experts"


def dequantised(codes, scales):
    """By transformers, to which powers of two go as bytes."""
    scales = scales.view(np.uint8) if scales.dtype == E8M0 else scales
    return Fp8Dequantize(None)._dequantize_one(tensor(codes), tensor(scales), torch.float32)


def fp8(shape, block, scale_type=FP32):
    codes, scales = formats.make("fp8", shape, group_size=block).arrays.values()
    return codes, scales if scale_type == FP32 else scales.astype(E8M0).view(scale_type)


def fp4(shape):
    codes, scales = formats.make("mxfp4", shape).arrays.values()
    return checkpoints.pairs(codes).view(np.int8), scales.view(E8M0)


MATRICES = {
    "MXFP8": ({"quant_method": "mxfp8"}, "weight_scale_inv", fp8((N, K), (1, 32), np.uint8)),
    "e8m0": (BLOCKS | {"scale_fmt": "ue8m0"}, "weight_scale_inv", fp8((64, K), (32, 32), E8M0)),
    "DeepSeek's name": (BLOCKS, "scale", fp8((64, K), (32, 32), E8M0)),
    "DeepSeek's 4 bits": (BLOCKS, "scale", fp4((N, K))),
    "Mistral's name": (BLOCKS, "qscale_weight", fp8((64, K), (32, 32))),
}


@pytest.mark.parametrize("name", MATRICES)
def test_a_matrix(tmp_path, name):
    config, part, (codes, scales) = MATRICES[name]
    tensors = named(NAME, weight=codes, **{part: scales}) | {"norm.scale": np.ones(K, FP32)}
    loaded = kachel.load(Checkpoint(config, tensors, None).write(tmp_path))
    assert list(loaded) == [NAME]
    np.testing.assert_array_equal(loaded[NAME].unpack(), dequantised(codes, scales))


def test_static_scales_of_activations_are_not_needed(tmp_path):
    checkpoint = checkpoints.block_fp8("0")
    checkpoint.config["activation_scheme"] = "static"
    checkpoint.tensors["0.activation_scale"] = np.array(0.5, FP32)
    model = kachel.nn.load(torch.nn.Sequential(torch.nn.Linear(272, 136, bias=False)), checkpoint.write(tmp_path))
    np.testing.assert_array_equal(model[0].weight.unpack(), checkpoint.values)


STACKED = {
    "blocks": (BLOCKS, lambda shape, _: fp8(shape, (32, 32))),
    "one scale each": ({"quant_method": "fp8"}, lambda shape, _: fp8(shape, (-1, -1))),
    "one for the gate": ({"quant_method": "fp8"}, lambda shape, gated: fp8(shape, (shape[1] // (1 + gated), -1))),
    "4 bits": (BLOCKS, lambda shape, _: fp4(shape)),
}


@pytest.mark.filterwarnings("ignore:Kachel leaves")
@pytest.mark.parametrize(
    ("name", "scheme"), [*(("mixtral", each) for each in STACKED), ("gpt_oss", "blocks"), ("gpt_oss", "one scale each")]
)
def test_stacked_experts_lie_as_the_models_float_ones(tmp_path, name, scheme):
    """gpt-oss holds them transposed, and here the second weight is square."""
    dense, (config, make) = moe_models.build(name, intermediate_size=64), STACKED[scheme]
    model, tensors = copy.deepcopy(dense), {key: each.numpy().copy() for key, each in dense.state_dict().items()}
    for key in (f"{MOE}.gate_up_proj", f"{MOE}.down_proj"):
        codes, scales = make(tensors[key].shape, "gate" in key)
        tensors |= {key: codes, f"{key}_scale_inv": scales, f"{key}_activation_scale": np.ones(EXPERTS, FP32)}
        dense.get_parameter(key).data = dequantised(codes, scales)
    moe_models.assert_same_values(kachel.nn.load(model, Checkpoint(config, tensors, None).write(tmp_path)), dense)


@pytest.mark.filterwarnings("ignore:Kachel leaves")
def test_stacked_experts_that_transformers_transposes(tmp_path):
    """As in Qwen3-VL. It leaves a square tensor as it is, so the second weight is not transposed here."""
    config_class = transformers.Qwen3VLMoeConfig
    dense = transformers.Qwen3VLMoeModel(config_class(**architectures._tiny_settings(config_class()))).eval()
    model, tensors = copy.deepcopy(dense), {key: each.numpy().copy() for key, each in dense.state_dict().items()}
    for key in [key for key, each in tensors.items() if ".experts." in key]:
        flip = (lambda each: each.swapaxes(1, 2)) if "gate" in key else (lambda each: each)
        codes, scales = fp8(tensors[key].shape, (32, 32))
        tensors |= {key: flip(codes), f"{key}_scale_inv": flip(scales)}
        dense.get_parameter(key).data = dequantised(codes, scales)
    moe_models.assert_same_values(kachel.nn.load(model, Checkpoint(BLOCKS, tensors, None).write(tmp_path)), dense)


@pytest.mark.parametrize("scales_shape", [(2, 1, N), (2, N, 1)], ids=["gate_up_proj", "down_proj"])
def test_fbgemms_stacked_experts_are_transposed(tmp_path, scales_shape):
    weight = formats.make("fp8", (2, N, N))
    tensors = {"w": weight.arrays["weight"].swapaxes(1, 2), "w_scale": weight.arrays["scales"].reshape(scales_shape)}
    loaded = kachel.load(Checkpoint({"quant_method": "fbgemm_fp8"}, tensors, None).write(tmp_path))
    np.testing.assert_array_equal(loaded["w"].unpack(), weight.values)
