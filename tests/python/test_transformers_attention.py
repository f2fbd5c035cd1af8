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


def assert_same_gradients(*models):
    for model in models:
        model(TOKENS[1:], labels=TOKENS[1:]).loss.backward()
    for (name, expected), actual in zip(models[0].named_parameters(), models[1].parameters(), strict=True):
        if any(part in name for part in ("q_proj.weight", "k_proj.weight", "v_proj.weight", "sinks")):
            assert_close(actual.grad, expected.grad)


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
    assert_same_gradients(eager, ours)
    assert len(calls) == 8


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


def test_training_has_gradients_and_dropout(calls):
    assert_same_gradients(*pair("llama"))
    model = pair("llama", attention_dropout=0.5)[1].train()
    assert not torch.equal(model(TOKENS[1:]).logits, model(TOKENS[1:]).logits)
    assert [each["dropout"] for each in calls] == [0, 0, 0.5, 0.5, 0.5, 0.5]


def test_attention_weights_come_from_pytorch(calls):
    weights = [model(TOKENS[1:], output_attentions=True).attentions for model in pair("llama")]
    torch.testing.assert_close(*weights)
    assert not calls


def losses_of_training(implementation):
    """The model learns to continue a run of random tokens that repeats, which only attention can do."""
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=256, intermediate_size=512, num_hidden_layers=2, **heads
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).cuda().train()
    optimiser = torch.optim.AdamW(model.parameters(), 3e-4)
    losses = []
    for _ in range(200):
        tokens = torch.randint(64, (16, 8), device="cuda").repeat(1, 25)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(-1, 10).mean(1)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_training_follows_the_loss_curve_of_pytorchs_attention(calls):
    expected, actual = losses_of_training("sdpa"), losses_of_training("kachel")
    assert len(calls) == 400
    assert expected[-1] < expected[0] / 2
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0)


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
