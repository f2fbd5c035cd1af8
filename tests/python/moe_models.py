"""Tiny models of transformers with experts, and checkpoints of them. Importing this skips a test without that."""

import contextlib
import copy
import zlib

import numpy as np

import checkpoints
import kachel
import reference
from architectures import logits, transformers
from experts import HIDDEN, INNER
from formats import EXPERTS
from models import tensor, torch, values
from reference import FP16, FP32

from safetensors.torch import load_file  # isort: skip

_SIZES = {"vocab_size": 32, "hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "pad_token_id": 0}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
_ROUTER = {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
MODELS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INNER},
    "mixtral": {"num_local_experts": EXPERTS},
    "deepseek_v3": {"moe_intermediate_size": INNER, **_LATENT, **_ROUTER},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 32},
}
# Each layer's input is rounded to bfloat16, which changes its result by about 0.002.
ALLOWED_ERROR = 1e-2


def build(name, seed=0, **settings):
    """Its weights are so large that the experts decide its logits."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(name, **_SIZES | MODELS[name] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for key, parameter in model.named_parameters():
        if "norm" not in key:
            parameter.data.normal_(std=0.3 if "mlp" in key else 0.1)
    return model


def experts_of(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, kachel.nn.Experts)}


def float_tensors(packed, dense):
    """The values of an `Experts` as the module that it replaced would hold them, worked out from that one's flags."""
    first = "gate_up_proj" if dense.has_gate else "up_proj"
    tensors = {first: packed.w1.unpack(), "down_proj": packed.w2.unpack()}
    if dense.has_bias:
        tensors |= {f"{first}_bias": packed.bias1, "down_proj_bias": packed.bias2}
    for name, each in tensors.items():
        if name.startswith("gate_up") and not dense.is_concatenated:
            each = torch.stack(each.chunk(2, dim=1), dim=2).flatten(1, 2)
        tensors[name] = each.mT if dense.is_transposed and each.ndim == 3 else each
    return tensors


def unpacked_state(model, dense):
    state = {key: each for key, each in model.named_parameters() if not key.endswith(("bias1", "bias2"))}
    for name, module in model.named_modules():
        if isinstance(module, kachel.nn.Linear):
            state[f"{name}.weight"] = module.weight.unpack()
        if isinstance(module, kachel.nn.Experts):
            state |= {f"{name}.{key}": each for key, each in float_tensors(module, dense.get_submodule(name)).items()}
    return {key: each.detach().cpu() for key, each in state.items()}


def assert_same_values(model, dense):
    torch.testing.assert_close(unpacked_state(model, dense), dict(dense.named_parameters()), rtol=0, atol=0)


def assert_same_logits(model, dense):
    """The dense model follows the other's routing, since rounding may tip a near tie between two experts."""
    routings = []
    with contextlib.ExitStack() as hooks:
        for name, packed in experts_of(model).items():
            hooks.enter_context(packed.register_forward_pre_hook(lambda _, inputs: routings.append(inputs[1:])))
            follow = dense.get_submodule(name).register_forward_pre_hook
            hooks.enter_context(follow(lambda _, inputs: (inputs[0], *(each.cpu() for each in routings.pop(0)))))
        assert reference.relative_error(values(logits(model)), values(logits(dense))) < ALLOWED_ERROR


def packed_share(model, dense):
    """Of the weights in the decoder's layers."""
    left = sum(each.numel() for key, each in model.named_parameters() if ".layers." in key)
    return 1 - left / sum(each.numel() for key, each in dense.named_parameters() if ".layers." in key)


def _scaled_down(layer):
    """So that the model's values stay of the order of 1."""
    for key, array in layer.tensors.items():
        if key.endswith(("scales", "scale_inv", "scale_2")) or (key.endswith("_scale") and array.dtype == FP16):
            layer.tensors[key] = array - 5 if array.dtype == np.uint8 else array / array.dtype.type(32)
    return layer.tensors, tensor((layer.values / 32).astype(FP32))


def quantised_file(dense, folder, make, chosen=("_proj", ".w")):
    """Saves a model with random codes for its projections, and gpt-oss's stacked experts in MXFP4 whatever `make` is.

    Returns the checkpoint, and the model that transformers itself loads from its values.
    """
    dense.save_pretrained(folder)
    floats, tensors, config = load_file(folder / "model.safetensors"), {}, None
    for seed, (key, weight) in enumerate(floats.items()):
        name = key.removesuffix(".weight")
        if weight.ndim == 3 or (weight.ndim == 2 and name != key and any(part in name for part in chosen)):
            is_stacked = weight.ndim == 3
            layer = checkpoints.mxfp4(name, weight.mT.shape, seed) if is_stacked else make(name, weight.shape, seed)
            own, unpacked = _scaled_down(layer)
            tensors, floats[key], config = tensors | own, unpacked.mT if is_stacked else unpacked, layer.config
        else:
            tensors[key] = weight.numpy().copy()
    expected = type(dense).from_pretrained(None, config=copy.deepcopy(dense.config), state_dict=floats).eval()
    return checkpoints.Checkpoint(config, tensors, None), expected


def gptq(name, shape, seed):
    return checkpoints.gptq(name, tuple(shape), group_size=32, seed=seed)


def _order_of(name):
    """An expert's gate has the input of what it gates, and so the same order."""
    return zlib.crc32(name.encode().replace(b"up_proj", b"gate_proj"))


def gptq_in_act_order(name, shape, seed):
    return checkpoints.gptq(name, tuple(shape), group_size=32, act_order=True, seed=seed, order=_order_of(name))


def compressed_tensors(name, shape, seed):
    return checkpoints.compressed_act_order(name, tuple(shape), 32, seed, _order_of(name))


def awq(name, shape, seed):
    return checkpoints.awq(name, tuple(shape), seed, group_size=32)


def nvfp4(name, shape, seed):
    return checkpoints.modelopt_nvfp4(name, tuple(shape), seed)


def block_fp8(name, shape, seed):
    return checkpoints.block_fp8(name, tuple(shape), seed)


def mxfp4(name, shape, seed):
    return checkpoints.mxfp4(name, tuple(shape), seed)
