"""attn_implementation="kachel", against each model's own eager attention."""

import os
import random

import pytest

import architectures
import reference
from architectures import NAMES, transformers
from models import torch, values

from kachel.integrations.transformers import _attention  # isort: skip

SEED = int(os.environ.get("KACHEL_TEST_SEED") or 0)
EVERYTHING = bool(os.environ.get("KACHEL_TEST_ALL"))
ALLOWED_ERROR = 0.02  # of rounding q, k, v and the result to bf16
TOKENS = torch.tensor([[0, 0, 0, 5, 9, 3, 7], [4, 8, 6, 1, 2, 9, 5]])
PADDING = (TOKENS != 0).long()

pytestmark = pytest.mark.filterwarnings("ignore")


def pair(name, **settings):
    """The same model with eager attention and with Kachel's. Its scores are large enough to tell keys apart."""
    eager = architectures.tiny(name)
    for key, parameter in eager.named_parameters():
        if any(part in key for part in ("q_proj.weight", "k_proj.weight", "sinks")):
            parameter.data *= 8
    models = []
    for implementation in ("eager", "kachel"):
        config = type(eager.config).from_dict(eager.config.to_dict() | settings)
        models.append(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval())
        models[-1].load_state_dict(eager.state_dict())
    return models


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of kachel.attention."""
    made, attention = [], _attention.attention
    monkeypatch.setattr(_attention, "attention", lambda *qkv, **rest: made.append(rest) or attention(*qkv, **rest))
    return made


def assert_close(actual, expected):
    assert reference.relative_error(values(actual), values(expected)) < ALLOWED_ERROR


def logits_of_steps(model, rows, **options):
    """Of a prompt and two fixed tokens after it."""
    result = model.generate(
        TOKENS[rows].to(model.device),
        attention_mask=PADDING[rows].to(model.device),
        max_new_tokens=3,
        prefix_allowed_tokens_fn=lambda *_: [11],
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
        **options,
    )
    return torch.stack(result.logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("rows", [[0, 1], [1]], ids=["padded", "alone"])
def test_prefill_and_decoding(torch_library, calls, rows, cache):
    device = torch_library.make(reference.BIAS).device
    eager, ours = (model.to(device) for model in pair("llama", num_key_value_heads=2))
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_close(logits_of_steps(ours, rows, **options), logits_of_steps(eager, rows, **options))
    assert len(calls) == 6
    assert calls[0]["causal"] == (rows == [1])


@pytest.mark.parametrize(
    ("name", "settings", "option"),
    [
        ("gemma2", {"sliding_window": 3, "attn_logit_softcapping": 0.5}, "softcap"),
        ("gpt_oss", {"sliding_window": 3}, "sinks"),
    ],
)
def test_windows_a_cap_and_sinks_with_and_without_gradients(calls, name, settings, option):
    eager, ours = pair(name, **settings)
    assert_close(logits_of_steps(ours, [0, 1]), logits_of_steps(eager, [0, 1]))
    assert [each[option] is not None for each in calls] == [True] * 6
    torch.testing.assert_close(ours(TOKENS[1:]).logits, eager(TOKENS[1:]).logits)
    assert len(calls) == 6


def test_an_encoder_and_a_decoder_with_a_bias_for_positions(calls):
    config = transformers.T5Config(vocab_size=32, d_model=64, d_kv=32, d_ff=32, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    ours = transformers.AutoModelForSeq2SeqLM.from_config(
        type(config)(**config.to_dict()), attn_implementation="kachel"
    )
    ours.load_state_dict(model.state_dict())
    with torch.no_grad():
        logits = [each.eval()(TOKENS, PADDING, decoder_input_ids=TOKENS[:, 3:]).logits for each in (ours, model)]
    assert_close(*logits)
    assert len(calls) == 3


def test_training_takes_pytorchs_attention(calls):
    models = pair("llama")
    for model in models:
        model(TOKENS[1:], labels=TOKENS[1:]).loss.backward()
    torch.testing.assert_close(*(model.model.embed_tokens.weight.grad for model in models))
    assert not calls


def test_a_model_without_the_interface_keeps_its_own_attention_and_says_so(calls, monkeypatch):
    warnings = []
    monkeypatch.setattr(_attention._logger, "warning", warnings.append)
    monkeypatch.setattr(_attention, "_takes_short_masks_by_config", {})
    eager, ours = pair("bloom")
    for rows in ([0, 1], [1]):
        assert torch.equal(logits_of_steps(ours, rows), logits_of_steps(eager, rows))
    assert not calls
    assert ["does not use AttentionInterface" in each for each in warnings] == [True]


@torch.no_grad()
def test_under_torch_compile():
    eager, ours = pair("llama")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(*(model(TOKENS, PADDING, use_cache=False).logits[PADDING.bool()] for model in (compiled, eager)))


@torch.no_grad()
def logits_with_and_without_padding(model):
    torch.manual_seed(0)
    padded = model(input_ids=TOKENS, attention_mask=PADDING, use_cache=False).logits[PADDING.bool()]
    return torch.cat([padded, model(input_ids=TOKENS[1:], use_cache=False).logits[0]])


@pytest.mark.parametrize("name", NAMES if EVERYTHING else sorted(random.Random(SEED).sample(NAMES, 1)))
def test_every_architecture_is_right_or_refuses_the_name(name, monkeypatch):
    # Some random models magnify any rounding, so this takes the finer type.
    monkeypatch.setattr(_attention, "narrowed", lambda q, _: (q.half(), q.dtype))
    try:
        eager, ours = pair(name)
        if name == "blt":  # It has queries with no key. Those give 0, as with sdpa, and a mean with eager attention.
            eager.set_attn_implementation("sdpa")
        expected = logits_with_and_without_padding(eager)
    except Exception as error:
        pytest.skip(f"the tiny model does not run, or has a table of its own attentions: {error!r}")
    assert_close(logits_with_and_without_padding(ours), expected)
