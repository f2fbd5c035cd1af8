"""What the package does for AMD's GPUs, as far as that shows without one."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import kachel
from reference import BF16, assert_rounded, integers, matmul

# A process keeps to one vendor, so each of these runs in its own.
ON_A_DLPACK_DEVICE = """
import ctypes, numpy as np, pytest, kachel
from kachel._native import Type, View

def view_on(device_type):
    array = np.zeros(4, np.float32)
    capsule = array.__dlpack__()
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int.from_address(tensor + 8).value = device_type  # it follows the address
    return View.from_dlpack(array, capsule, Type.fp32)

CUDA, ROCM = 2, 10
assert view_on(ROCM).device == 0
with pytest.raises(RuntimeError, match="no AMD GPU"):
    kachel._native.synchronize(0)
with pytest.raises(ValueError, match="NVIDIA's GPUs, and this process has used AMD's"):
    view_on(CUDA)
"""


def test_a_rocm_array_sends_the_process_to_the_hip_target():
    variables = os.environ | {"KACHEL_HIP_LIBRARY": "/missing/libamdhip64.so"}
    result = subprocess.run([sys.executable, "-c", ON_A_DLPACK_DEVICE], env=variables, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()


def test_matmul_takes_fnuz_on_gfx942_alone(monkeypatch):
    a = integers((16, 64)).astype(np.float32).astype(ml_dtypes.float8_e4m3fnuz)
    b = integers((24, 64), seed=1).astype(np.float32).astype(ml_dtypes.float8_e5m2fnuz).T
    monkeypatch.setenv("KACHEL_TARGET", "sim:gfx942")
    assert_rounded(kachel.matmul(a, b), matmul(a, b), BF16)
    monkeypatch.setenv("KACHEL_TARGET", "sim:gfx950")
    with pytest.raises(ValueError, match="gfx942"):
        kachel.matmul(a, b)
