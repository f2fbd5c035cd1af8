"""Tiny language models of the families that `fuse` covers. Importing this skips a test without transformers."""

import contextlib
import copy
import warnings

import pytest

import kachel
import reference
from models import torch, values

transformers = pytest.importorskip("transformers")

WINDOW = 4
_SIZES = {"vocab_size": 48, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
_ONE_SLIDES = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
# Where all experts are chosen, no near tie in a router can make two right models differ.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, **_ONE_SLIDES},
    "qwen3": {"tie_word_embeddings": True},
    "gemma3_text": {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 48, **_ONE_SLIDES},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 3, **_ONE_SLIDES},
}
# Two right models round differently, which in bfloat16 changes these logits by about 0.01.
ALLOWED_ERROR = {torch.bfloat16: 0.03, torch.float16: 0.004}


def config_of(family, **settings):
    return transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family] | settings)


def randomised(model, seed=0):
    """Every tensor then matters to the logits, as the usual zeros and ones would not."""
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
        else:
            parameter.data.normal_(std=0.09 if parameter.ndim > 1 else 0.5)
    return model.eval()


def dense(family="llama", dtype=torch.bfloat16, seed=0, **settings):
    return randomised(transformers.AutoModelForCausalLM.from_config(config_of(family, **settings), dtype=dtype), seed)


def converted(family="llama", device="cpu", format="int4", options=None, **settings):
    return kachel.nn.convert(
        dense(family, **settings), format, device=device, **{"skip": ["lm_head"]} | (options or {})
    )


@contextlib.contextmanager
def without_complaints():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Kachel|generate runs")
        yield


def fused_copy(model):
    with without_complaints():
        return kachel.nn.fuse(copy.deepcopy(model))


def prompts(model, lengths=(6, 3), seed=0):
    """Padded on the left."""
    tokens = torch.randint(1, 40, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": (tokens * mask).to(model.device), "attention_mask": mask.long().to(model.device)}


def assert_close(result, expected, dtype=torch.bfloat16):
    """For each row by itself, so that one wrong token shows."""
    assert result.shape == expected.shape
    for ours, theirs in zip(values(result.flatten(0, -2)), values(expected.flatten(0, -2)), strict=True):
        assert reference.relative_error(ours, theirs) < ALLOWED_ERROR[dtype]


@contextlib.contextmanager
def counting_forwards(model):
    """The fast loop never calls the model, and transformers' loops do so for each token."""
    calls, call = [], type(model).__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(model), "__call__", lambda *args, **kwargs: calls.append(1) or call(*args, **kwargs))
        yield calls


def generate(model, inputs, new_tokens=3, forwards=0, **options):
    """With the logits, and with the given number of calls of the model."""
    with without_complaints(), counting_forwards(model) as calls:
        result = model.generate(
            **inputs, max_new_tokens=new_tokens, return_dict_in_generate=True, output_logits=True, **options
        )
    assert len(calls) == forwards
    return result


@torch.no_grad()
def assert_logits_of(plain, result, mask):
    """The logits that `generate` gave are those of one pass of the plain model over its tokens."""
    count = len(result.logits)
    mask = torch.nn.functional.pad(mask, (0, count - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = plain(result.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits[:, -count:]
    assert_close(torch.stack(result.logits, 1), expected, plain.dtype)


def cache_of(output):
    """And the name of the argument, which depends on transformers' version."""
    name = "cache" if "cache" in output else "past_key_values"
    return {name: output[name]}
