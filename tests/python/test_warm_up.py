"""kachel.nn.warm_up. Each case has a process and a kernel cache of its own, so that every compile leaves a file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import kachel

torch = pytest.importorskip("torch")
START = """
import os, pathlib, torch, kachel
def assert_warm(model, use):
    files = lambda: {each.name for each in pathlib.Path(os.environ["KACHEL_CACHE_DIR"]).rglob("*") if each.is_file()}
    cold = files()
    assert kachel.nn.warm_up(model, progress=True) is model
    warm = files()
    with torch.no_grad():
        use()
    assert cold < warm == files(), files() - warm
"""


def run(program, folder):
    environment = os.environ | {"KACHEL_CACHE_DIR": str(folder)}
    command, home = [sys.executable, "-c", START + program], Path(__file__).parent
    ended = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    assert "Compiling: 100%" in ended.stderr


def skip_if_slow(device):
    if device == "cpu" and not os.environ.get("KACHEL_TEST_ALL"):
        pytest.skip("is slow: set KACHEL_TEST_ALL")


def test_a_layer_compiles_nothing_later_and_its_hooks_see_nothing(torch_library, tmp_path):
    skip_if_slow(torch_library.device)
    program = f"""
dense = torch.nn.Linear(128, 64).to({torch_library.device!r}, torch.bfloat16)
layer = kachel.nn.convert(dense, "int8", activations="int8")
seen = []
layer.register_forward_hook(lambda module, inputs, result: seen.append(len(result)))
assert_warm(layer, lambda: [layer(layer.bias.new_zeros(rows, 128)) for rows in (1, 30, 64, 65, 300)])
assert seen == [1, 30, 64, 65, 300]
"""
    run(program, tmp_path)


@pytest.mark.parametrize(("family", "activations"), [("llama", None), ("gemma3_text", None), ("qwen3_moe", "int8")])
def test_no_prompt_or_batch_compiles_anything(torch_library, tmp_path, family, activations):
    pytest.importorskip("transformers")
    skip_if_slow(torch_library.device)
    more = [[5] * 70, [700, 3], [3000], [2] * 300] if torch_library.device != "cpu" else []
    program = f"""
from language_models import converted, fused_copy, generate, prompts
model = fused_copy(converted({family!r}, {torch_library.device!r}, options={{"activations": {activations!r}}}))
def use():
    for lengths in [[1], [2], [7, 4], [1] * 9, [33], [65], [130, 1], *{more}]:
        generate(model, prompts(model, lengths), 2)
        model(**prompts(model, lengths))
assert_warm(model, use)
"""
    run(program, tmp_path)


def test_all_layers_are_rehearsed_and_nothing_is_written(monkeypatch):
    """The calls run here, which needs far fewer kernels than their rehearsal would compile."""
    from language_models import converted, fused_copy, generate, prompts

    model, names, run = fused_copy(converted("qwen3_moe")), set(), kachel._native.run
    for owner, name in [(kachel._call, "_run"), (kachel._native, "run")]:
        monkeypatch.setattr(owner, name, lambda operator, *rest: names.add(operator.name) or run(operator, *rest))
    expected = generate(model, prompts(model), 2).logits
    used = names.copy()
    names.clear()
    monkeypatch.setattr(kachel._native, "warm_up_calls", lambda calls: calls())
    for name, rows in [("_FEW", (2,)), ("_MANY", ()), ("_EACH_OF_A_MATMUL", (1, 2))]:
        monkeypatch.setattr(kachel.nn._fused._rehearsal, name, rows)
    kachel.nn.warm_up(model)
    assert names >= used >= {"linear_qkv", "attention", "linear_add_norm", "linear_normalized", "moe"}
    assert torch.equal(generate(model, prompts(model), 2).logits[1], expected[1])


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="model is of type int"):
        kachel.nn.warm_up(3)
    with pytest.raises(ValueError, match=r"dtype is 'int4': use torch\.bfloat16"):
        kachel.nn.warm_up(torch.nn.ReLU(), dtype="int4")
