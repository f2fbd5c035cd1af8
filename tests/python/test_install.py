"""Each way of installing gives a package that does the main job, in a fresh environment outside the checkout.

They install what is committed, and need PyPI.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USER = ROOT / "tests" / "package" / "main.py"
# With the same relative paths in every build, ccache compiles the library only once, where scripts/test has set it up.
SHARED_OBJECT_FILES = {"SKBUILD_BUILD_DIR": "build", "CCACHE_BASEDIR": tempfile.gettempdir()}

pytestmark = pytest.mark.skipif(not os.environ.get("KACHEL_TEST_ALL"), reason="builds three times: set KACHEL_TEST_ALL")


def run(*command, folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "KACHEL_"))}
    environment = inherited | SHARED_OBJECT_FILES | {"KACHEL_CACHE_DIR": str(folder / "cache")} | variables
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def build(kind, python, folder):
    run("git", "clone", ROOT, folder / "checkout", folder=folder)
    run(python, "-m", "pip", "install", "build", folder=folder)
    run(python, "-m", "build", f"--{kind}", "--outdir", folder / "dist", folder / "checkout", folder=folder)
    (folder / "checkout").rename(folder / "moved")
    (file,) = (folder / "dist").iterdir()
    return file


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
    run(python, "-m", "pip", "install", "--no-cache-dir", source, folder=tmp_path)

    package = Path(run(python, "-I", USER, folder=tmp_path).strip())
    assert package.is_relative_to(programs.parent)
    assert {"py.typed", "_native.pyi", f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"} <= {
        file.name for file in package.iterdir()
    }
    if way == "wheel":
        run(python, "-m", "pip", "install", f"{source}[nvrtc]", folder=tmp_path)
        assert_compiles_with_nvrtc_from_pip(programs, tmp_path)
