"""The package as a whole: what it imports and exports, threads, and the end of the process."""

import ast
import re
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kachel
import reference
from reference import BF16, WEIGHT, K, N, assert_rounded, integers


def run_python(code):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    return finished


def test_public_names():
    public = {name for name in dir(kachel) if not name.startswith("_")}
    operators = {"add_rms_norm_quantize", "layer_norm", "reduce", "rms_norm", "softmax", "topk_softmax", "transpose"}
    operators |= {"ck_shuffle", "ck_unshuffle", "elementwise", "permute"}
    operators |= {"conv", "conv_backward_input", "conv_backward_weight", "einsum", "im2col", "pool", "topk"}
    operators |= {"append_kv", "attention", "attention_backward", "merge_attention", "moe", "moe_sort", "rope"}
    weights = {"PackedWeight", "Quantized", "concat", "load", "pack", "quantize", "save", "stack", "warm_up"}
    operators |= {"CompileError", "Finding", "Kernel", "kernel"}
    products = {"grouped_linear", "grouped_matmul", "linear", "matmul"}
    products |= {"Normalized", "linear_add_norm", "linear_qkv"}
    assert public - {"integrations", "nn"} == operators | weights | products == set(kachel.__all__) - {"__version__"}
    assert re.fullmatch(r"\d+\.\d+\.\d+", kachel.__version__)


def test_type_information_is_shipped():
    assert {"py.typed", "_native.pyi"} <= {path.name for path in Path(kachel.__file__).parent.iterdir()}


def test_the_extensions_stub_is_up_to_date(tmp_path):
    """If it is not, build the CMake target kachel_stub."""
    stubgen = pytest.importorskip("nanobind.stubgen")
    stubgen.main(["--quiet", "--module", "kachel._native", "--output-file", str(tmp_path / "new.pyi")])
    kept, new = (path.read_text() for path in (Path(kachel.__file__).with_name("_native.pyi"), tmp_path / "new.pyi"))
    assert ast.dump(ast.parse(kept)) == ast.dump(ast.parse(new))


def test_import_loads_no_framework():
    modules = run_python("import sys, kachel; print(*sys.modules)").stdout.split()
    assert "kachel" in modules
    assert not {"torch", "cupy", "jax", "ml_dtypes", "regex", "safetensors", "tqdm"} & set(modules)


def test_numpy_alone_is_enough():
    finished = run_python(f"""
        import sys
        sys.modules.update(ml_dtypes=None, torch=None)
        import numpy as np, kachel
        x, w = np.ones((5, {K}), np.float16), kachel.pack(np.ones(({N}, {K}), np.float16), "fp16")
        print(kachel.linear(x, w)[0, 0])
        try:
            kachel.linear(x, w, out_dtype="bf16")
        except RuntimeError as error:
            print(error)
    """)
    result, message = finished.stdout.splitlines()
    assert float(result) == K
    assert "pip install ml_dtypes" in message


def test_a_weight_may_outlive_the_interpreter():
    finished = run_python(f"""
        import ctypes, numpy as np, kachel
        kept = kachel.pack(np.ones(({N}, {K}), np.float16), "fp16")
        leaked = kept.to("cpu")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))
    """)
    assert finished.stderr == ""


def test_nvrtc_is_looked_for_in_pip_packages(tmp_path):
    for library in ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12", "cublas/lib/libcublas.so.12"):
        file = tmp_path / "nvidia" / library
        file.parent.mkdir(parents=True)
        file.touch()
    finished = run_python(f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from kachel import _nvrtc
        print(*_nvrtc.pip_folders(), sep="\\n")
    """)
    found = [Path(line) for line in finished.stdout.splitlines() if line.startswith(str(tmp_path))]
    assert found == [tmp_path / "nvidia/cu13/lib", tmp_path / "nvidia/cuda_nvrtc/lib"]


def test_threads_share_a_weight_and_drop_their_own(library):
    shared = kachel.pack(library.make(WEIGHT), "bf16")

    def work(seed):
        x, weight = integers((6, K), seed=seed), integers((N, K), seed=seed)
        for w, values in ((shared, WEIGHT), (kachel.pack(library.make(weight), "bf16"), weight)):
            assert_rounded(library.read(kachel.linear(library.make(x), w)), reference.linear(x, values))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))


def test_linear_releases_the_gil():
    x, w, out = integers((6, K)), kachel.pack(WEIGHT, "bf16"), np.empty((6, N), BF16)
    kachel.linear(x, w, out=out)
    start, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: (start.wait(), ran.set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the other thread now runs only if this one lets go
    try:
        other.start()
        start.set()
        assert any(kachel.linear(x, w, out=out) is out and ran.is_set() for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()
