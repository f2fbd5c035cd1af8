"""Starts a real vLLM, whose Python is KACHEL_TEST_VLLM_PYTHON, with this Kachel as its plug-in."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

import pytest

import kachel
from models import torch

PYTHON = os.environ.get("KACHEL_TEST_VLLM_PYTHON")
needs_vllm = pytest.mark.skipif(not PYTHON, reason="needs vLLM: run scripts/test --all")

# Without these, vLLM asks the network for its own address, and sends statistics.
_LOCAL = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def _install_in(folder):
    """Only Kachel may come from this environment, since vLLM's has other versions of the rest."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    (metadata := folder / "kachel-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: kachel\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{a} = {b}\n" for a, b in points.items()))
    (folder / "kachel").symlink_to(Path(kachel.__file__).parent)
    return folder


def run(jobs, folder, setting="1", **variables):
    """Gives each job's result, by its name. vllm_runs.py has the form of both."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    own = {"PYTHONPATH": str(_install_in(folder / "site")), "VLLM_KACHEL": setting, "VLLM_CACHE_ROOT": str(folder)}
    own["VLLM_TARGET_DEVICE"] = "cpu"
    own["VLLM_CPU_CI_ENV"] = "1"  # A compiled model is then traced as usual, but not handed to a C++ compiler.
    command = [PYTHON, Path(__file__).with_name("vllm_runs.py"), folder / "jobs.json", folder / "results.json"]
    with (folder / "log").open("w") as log:
        finished = subprocess.run(
            command, env=os.environ | _LOCAL | own | variables, stdout=log, stderr=log, check=False
        )
    assert finished.returncode == 0, (folder / "log").read_text()[-4000:]
    return json.loads((folder / "results.json").read_text())


@torch.no_grad()
def assert_greedy(model, prompt, steps, allowed):
    """Each token is the model's first choice, or within `allowed` of it, and has its log-probability to that."""
    tokens, logprobs = map(torch.tensor, zip(*steps, strict=True))
    logits = model(torch.cat([torch.tensor(prompt), tokens[:-1]])[None]).logits[0, len(prompt) - 1 :]
    expected = logits.float().log_softmax(-1)
    of_tokens = expected.gather(1, tokens[:, None])[:, 0]
    torch.testing.assert_close(of_tokens, expected.amax(-1), rtol=0, atol=allowed)
    torch.testing.assert_close(logprobs, of_tokens, rtol=0, atol=allowed)
