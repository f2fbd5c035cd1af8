"""The plug-in inside a real vLLM, on the simulator, against transformers with the checkpoint's values in floats."""

import subprocess
import sys

import pytest

import checkpoints
import kachel
import quantised_models
import vllm_host
from kachel.integrations import vllm as plug_in
from models import torch
from quantised_models import by_compressed_tensors, symmetric_gptq, transformers, with_random_codes
from vllm_host import needs_vllm

# The second is prefilled in chunks, beside the first one's decoding, and crosses a page.
PROMPTS = [[3, 9, 4], list(range(5, 36))]
ALLOWED_ERROR = 0.1  # in a log-probability, from bf16 activations. The logits spread over more than 10.

SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
MIXTURE = {"moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 4}
MODELS = {
    "llama": {},
    "qwen2": {},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64},
    "qwen3_moe": MIXTURE,
    "qwen2_moe": MIXTURE | {"shared_expert_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 4, "sliding_window": 8},
}
W4A16 = by_compressed_tensors("W4A16")
BLOCK_FP8 = with_random_codes(checkpoints.block_fp8, modules_to_not_convert=["model.layers.0.mlp.gate", "lm_head"])
NOT_EXPERTS = {"modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]}
RELOADED = {"reload": True}
COMPILED = {"options": {"enforce_eager": False}}
TWO_RANKS = {"options": {"tensor_parallel_size": 2}}
EXPERTS_BY_RANK = {"options": TWO_RANKS["options"] | {"enable_expert_parallel": True}}
# So many rows are quantised to 8 bits.
LONG = {"prompts": [[row % 60 + 3 for row in range(70)]], "options": {"max_num_batched_tokens": 96}}
# A model, how it is quantised, how many linear layers and layers of experts Kachel serves, and more of the job.
CASES = {
    "W4A16, and reloaded": ("llama", W4A16, 4, 0, RELOADED),
    "W4A16, compiled": ("llama", W4A16, 4, 0, COMPILED),
    "zero points, with a bias": ("qwen2", by_compressed_tensors("W4A16_ASYM"), 4, 0, {}),
    "a window and a cap": ("gemma2", W4A16, 4, 0, {}),
    "W8A16": ("llama", by_compressed_tensors("W8A16"), 4, 0, {}),
    "W8A8": ("llama", by_compressed_tensors("W8A8"), 4, 0, LONG),
    "fp8 for tensors": ("llama", by_compressed_tensors("FP8"), 4, 0, {}),
    "fp8 for rows, compiled": ("llama", by_compressed_tensors("FP8_DYNAMIC"), 4, 0, COMPILED),
    "nvfp4": ("llama", by_compressed_tensors("NVFP4"), 4, 0, {}),
    "mxfp4": ("llama", by_compressed_tensors("MXFP4A16"), 4, 0, {}),
    "experts in W4A16, and reloaded": ("qwen3_moe", W4A16, 2, 1, RELOADED),
    "shared experts": ("qwen2_moe", W4A16, 4, 1, {}),
    "experts in GPTQ": ("qwen3_moe", with_random_codes(symmetric_gptq), 2, 1, {}),
    "experts in AWQ": ("qwen3_moe", with_random_codes(checkpoints.awq), 2, 1, {}),
    "experts in blocks of fp8": ("qwen3_moe", BLOCK_FP8, 2, 1, {}),
    "experts in fp8 for tensors": ("qwen3_moe", by_compressed_tensors("FP8"), 2, 1, {}),
    "experts in W8A8": ("qwen3_moe", by_compressed_tensors("W8A8"), 2, 1, {}),
    "gpt-oss": ("gpt_oss", with_random_codes(checkpoints.mxfp4, 32, **NOT_EXPERTS), 0, 1, {}),
    "a cache in fp8": ("llama", W4A16, 4, 0, {"options": {"kv_cache_dtype": "fp8"}}),
    "two ranks": ("qwen2", by_compressed_tensors("W4A16_ASYM"), 4, 0, TWO_RANKS),
    "two ranks, with a part of each expert": ("qwen3_moe", with_random_codes(checkpoints.awq), 2, 1, TWO_RANKS),
    "two ranks, each with its experts": ("qwen3_moe", W4A16, 2, 1, EXPERTS_BY_RANK),
}


def build(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind] | {"tie_word_embeddings": kind == "gemma2"})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.data.normal_(std=0.2 if "lm_head" in name or "sinks" in name else 0.1)
    return model


def job_for(folder, **more):
    return {"folder": folder, "prompts": PROMPTS, "tokens": 4, "options": {}} | more


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """By case, the float model and vLLM's result. One start of vLLM serves all that have been selected."""
    selected = {item.callspec.params["name"] for item in request.session.items if item.originalname == "test_a_case"}
    floats, jobs = {}, {}
    for name in filter(selected.__contains__, CASES):
        kind, quantise, _, _, more = CASES[name]
        jobs[name] = job_for(tmp_path_factory.mktemp("model"), **more)
        floats[name] = quantised_models.write(build(kind), jobs[name]["folder"], quantise)
    return {name: (floats[name], each) for name, each in vllm_host.run(jobs, tmp_path_factory.mktemp("run")).items()}


def assert_right(floats, result, prompts=PROMPTS):
    assert "error" not in result, result["error"]
    for prompt, steps in zip(prompts, result["steps"], strict=True):
        vllm_host.assert_greedy(floats, prompt, steps, ALLOWED_ERROR)


@needs_vllm
@pytest.mark.parametrize("name", CASES)
def test_a_case(runs, name):
    (floats, result), (_, _, linear, experts, more) = runs[name], CASES[name]
    assert_right(floats, result, more.get("prompts", PROMPTS))
    served = {"KachelLinearMethod": linear, "KachelMoEMethod": experts, "KachelImpl": 1}
    assert result["served"] == {kind: count for kind, count in served.items() if count}
    if more.get("reload"):
        assert (result["after_reload"], result["same_memory"]) == (result["steps"], True)


@needs_vllm
@pytest.mark.parametrize(("setting", "served"), [("", {}), ("attention", {"KachelImpl": 1})])
def test_only_what_is_asked_for_is_served(tmp_path, setting, served):
    build("llama").save_pretrained(tmp_path / "model")
    (result,) = vllm_host.run({"floats": job_for(tmp_path / "model")}, tmp_path, setting).values()
    assert_right(build("llama").float(), result)
    assert result["served"] == served


@needs_vllm
@torch.no_grad()
def test_a_real_model_gives_the_same_tokens_in_every_host(tmp_path):
    name, folder, count = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model", 6
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France").input_ids
    floats = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    quantised_models.write(floats, folder, by_compressed_tensors("W4A16", group_size=64))

    def steps_of(model):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        result = model.generate(torch.tensor([prompt]), max_new_tokens=count, **options)
        return [(each.argmax().item(), each.log_softmax(-1).max().item()) for each in result.logits]

    ours = kachel.nn.from_pretrained(folder, attn_implementation="kachel", device_map="cpu")
    (result,) = vllm_host.run({name: job_for(folder, prompts=[prompt], tokens=count)}, tmp_path).values()
    assert result.get("served") == {"KachelLinearMethod": 4 * 30, "KachelImpl": 30}, result
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for steps in (steps_of(plain), steps_of(ours), result["steps"][0]):
        assert len(steps) == count
        vllm_host.assert_greedy(plain, prompt, steps, 0.25)  # Logits from 16 to 32 are bf16 in steps of 0.125.


def test_the_setting(monkeypatch):
    for text, parts in {"": (), "0": (), "1": plug_in.PARTS, "Experts, linear": ("linear", "experts")}.items():
        monkeypatch.setenv("VLLM_KACHEL", text)
        assert plug_in.chosen_parts() == parts
    monkeypatch.setenv("VLLM_KACHEL", "yes")
    with pytest.raises(ValueError, match="VLLM_KACHEL is 'yes': set it to 1, or to some of linear,experts,attention"):
        plug_in.register()


def test_without_the_setting_it_imports_nothing(monkeypatch):
    monkeypatch.delenv("VLLM_KACHEL", raising=False)
    code = "import sys; from kachel.integrations.vllm import register; register(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"vllm", "torch"} & set(modules)
