"""Each way of installing gives a package that does the main job, in a fresh environment outside the checkout.

They install what is committed, and need PyPI.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USER = ROOT / "tests" / "package" / "main.py"
# With the same relative paths in both builds by pip, ccache compiles the library once, if scripts/test has set it up.
SHARED_OBJECT_FILES = {"SKBUILD_BUILD_DIR": "build", "CCACHE_BASEDIR": tempfile.gettempdir()}

pytestmark = pytest.mark.skipif(not os.environ.get("KACHEL_TEST_ALL"), reason="builds three times: set KACHEL_TEST_ALL")


def run(*command, folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "KACHEL_"))}
    environment = inherited | {"KACHEL_CACHE_DIR": str(folder / "cache")} | variables
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def build(kind, python, folder):
    checkout = folder / "checkout"
    run("git", "clone", ROOT, checkout, folder=folder)
    if kind == "wheel":
        run(checkout / "scripts" / "wheel", folder=folder)
    else:
        run(python, "-m", "pip", "install", "build", folder=folder)
        run(python, "-m", "build", "--sdist", checkout, folder=folder)
    (file,) = checkout.rename(folder / "moved").glob("dist/*.whl" if kind == "wheel" else "dist/*.tar.gz")
    return file


def assert_the_readme_runs(python, folder):
    """With a tiny model, and with this environment's PyTorch behind the new one's own packages."""
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)).bfloat16()
    for each in (model, tokenizer):
        each.save_pretrained(folder / "Qwen" / "Qwen3-8B")
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    (packages / "outer.pth").write_text("\n".join(each for each in sys.path if each.endswith("site-packages")))
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "The capital of France" in run(python, "-I", "-c", example, folder=folder, HF_HUB_OFFLINE="1")


def assert_compiles_with_nvrtc_from_pip(programs, folder):
    """With no nvcc on the path. A toolkit's NVRTC would be preferred, so the one that the package found is named."""
    found = run(programs / "python", "-c", "import kachel; print(*kachel._nvrtc.pip_folders())", folder=folder)
    (library,) = Path(found.strip()).glob("libnvrtc.so.*")
    problem = ["-m", "16", "-n", "256", "-k", "256", "--b", "int4", "--preshuffle", "--arch", "sm_90a"]
    variables = {"PATH": str(programs), "KACHEL_NVRTC": str(library)}
    run(programs / "kachel", "compile", *problem, "-o", "kernel.cubin", folder=folder, **variables)
    assert (folder / "kernel.cubin").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_install(tmp_path, way):
    programs = tmp_path / "environment" / "bin"
    python = programs / "python"
    run(sys.executable, "-m", "venv", programs.parent, folder=tmp_path)
    source = f"git+{ROOT.as_uri()}" if way == "git" else build(way, python, tmp_path)
    variables = {"PATH": str(programs)} if way == "wheel" else SHARED_OBJECT_FILES  # A wheel needs no compiler.
    run(python, "-m", "pip", "install", "--no-cache-dir", source, folder=tmp_path, **variables)

    package = Path(run(python, "-I", USER, folder=tmp_path).strip())
    assert package.is_relative_to(programs.parent)
    assert {"py.typed", "_native.pyi"} <= {file.name for file in package.iterdir()}
    assert (package / "_native.abi3.so").exists() or sys.version_info < (3, 12)
    if way == "wheel":
        assert "manylinux_2_28" in source.name or not shutil.which("micromamba")
        run(python, "-m", "pip", "install", f"{source}[nvrtc]", folder=tmp_path)
        assert_compiles_with_nvrtc_from_pip(programs, tmp_path)
    assert_the_readme_runs(python, tmp_path)
