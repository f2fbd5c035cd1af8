"""kachel.nn.fuse: the layers, and the model as a module."""

import copy
import gc
import os
import pickle
import sys
import weakref

import pytest

import kachel
from language_models import (
    FAMILIES,
    assert_close,
    assert_logits_of,
    cache_of,
    config_of,
    converted,
    dense,
    fused_copy,
    generate,
    prompts,
    randomised,
    torch,
    transformers,
)

EVERYTHING = pytest.mark.skipif(not os.environ.get("KACHEL_TEST_ALL"), reason="is slow: set KACHEL_TEST_ALL")


@pytest.fixture(scope="module")
def plain():
    return converted(attention_bias=True, mlp_bias=True, num_hidden_layers=1)


def logits(model):
    with torch.no_grad():
        return model(prompts(model, [3])["input_ids"]).logits


def assert_same_state(model, other):
    state, expected = model.state_dict(), other.state_dict()
    assert list(state) == list(expected)
    assert all(torch.equal(state[name], expected[name]) for name in state)


def assert_agrees_through_prefill_and_decoding(plain, lengths=(6, 3)):
    fused, inputs = fused_copy(plain), prompts(plain, lengths)
    result = generate(fused, inputs)
    assert_logits_of(plain, result, inputs["attention_mask"])
    with torch.no_grad():
        prompt = fused(result.sequences[:1, :-3])
        step = fused(result.sequences[:1, -3:-2], **cache_of(prompt))
    ours = torch.stack([prompt.logits[0, -1], step.logits[0, -1]])
    assert_close(ours, torch.stack(result.logits[:2])[:, 0], plain.dtype)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_its_logits(torch_library, family):
    assert_agrees_through_prefill_and_decoding(converted(family, torch_library.device))


@EVERYTHING
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_fp16_with_heads_of_128_and_a_packed_head(torch_library, family):
    options = {"dtype": torch.float16, "head_dim": 128, "tie_word_embeddings": False, "options": {"skip": []}}
    assert_agrees_through_prefill_and_decoding(converted(family, torch_library.device, "int8", **options))


@EVERYTHING
@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4", "nvfp4"])
def test_other_formats_with_a_packed_head_and_heads_of_96(torch_library, format):
    model = converted("qwen3", torch_library.device, format, {"skip": []}, head_dim=96, tie_word_embeddings=False)
    assert_agrees_through_prefill_and_decoding(model, lengths=[2] * 9)


@EVERYTHING
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "qwen3_moe"])
@pytest.mark.parametrize(("format", "activations"), [("int4", "int8"), ("fp8", "fp8"), ("int4", "fp8")])
def test_a_long_prompt_takes_8_bit_activations(torch_library, family, format, activations):
    model = converted(family, torch_library.device, format, {"activations": activations})
    exact, inputs = copy.deepcopy(model), prompts(model, [130])
    for module in exact.modules():
        if isinstance(module, kachel.nn.Linear | kachel.nn.Experts):
            module.activations = None
    with torch.no_grad():
        unquantised, unfused = (each(**inputs).logits[0, -1].float() for each in (exact, model))
    ours, without = (generate(fused_copy(each), inputs, 1).logits[0][0] for each in (model, exact))
    assert not torch.equal(ours, without)
    assert (ours - unquantised).norm() < 2 * (unfused - unquantised).norm()


@EVERYTHING
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_a_router_chooses_as_the_models_own(torch_library, family):
    model = converted(family, torch_library.device, dtype=torch.float16, num_experts_per_tok=2)
    assert_agrees_through_prefill_and_decoding(model)


@EVERYTHING
def test_gemma_with_its_vision_tower(torch_library):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=config_of("gemma3_text"), vision_config=vision, mm_tokens_per_image=1, image_token_index=47
    )
    model = randomised(transformers.Gemma3ForConditionalGeneration(config).bfloat16())
    kachel.nn.convert(model, "int4", skip=["lm_head", "vision_tower"], device=torch_library.device)
    assert_agrees_through_prefill_and_decoding(model)
    tokens = torch.tensor([[5, 47, 6]], device=model.device)
    image = torch.randn(1, 3, 8, 8).to(model.device, model.dtype)
    inputs = {"input_ids": tokens, "pixel_values": image, "token_type_ids": (tokens == 47).long()}
    result = generate(fused_copy(model), inputs, 2, forwards=1)
    assert_close(torch.stack(result.logits), torch.stack(generate(model, inputs, 2, forwards=2).logits))


@EVERYTHING
def test_smollm2_writes_the_same_text(torch_library):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if torch_library.device != "cpu":
        pytest.skip("a machine with a GPU may not reach the hub")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    inputs = transformers.AutoTokenizer.from_pretrained(name)("The capital of France", return_tensors="pt")
    result = generate(fused_copy(kachel.nn.convert(model, "fp16")), inputs, 6, do_sample=False)
    with torch.no_grad():
        expected = model(result.sequences[:, :-1]).logits[0, -6:]
    chosen = expected.gather(1, result.sequences[0, -6:, None])[:, 0]
    assert (expected.amax(1) - chosen).max() < 0.05


def test_a_layer_takes_five_launches(monkeypatch):
    fused, names, run = fused_copy(converted()), [], kachel._call._run
    monkeypatch.setattr(
        kachel._call, "_run", lambda operator, *rest: names.append(operator.name) or run(operator, *rest)
    )
    generate(fused, prompts(fused, [3]), 2)
    layer = ["linear_qkv", "attention", "linear_add_norm", "linear_normalized", "linear_add_norm"]
    assert names[-13:] == ["rms_norm", *layer, *layer, "rms_norm", "matmul"]


def test_no_weight_is_held_twice(plain):
    model = copy.deepcopy(plain)
    old = weakref.ref(model.model.layers[0].self_attn.q_proj._store.memory)
    gc.disable()
    try:
        assert kachel.nn.fuse(kachel.nn.fuse(model)) is model
        assert old() is None
        assert sum(each.nbytes for each in model.buffers()) <= sum(each.nbytes for each in plain.buffers())
        generate(model, prompts(model, [2]), 2)
        held = weakref.ref(model.model.layers[0].self_attn.q_proj._store.whole.memory)
        del model
        assert held() is None
    finally:
        gc.enable()


def test_it_saves_and_loads_under_its_names(plain, tmp_path):
    fused = fused_copy(plain)
    assert_same_state(fused, plain)
    fused.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == ["LlamaForCausalLM"]
    settings = {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 1, "seed": 1}
    assert_same_state(kachel.nn.load(dense(**settings), tmp_path), plain)

    other = converted(**settings)
    fused.load_state_dict(other.state_dict())
    assert_same_state(fused, other)
    assert torch.equal(logits(fused), logits(fused_copy(other)))
    assert_same_state(kachel.nn.load(fused, tmp_path), plain)


def test_a_model_from_pretrained_fuses(plain, tmp_path):
    fused = fused_copy(plain)
    fused.save_pretrained(tmp_path)
    assert torch.equal(logits(fused_copy(kachel.nn.from_pretrained(tmp_path))), logits(fused))


def test_a_state_of_another_format_parts_the_layers(plain):
    fused = fused_copy(plain)
    other = converted(attention_bias=True, mlp_bias=True, num_hidden_layers=1, options={"symmetric": False})
    fused.load_state_dict(other.state_dict())
    assert_same_state(fused, other)
    assert_close(logits(fused), logits(other))
    assert_same_state(kachel.nn.fuse(fused), other)


def test_copies_are_fused_and_apart(plain):
    fused = fused_copy(plain)
    expected = logits(fused)
    copies = [copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))]
    fused.model.layers[0].mlp.up_proj.weight.update(torch.zeros(128, 128))
    assert not torch.equal(logits(fused), expected)
    for each in copies:
        assert torch.equal(logits(each), expected)
        generate(each, prompts(each, [2]), 1)


def test_a_joined_layer_is_still_a_layer(plain):
    layers = (model.model.layers[0].self_attn.k_proj for model in (fused_copy(plain), plain))
    (joined, apart), x = layers, torch.randn(3, 128, dtype=torch.bfloat16, requires_grad=True)
    assert repr(joined) == repr(apart)
    assert (joined.weight.size(), joined.weight.dtype) == (apart.weight.size(), apart.weight.dtype)
    assert torch.equal(joined.weight.unpack(), apart.weight.unpack())
    torch.testing.assert_close(joined(x), apart(x))
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (joined, apart)))
    with torch.no_grad():
        assert torch.equal(kachel.linear(x, joined.weight), kachel.linear(x, apart.weight))


def test_gradients_and_inner_outputs_take_the_layers_own_forward(plain):
    fused, plain = fused_copy(plain), copy.deepcopy(plain)
    outputs = []
    for model in (fused, plain):
        model.set_attn_implementation("eager")
        tokens = prompts(model, [3])["input_ids"]
        model(tokens, labels=tokens).loss.backward()
        with torch.no_grad():
            output = model(tokens, output_attentions=True, output_hidden_states=True)
        outputs.append(
            [model.model.layers[0].input_layernorm.weight.grad[None], *output.attentions, *output.hidden_states]
        )
    for ours, theirs in zip(*outputs, strict=True):
        assert_close(ours, theirs)
    generate(fused, prompts(fused, [2]), 1)


def test_it_compiles_as_one_graph(plain):
    fused = fused_copy(plain)
    expected = logits(fused)
    fused.compile(fullgraph=True, backend="eager")
    assert torch.equal(logits(fused), expected)


class Adapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x[..., : self.base.out_features]


def _hook(layer):
    layer.mlp.act_fn.register_forward_hook(lambda module, inputs, result: -result)


def _adapt(layer):
    layer.self_attn.v_proj = Adapter(layer.self_attn.v_proj)


def _set_forward(layer):
    layer.input_layernorm.forward = torch.tanh


CHANGES = {
    "mlp.act_fn has a hook": _hook,
    "v_proj is a test_fuse.Adapter": _adapt,
    "a forward has been set": _set_forward,
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_layer_stays_as_it_is(reason):
    model = converted()
    CHANGES[reason](model.model.layers[1])
    expected, modules = logits(model), list(model.model.layers[1].modules())
    with pytest.warns(UserWarning, match=f"model.layers.1: left as it is, since .*{reason}") as warned:
        kachel.nn.fuse(model)
    assert "layers.0" not in str(warned[0].message)
    assert list(model.model.layers[1].modules()) == modules
    assert_close(logits(model), expected)


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_after_fusing_counts(plain, reason):
    fused, plain = fused_copy(plain), copy.deepcopy(plain)
    for model in (fused, plain):
        CHANGES[reason](model.model.layers[0])
    inputs = prompts(plain, [3])
    with pytest.warns(UserWarning, match=f"without a CUDA graph, since .*{reason}"):
        result = fused.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True, output_logits=True)
    assert_logits_of(plain, result, inputs["attention_mask"])


def test_lora_can_be_added_and_merged_after_fusing(plain):
    peft, results = pytest.importorskip("peft"), []
    for model in (fused_copy(plain), copy.deepcopy(plain)):
        torch.manual_seed(0)
        adapted = kachel.nn.add_lora(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        results.append(torch.cat([logits(adapted), logits(kachel.nn.merge_lora(adapted))]))
    assert_close(*results)
    assert not torch.allclose(results[0][0], logits(plain)[0], atol=0.1)


def test_a_patched_family_fails_the_trial(plain, monkeypatch):
    monkeypatch.setattr(sys.modules[type(plain).__module__], "rotate_half", lambda x: x.roll(1, -1))
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="computes something else than its family's layer"):
        kachel.nn.fuse(copy.deepcopy(plain))
    assert torch.equal(torch.get_rng_state(), state)


def test_layers_that_cannot_be_joined_still_generate_fast():
    model = converted(num_hidden_layers=1, options={"skip": ["lm_head", "k_proj", "up_proj"]})
    with pytest.warns(UserWarning, match="q_proj, k_proj, v_proj stay apart, since not all are packed"):
        fused = kachel.nn.fuse(copy.deepcopy(model))
    inputs = prompts(model, [3])
    assert_logits_of(model, generate(fused, inputs, 2), inputs["attention_mask"])


def test_what_cannot_be_fused_is_named():
    with pytest.warns(UserWarning, match="Sequential stays as it is, since it has no decoder layer of Llama, "):
        kachel.nn.fuse(torch.nn.Sequential())
    with pytest.warns(UserWarning, match="it is in torch.float32, and not in bfloat16 or float16"):
        kachel.nn.fuse(dense(dtype=torch.float32))
    with pytest.warns(UserWarning, match="mlp.experts is not packed"):
        kachel.nn.fuse(dense("mixtral"))
    with pytest.raises(TypeError, match="model is of type str"):
        kachel.nn.fuse("meta-llama/Meta-Llama-3-8B")
