"""Models of transformers in the shapes of published ones, with random weights that are made on the device."""

import copy
from typing import Any

import torch
import transformers

import kachel

_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
_QWEN = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48, "vocab_size": 151936}
_QWEN |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
_TINY = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 48}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_TINY_EXPERTS = _TINY | {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}
SHAPES = {
    "Llama-3-8B": ("llama", _LLAMA),
    "Qwen3-30B-A3B": ("qwen3_moe", _QWEN),
    "tiny": ("llama", _TINY),
    "tiny-experts": ("qwen3_moe", _TINY_EXPERTS),
}


def with_one_layer(shape: str, device: str) -> Any:
    """In bf16. Its config has the full number of layers, and no token ends a text."""
    family, sizes = SHAPES[shape]
    config = transformers.AutoConfig.for_model(family, eos_token_id=None, **sizes | {"num_hidden_layers": 1})
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    # The token then dominates a mixture's input, so that different tokens go to different experts.
    model.model.embed_tokens.weight.normal_()
    model.config.num_hidden_layers = sizes["num_hidden_layers"]
    return model


def converted(dense: Any, format: str, activations: str | None = None) -> tuple[Any, Any]:
    """Gives the whole model with its head in bf16, and a bf16 model that holds the same values."""
    packed = kachel.nn.convert(copy.deepcopy(dense), format, activations=activations, skip=["lm_head"], progress=False)
    twin = copy.deepcopy(dense)
    for name, module in packed.named_modules():
        if isinstance(module, kachel.nn.Linear):
            twin.get_submodule(name).weight.copy_(module.weight.unpack())
        elif isinstance(module, kachel.nn.Experts):
            twin.get_submodule(name).gate_up_proj.copy_(module.w1.unpack())
            twin.get_submodule(name).down_proj.copy_(module.w2.unpack())
    return _with_all_layers(packed), _with_all_layers(twin)


def _with_all_layers(model: Any) -> Any:
    """Copies of the first layer are far quicker to make than new ones. Each gets a router of its own.

    Packed weights have their own memory. Float ones are shared, as one layer's are many times as large as the L2.
    """
    layers, generator = model.model.layers, torch.Generator(model.device).manual_seed(0)
    while len(layers) < model.config.num_hidden_layers:
        layer = copy.deepcopy(layers[0], {id(each): each for each in (model.config, *layers[0].parameters())})
        layer.self_attn.layer_idx = len(layers)
        if router := getattr(layer.mlp, "gate", None):
            weight = torch.empty_like(router.weight).normal_(std=model.config.initializer_range, generator=generator)
            router.weight = torch.nn.Parameter(weight, requires_grad=False)
        layers.append(layer)
    return model
