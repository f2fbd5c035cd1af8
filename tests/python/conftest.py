import os

import pytest

import libraries

# JAX would take three quarters of the GPU's memory at its first use.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("KACHEL_CHECK", "1")

WRITABLE = ["numpy-cpu", "torch-cpu", "torch-cuda", "cupy-cuda"]
EVERY = [*WRITABLE, "jax-cpu", "jax-cuda"]


def _cases(names):
    return [pytest.param(name, marks=[pytest.mark.gpu] if name.endswith("cuda") else []) for name in names]


@pytest.fixture(params=_cases(EVERY))
def library(request):
    """Each framework on each device that this machine has."""
    return libraries.load(request.param)


@pytest.fixture(params=_cases(WRITABLE))
def writable_library(request):
    """The frameworks whose arrays can be views, and can be written."""
    return libraries.load(request.param)


@pytest.fixture(params=_cases(["torch-cpu", "torch-cuda"]))
def torch_library(request):
    return libraries.load(request.param)


@pytest.fixture(params=_cases(["jax-cpu", "jax-cuda"]))
def jax_library(request):
    return libraries.load(request.param)
