"""Whole models: those of transformers, and the benchmark's."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import checkpoints
import kachel
import reference
from models import tensor, torch, values
from reference import FP16

ROOT = Path(__file__).parents[2]


def run(script, *options):
    finished = subprocess.run([sys.executable, ROOT / script, *options], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.skipif(not os.environ.get("KACHEL_TEST_ALL"), reason="downloads a model and is slow: set KACHEL_TEST_ALL")
def test_distilgpt2_in_int8():
    pytest.importorskip("transformers")
    output = run("examples/generate.py")
    assert "distilgpt2: 24 layers as int8" in output
    difference, token, expected_token = re.search(
        r"logits: (\S+)\. Next token: (.+), and unpacked (.+)", output
    ).groups()
    assert 0 < float(difference) < 1e-2
    assert token == expected_token


@pytest.mark.skipif(not os.environ.get("KACHEL_TEST_ALL"), reason="downloads a model and is slow: set KACHEL_TEST_ALL")
@torch.no_grad()
def test_gpt2_as_from_pretrained_leaves_it():
    """Without a dtype, its parameters stay in the mapped file, at odd addresses."""
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    tokens = torch.arange(400, 406)[None]
    before = values(model(tokens).logits)
    kachel.nn.convert(model, "int8", skip=["h.[2-9]", "h.1?"])  # two blocks are enough, and the simulator is slow
    assert reference.relative_error(values(model(tokens).logits), before) < 0.02


def test_the_benchmark_of_a_model_runs():
    pytest.importorskip("transformers")
    sizes = ["--batches", "3", "--context", "4", "--prompt", "4", "--turns", "1"]
    output = run("bench/model.py", "--cpu", "--shape", "tiny", *sizes)
    assert re.search(r"^\| int4 \|( \d+ \|){2}$", output, re.MULTILINE)


def test_the_benchmark_of_the_table_runs():
    output = run("bench/table.py", "--cpu", "--ops", "softmax", "--samples", "1", "--seed", "1")
    assert re.search(r"^\| softmax \| Python, eager \| [\d.]+ \| PyTorch \|( [\d.]+ \|){2} x ", output, re.MULTILINE)


def test_llama_loads_generates_and_saves(torch_library, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)

    def new_model():
        return transformers.LlamaForCausalLM(config).to(torch_library.device, torch.float16).eval()

    torch.manual_seed(0)
    expected, tensors = new_model(), {}
    for seed, (name, parameter) in enumerate(expected.named_parameters()):
        if name.endswith("_proj.weight"):
            layer = checkpoints.gptq(name.removesuffix(".weight"), tuple(parameter.shape), act_order=True, seed=seed)
            layer.tensors[name.replace("weight", "scales")] /= 256
            parameter.data.copy_(tensor((layer.values / 256).astype(FP16)))
            tensors |= layer.tensors
        else:
            tensors[name] = values(parameter).astype(FP16)
    model = kachel.nn.load(new_model(), checkpoints.Checkpoint(layer.config, tensors, None).write(tmp_path))
    prompt = torch.arange(5, device=torch_library.device)[None]
    logits = values(model(prompt).logits)
    assert reference.relative_error(logits, values(expected(prompt).logits)) < 1e-2
    assert model.generate(prompt, max_new_tokens=2, do_sample=False)[0, 5] == logits[0, -1].argmax()

    copy.deepcopy(model).save_pretrained(tmp_path / "saved", max_shard_size="40KB")
    again = kachel.nn.load(new_model(), tmp_path / "saved")
    np.testing.assert_array_equal(values(again(prompt).logits), logits)
