"""The gradient of x through a packed weight."""

import os

import numpy as np
import pytest

import formats
import kachel
import reference
from models import torch, values
from reference import BF16, FP16, assert_rounded, integers

from kachel._frameworks import _torch_gradient  # isort: skip

SHAPE = (44, 328)  # Neither side is whole slabs or slices.
USUAL = ["int4 in act-order", "gated"]
OTHERS = {
    "int4 in groups of 16": {"format": "int4", "group_size": 16, "zeros": True},
    "int4 by rows, with zeros": {"format": "int4", "group_size": -1, "zeros": True},
    "int8 in groups": {"format": "int8", "group_size": 32},
    "sparse fp8": {"format": "fp8", "sparse": True},
}
KINDS = formats.KINDS | OTHERS


@pytest.fixture
def _narrow_slabs(monkeypatch):
    monkeypatch.setattr(_torch_gradient, "_MOST_SLAB_BYTES", 1)


def gradient_of_x(library, layer, factors):
    x = library.make(np.zeros((*factors.shape[:-1], layer.in_features), factors.dtype)).requires_grad_()
    layer(x).backward(library.make(factors))
    return library.read(x.grad)


@pytest.mark.usefixtures("_narrow_slabs")
@pytest.mark.parametrize("kind", KINDS if os.environ.get("KACHEL_TEST_ALL") else USUAL)
def test_small_integers_are_exact(torch_library, kind):
    weight, factors = formats.make(shape=SHAPE, **KINDS[kind]), integers((2, 3, SHAPE[0]))
    layer = kachel.nn.Linear(weight.pack(torch_library))
    assert_rounded(gradient_of_x(torch_library, layer, factors), reference.matmul(factors, weight.values))


@pytest.mark.parametrize("dtype", [BF16, FP16] if os.environ.get("KACHEL_TEST_ALL") else [BF16])
def test_each_value_of_the_weight_is_rounded_once(torch_library, dtype):
    floats = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    w = kachel.pack(torch_library.make(floats), "int4")
    found = gradient_of_x(torch_library, kachel.nn.Linear(w), np.eye(SHAPE[0], dtype=dtype))
    np.testing.assert_array_equal(found, torch_library.read(w.unpack()).astype(dtype))


@pytest.mark.parametrize(("rows", "shape"), [(0, SHAPE), (3, (0, 64)), (3, (16, 0))])
def test_empty_sides(torch_library, rows, shape):
    layer = kachel.nn.Linear(formats.make("int4", shape).pack(torch_library))
    found = gradient_of_x(torch_library, layer, integers((rows, shape[0])))
    np.testing.assert_array_equal(found, np.zeros((rows, shape[1]), BF16), strict=True)


def test_a_second_derivative(torch_library):
    weight = formats.make("int4", SHAPE)
    x = torch_library.make(integers((6, SHAPE[1]))).requires_grad_()
    factors = torch_library.make(integers((6, SHAPE[0]))).requires_grad_()
    (first,) = torch.autograd.grad(kachel.nn.Linear(weight.pack(torch_library))(x), x, factors, create_graph=True)
    first.backward(x.detach())
    assert_rounded(torch_library.read(factors.grad), reference.linear(torch_library.read(x.detach()), weight.values))


def test_a_second_derivative_refuses_a_weight_that_has_changed(torch_library):
    layer = kachel.nn.Linear(formats.make("int4", SHAPE).pack(torch_library))
    x, factors = (torch_library.make(integers((6, side))).requires_grad_() for side in SHAPE[::-1])
    (first,) = torch.autograd.grad(layer(x), x, factors, create_graph=True)
    layer.load_state_dict(layer.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.backward(x.detach())


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (28672, 4096), (4096, 14336), (1024, 4096), (128256, 4096)])
def test_a_slab_is_a_bounded_part_of_the_weight(n, k):
    assert 2 * n * _torch_gradient._slab_width(n, k) <= min(n * k, 64 << 20)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_large_layer_needs_no_copy_of_its_weight():
    layer = kachel.nn.Linear(kachel.pack(torch.randn(14336, 4096, device="cuda"), "int4", symmetric=False))
    x = torch.zeros(300, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    y = layer(x)
    factors, before = torch.randn_like(y), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    y.backward(factors)
    assert torch.cuda.max_memory_allocated() - before < 0.75 * 2 * 14336 * 4096
    expected = factors.double() @ layer.weight.unpack().double()
    assert reference.relative_error(values(x.grad), values(expected)) < reference.ALLOWED_ERROR[BF16]
