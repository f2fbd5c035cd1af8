"""`generate` of a fused model. On a GPU its steps are a CUDA graph's replays."""

import copy
import threading

import pytest

import kachel
from language_models import (
    assert_close,
    assert_logits_of,
    cache_of,
    converted,
    fused_copy,
    generate,
    prompts,
    torch,
    transformers,
)


@pytest.fixture
def plain(torch_library):
    """One of its layers has a sliding window, and the other none."""
    return converted("qwen2", torch_library.device)


@pytest.fixture
def fused(plain):
    return fused_copy(plain)


def test_the_cache_grows_as_often_as_it_must(plain, fused, monkeypatch):
    monkeypatch.setattr(kachel.nn._fused._decoder, "_FEWEST_FREE_SLOTS", 3)
    inputs = prompts(plain, (4, 2))
    assert_logits_of(plain, generate(fused, inputs, 13), inputs["attention_mask"])


def test_sampling_draws_as_transformers_does(plain, fused):
    inputs, options = prompts(plain), {"do_sample": True, "temperature": 3.0, "top_k": 20, "output_scores": True}
    torch.manual_seed(1)
    result = generate(fused, inputs, 5, num_return_sequences=2, **options)
    assert_logits_of(plain, result, inputs["attention_mask"].repeat_interleave(2, 0))
    torch.manual_seed(1)
    for token, scores, logits in zip(result.sequences[:, -5:].T, result.scores, result.logits, strict=True):
        assert torch.equal(scores.amax(1), logits.amax(1) / 3)
        assert scores.isinf().any()
        assert torch.equal(token, torch.multinomial(scores.softmax(-1), 1)[:, 0])


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


def test_texts_end_one_by_one_and_are_streamed(fused):
    inputs, streamer = prompts(fused, (3, 3)), Recorder()
    script = [[5, 6], [41, 7], [8, 9], [10, 41]]

    def scripted(tokens, scores):
        return scores + 1e4 * torch.eye(48).to(scores)[script[tokens.shape[1] - 3]]

    result = generate(fused, inputs, 20, eos_token_id=41, streamer=streamer, logits_processor=[scripted])
    assert result.sequences[:, 3:].tolist() == [[5, 41, 0, 0], [6, 7, 9, 41]]
    assert streamer.events == [inputs["input_ids"].tolist(), [5, 6], [41, 7], [0, 9], [0, 41], "end"]
    assert next(iter(cache_of(result).values())).get_seq_length() == 6


def test_plain_calls_give_the_same_tokens(fused):
    inputs = prompts(fused, (5,))
    expected = generate(fused, inputs, 4).sequences
    assert torch.equal(fused.generate(inputs["input_ids"], max_new_tokens=4), expected)
    assert torch.equal(fused.generate(**inputs, max_length=9, use_cache=False), expected)
    assert torch.equal(fused.generate(**inputs, max_new_tokens=4, cache_implementation="static"), expected)
    with torch.inference_mode():
        assert torch.equal(fused.generate(**inputs, max_new_tokens=4), expected)
    assert torch.equal(fused.generate(**inputs, max_new_tokens=4), expected)


def test_a_conversation_goes_on_from_its_cache(plain, fused):
    inputs = prompts(plain)
    first = generate(fused, inputs)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
    reply = {"input_ids": torch.cat([first.sequences, prompts(plain, (2, 2))["input_ids"]], 1), "attention_mask": mask}
    for model, forwards in [(fused, 1), (plain, 3)]:
        second = generate(model, reply | copy.deepcopy(cache_of(first)), forwards=forwards)
        assert_logits_of(plain, second, mask)
        assert next(iter(cache_of(second).values())).get_seq_length() == 13


def test_a_callers_cache_is_filled(plain, fused):
    inputs = prompts(plain, (3, 2))
    (name,) = cache_of(generate(fused, inputs, 1))
    ours, theirs = (transformers.DynamicCache(config=plain.config) for _ in range(2))
    tokens = fused.generate(**inputs, max_new_tokens=2, **{name: ours})
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    with torch.no_grad():
        plain(tokens[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), **{name: theirs})
    for part in ("keys", "values"):
        held, expected = (
            getattr(each.layers[1], part).transpose(1, 2).flatten(2)[mask == 1] for each in (ours, theirs)
        )
        assert_close(held, expected)


def test_embeddings_may_stand_for_the_prompt(plain, fused):
    inputs = prompts(plain)
    embeds = plain.model.embed_tokens(inputs["input_ids"]).detach()
    result = generate(fused, {"inputs_embeds": embeds, "attention_mask": inputs["attention_mask"]}, forwards=1)
    result.sequences = torch.cat([inputs["input_ids"], result.sequences], 1)
    assert_logits_of(plain, result, inputs["attention_mask"])


@pytest.mark.parametrize(("family", "forwards"), [("llama", 0), ("mistral", 3)])
def test_padding_may_lie_between_tokens(torch_library, family, forwards):
    """A window counts such padding, so there transformers' loop runs."""
    plain = converted(family, torch_library.device)
    inputs = prompts(plain, (6, 6))
    inputs["attention_mask"][0, 3:5] = 0
    assert_logits_of(plain, generate(fused_copy(plain), inputs, forwards=forwards), inputs["attention_mask"])


def test_padding_may_lie_on_the_right(torch_library):
    plain = converted("llama", torch_library.device)
    inputs = {name: each.flip(1) for name, each in prompts(plain).items()}
    ours, theirs = generate(fused_copy(plain), inputs, 2, forwards=1), generate(plain, inputs, 2, forwards=2)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


def test_beam_search_scores_as_the_plain_model(plain, fused):
    result = generate(fused, prompts(plain, (4,)), forwards=3, num_beams=2, output_scores=True, length_penalty=0.0)
    with torch.no_grad():
        scores = plain(result.sequences[:, :-1]).logits[0, -3:].float().log_softmax(-1)
    assert float(result.sequences_scores) == pytest.approx(
        float(scores.gather(1, result.sequences[:, -3:].T).sum()), 0.02
    )


def test_attention_weights_come_from_transformers_loop(plain, fused):
    inputs, results = prompts(plain, (3,)), []
    for model in (fused, plain):
        model.set_attn_implementation("eager")
        results.append(generate(model, inputs, 2, forwards=2, output_attentions=True))
    assert_close(results[0].attentions[0][1], results[1].attentions[0][1])
    assert_logits_of(plain, results[0], inputs["attention_mask"])


def test_a_failing_streamer_leaves_the_model_usable(fused):
    inputs, streamer = prompts(fused), Recorder()
    expected = generate(fused, inputs, 4).sequences
    streamer.put = lambda tokens: streamer.events.append(1 / (3 - len(streamer.events)))
    with pytest.raises(ZeroDivisionError):
        generate(fused, inputs, 9, streamer=streamer)
    assert torch.equal(generate(fused, inputs, 4).sequences, expected)


def test_threads_generate_at_once(fused):
    inputs, steps = [prompts(fused, (3 + seed,), seed) for seed in range(3)], 40 if fused.device.type == "cuda" else 3
    expected, results = [fused.generate(**each, max_new_tokens=steps).tolist() for each in inputs], {}

    def work(index):
        for _ in range(steps // 3):
            fused.generate(**inputs[index], max_new_tokens=3, do_sample=True)
        results[index] = fused.generate(**inputs[index], max_new_tokens=steps).tolist()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict(enumerate(expected))


def test_new_values_count_in_the_next_call(torch_library, fused):
    other, inputs = converted("qwen2", torch_library.device, seed=1), prompts(fused)
    generate(fused, inputs, 4)
    fused.load_state_dict(other.state_dict())
    assert_logits_of(other, generate(fused, inputs, 4), inputs["attention_mask"])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_steps_are_replayed_and_leave_no_memory_behind(monkeypatch):
    fused, replays, replay, reserved = fused_copy(converted()).cuda(), [], torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    for _ in range(12):
        generate(fused, prompts(fused), 10)
        reserved.append(torch.cuda.memory_reserved())
    assert len(replays) == 12 * 8
    assert reserved[-1] == reserved[2]
