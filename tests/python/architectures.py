"""Tiny random models of the causal language models in transformers. Importing this skips a test without that."""

import contextlib
import importlib
import inspect
import re
from pathlib import Path

import pytest

from models import torch

transformers = pytest.importorskip("transformers")

NAMES = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_PARAMETERS = 10_000_000
_VOCABULARY = 128

# Sizes under the names that configs have for them. They are alike, so that the simulator compiles few kernels.
_SIZES = {
    _VOCABULARY: """vocab_size vocab_size_per_layer_input decoder_vocab_size text_vocab_size unpadded_vocab_size
        shape_vocab_size""",
    64: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        attention_hidden_size lru_width intermediate_size ffn_dim ffn_hidden_size n_inner d_inner dff d_ff
        decoder_ffn_dim encoder_ffn_dim feed_forward_size moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size intermediate_size_mlp
        dense_intermediate_size dim_ff max_position_embeddings n_positions input_embedding_size
        output_embedding_size hidden_size_global mlp_only_intermediate_size shared_experts_intermediate_size
        ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels""",
    32: """head_dim d_head dim_head attention_head_size kv_channels v_head_dim q_lora_rank kv_lora_rank o_lora_rank
        global_head_dim swa_head_dim index_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head
        mamba_head_dim hidden_size_per_layer_input linear_head_dim attention_head_dim""",
    16: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size
        mamba_chunk_size laurel_rank""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads n_mamba_heads",
    2: """num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_decoder_layers
        num_encoder_layers depth num_attention_heads n_head n_heads num_heads num_key_value_heads num_kv_heads
        decoder_attention_heads encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        index_n_heads linear_num_key_heads linear_num_value_heads num_experts_per_tok moe_topk moe_k top_k_experts
        num_experts_per_token linear_num_heads index_num_heads swa_num_attention_heads swa_num_key_value_heads
        num_blocks""",
    1: "n_group topk_group n_groups mamba_n_groups num_expert_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_KINDS_OF_LAYERS = ("layer_types", "mlp_layer_types", "layers_block_type")

# What an architecture needs beyond that, to be consistent or to have each of its kinds of layer.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "patch_in_forward": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"layer_types": None},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"intermediate_size": 64},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hy_v4_vl_text": {"qk_rope_head_dim": 64},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "layer_types": None,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 128,
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "zamba2": {"hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
}
_EXPERTS_ARGUMENTS = {
    "ernie4_5_vl_moe": {"intermediate_size": 64},
    "bailing_hybrid": {"layer_idx": 0},
    "step3p7": {"layer_idx": 0},
}


def _tiny_settings(default):
    settings = {}
    accepted = inspect.signature(type(default).__init__).parameters
    for name, value in vars(default).items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = type(value)(**_tiny_settings(value))
        elif name in _SIZE_OF and name in accepted and not isinstance(value, list | tuple):
            settings[name] = _SIZE_OF[name]
        elif name in _KINDS_OF_LAYERS and name in accepted and len(set(value or [])) > 1:
            settings[name] = list(dict.fromkeys(value))[:2]
        elif name.endswith("token_id") and isinstance(value, int) and value >= _VOCABULARY:
            settings[name] = _VOCABULARY - 1
    return settings | _SPECIAL.get(default.model_type, {})


def tiny(name):
    config_class = transformers.CONFIG_MAPPING[name]
    config = config_class(**_tiny_settings(config_class()))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def experts_classes():
    """Those that use the experts interface, also in models that are no causal language models, as "model.Class"."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    pattern = re.compile(r"^@use_experts_implementation.*\nclass (\w+)", re.MULTILINE)
    return [f"{file.parent.name}.{name}" for file in files for name in pattern.findall(file.read_text("utf-8"))]


def tiny_experts(name):
    """From the first of its model's configs that it takes."""
    folder, kind = name.split(".")
    modeling, configs = (
        importlib.import_module(f"transformers.models.{folder}.{each}_{folder}")
        for each in ("modeling", "configuration")
    )
    for config_class in (getattr(configs, each) for each in configs.__all__):
        with contextlib.suppress(Exception):
            config = config_class(**_tiny_settings(config_class()))
            config._experts_implementation = "eager"
            with torch.device("meta"):
                experts = getattr(modeling, kind)(config, **_EXPERTS_ARGUMENTS.get(folder, {}))
            if sum(each.numel() for each in experts.parameters()) <= _MOST_PARAMETERS:
                break
    else:
        raise ValueError(f"no config makes a tiny {name}")
    torch.manual_seed(0)
    experts = getattr(modeling, kind)(config, **_EXPERTS_ARGUMENTS.get(folder, {})).eval()
    for parameter in experts.parameters():
        parameter.data.normal_(std=0.5)
    return experts


@torch.no_grad()
def logits(model):
    torch.manual_seed(0)  # Reformer hashes with random rotations
    return model(torch.arange(3, 9, device=model.device)[None], use_cache=False).logits.float()
