"""Small PyTorch models whose sums are exact. Importing this skips a test where there is no PyTorch."""

import numpy as np
import pytest

import formats
import kachel
import libraries
import reference
from reference import BIAS, K, N, assert_rounded, integers

torch = pytest.importorskip("torch")

X = integers((2, 3, K))


def layer_of(library, kind="int4", seed=0, **options):
    """And its values."""
    weight = formats.of_kind(kind, seed=seed)
    return kachel.nn.Linear(weight.pack(library), library.make(BIAS), **options), weight.values


def assert_computes(library, layer, weight):
    assert_rounded(library.read(layer(library.make(X)).detach()), reference.linear(X, weight, BIAS))


def packed_names(model):
    return [name for name, module in model.named_modules(remove_duplicate=False) if type(module) is kachel.nn.Linear]


def tensor(array, device="cpu"):
    return libraries.load("torch-cpu").make(array).to(device)


def values(result):
    return result.detach().double().cpu().numpy()


def dense(n=N, k=K, seed=0, bias=True):
    layer = torch.nn.Linear(k, n, bias=bias, dtype=torch.bfloat16)
    for parameter in layer.parameters():
        parameter.data = tensor(integers(tuple(parameter.shape), seed=seed))
    return layer


class Model(torch.nn.Module):
    """As small a language model as has what converting and loading must mind."""

    def __init__(self, seed=0):
        super().__init__()
        self.embedding = torch.nn.Embedding(10, K, dtype=torch.bfloat16)
        self.embedding.weight.data = tensor(integers((10, K), seed=seed + 9))
        block = {"proj": dense(seed=seed), "back": dense(K, N, seed + 1, bias=False)}
        self.layers = torch.nn.ModuleList([torch.nn.ModuleDict(block)])
        self.head = dense(10, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("factor", torch.full((), 0.5 + seed, dtype=torch.bfloat16))

    def forward(self, tokens):
        block = self.layers[0]
        return self.head(block.back(block.proj(self.embedding(tokens)).clamp(-2, 2)).sign()) * self.factor


def assert_same_output(model, other):
    device = model.embedding.weight.device
    with torch.no_grad():
        result, expected = model(torch.arange(6, device=device)), other(torch.arange(6, device=other.factor.device))
    assert expected.unique().numel() > 10
    np.testing.assert_array_equal(values(result), values(expected), strict=True)
