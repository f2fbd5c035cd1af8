"""A small layer of experts, and what float64 makes of it. Importing this skips a test where there is no PyTorch."""

import numpy as np

import formats
import kachel
import libraries
import reference
from formats import EXPERTS
from models import torch, values
from reference import BF16, FP32, integers

HIDDEN, INNER, SLOTS = 64, 96, 2
# The activation's result and the layer's are each rounded to bfloat16.
ALLOWED_ERROR = 2 * reference.ALLOWED_ERROR[BF16]


def swiglu(sums):
    """It rounds nothing itself, as ALLOWED_ERROR has no room for that."""
    gate, up = sums.to(torch.promote_types(sums.dtype, torch.float32)).chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


class Case:
    def __init__(self, tokens=7, seed=0):
        generator = np.random.default_rng(seed)
        self.w1 = formats.make("int4", (EXPERTS, 2 * INNER, HIDDEN), group_size=32, gated=True, seed=seed)
        self.w2 = formats.make("int4", (EXPERTS, HIDDEN, INNER), group_size=32, seed=seed + 1)
        self.bias1, self.bias2 = integers((EXPERTS, 2 * INNER), seed=seed), 16 * integers((EXPERTS, HIDDEN), seed=seed)
        self.x = integers((tokens, HIDDEN), seed=seed) / BF16.type(64)
        self.ids = generator.integers(0, EXPERTS, (tokens, SLOTS))
        self.weights = (generator.integers(1, 9, (tokens, SLOTS)) / 8).astype(FP32)

    def layer(self, library=None, own_gate=False):
        library = library or libraries.load("torch-cpu")
        arguments = self.w1.pack(library), self.w2.pack(library), library.make(self.bias1), library.make(self.bias2)
        return kachel.nn.Experts(*arguments, activation=swiglu if own_gate else "swiglu")

    def inputs(self, library=None):
        return [(library or libraries.load("torch-cpu")).make(each) for each in (self.x, self.ids, self.weights)]

    def expected(self, *leaves):
        """Takes x, the router's weights and the biases as float64 tensors, if they are to get gradients."""
        arrays = (self.x, self.weights, self.bias1, self.bias2)
        x, weights, bias1, bias2 = leaves or (torch.tensor(each.astype(float)) for each in arrays)
        result = torch.zeros_like(x)
        for (token, slot), e in np.ndenumerate(self.ids):
            if 0 <= e < EXPERTS:
                hidden = swiglu(torch.tensor(self.w1.values[e]) @ x[token] + bias1[e])
                result[token] += weights[token, slot] * (torch.tensor(self.w2.values[e]) @ hidden + bias2[e])
        return result

    def assert_close(self, result):
        expected = values(self.expected())
        assert result.shape == expected.shape
        assert (
            np.linalg.norm(values(result) - expected, axis=1) <= ALLOWED_ERROR * np.linalg.norm(expected, axis=1)
        ).all()
