"""moe against float64, row by row. The contract suite has what holds for all operators."""

import dataclasses
import os
import random

import numpy as np
import pytest

import formats
import kachel
import libraries
from reference import BF16, FP16, FP32, GATES, INT32, integers

ALL = bool(os.environ.get("KACHEL_TEST_ALL"))
SEED = int(os.environ.get("KACHEL_TEST_SEED", "0"))
TARGETS = ["sim:sm90", "sim:sm80", "sim:gfx942", "sim:gfx950", "sim:gfx1201"]
KINDS = [kind for kind in formats.KINDS if kind != "gated"]
X_FORMATS = {
    "int4 for int8": "int8",
    "int8": "int8",
    "int4": "fp8",
    "fp8": "fp8",
    "fp8 in blocks": "fp8",
    "mxfp4": "fp8",
}
NUMPY = libraries.load("numpy-cpu")
# One token is not sorted, and over 64 ids always are.
UNSORTED, SORTED = 1, 35


@dataclasses.dataclass
class Layer:
    kind: str = "int4"
    experts: int = 4
    width: int = 256
    hidden: int = 64
    activation: str = "relu"
    biased: bool = False
    library: object = NUMPY

    def __post_init__(self):
        gated = self.activation in GATES
        shape = (self.experts, self.hidden * (2 if gated else 1), self.width)
        self.first = formats.make(shape=shape, gated=gated, **formats.KINDS[self.kind])
        self.second = formats.of_kind(self.kind, (self.experts, self.width, self.hidden), seed=1)
        self.biases = [integers(w.values.shape[:2]) * self.biased for w in (self.first, self.second)]
        self.packed = self.first.pack(self.library), self.second.pack(self.library)

    def expected(self, x, ids, weights):
        result = np.zeros((len(x), self.width))
        for (token, slot), expert in np.ndenumerate(ids):
            if 0 <= expert < self.experts:
                sums = self.first.values[expert] @ x[token].astype(np.float64) + self.biases[0][expert].astype(float)
                gate = GATES.get(self.activation)
                hidden = (gate(*np.split(sums, 2)) if gate else np.maximum(sums, 0)).astype(BF16).astype(float)
                row = self.second.values[expert] @ hidden + self.biases[1][expert].astype(float)
                result[token] += float(weights[token, slot]) * row
        return result

    def run(self, x, ids, weights, **options):
        make = self.library.make
        if self.biased:
            options |= {"bias1": make(self.biases[0]), "bias2": make(self.biases[1])}
        x = x if isinstance(x, kachel.Quantized) else make(x)
        result = kachel.moe(x, *self.packed, make(ids), make(weights), activation=self.activation, **options)
        return self.library.read(result)

    def check(self, tokens, slots=2, x_format=None, group_size=-1, ids=None, **options):
        x = values = integers((tokens, self.width), seed=tokens) / BF16.type(16)
        if x_format:
            codes, scales, values = formats.quantized(x_format, x.shape, group_size, seed=tokens)
            x = kachel.Quantized(self.library.make(codes), self.library.make(scales / 16), x_format, group_size)
            values = values / 16
        drawn, weights = routing(tokens, slots, self.experts)
        ids = drawn if ids is None else ids
        result = self.run(x, ids, weights, **options)
        # The first sums are exact, so with relu only the rounding of the results remains.
        is_exact = result.dtype == FP32 and self.activation == "relu" and x_format != "fp8"
        assert_rows(result, self.expected(values, ids, weights), 1e-5 if is_exact else 6e-3)


def routing(tokens, slots, experts):
    """Some tokens name an expert twice."""
    generator = np.random.default_rng(tokens)
    return generator.integers(0, experts, (tokens, slots)).astype(INT32), generator.random((tokens, slots), FP32)


def assert_rows(result, expected, allowed):
    assert result.shape == expected.shape
    errors = np.linalg.norm(result.astype(np.float64) - expected, axis=-1)
    assert (errors <= allowed * np.linalg.norm(expected, axis=-1)).all(), errors / np.linalg.norm(expected, axis=-1)


def test_every_small_number_of_tokens(library):
    layer = Layer(activation="swiglu", biased=True, library=library)
    for tokens in [0, 1, 2, 3, 4, 5, SORTED]:
        layer.check(tokens)


def some(cases, count):
    return cases if ALL else random.Random(SEED).sample(cases, count)


def cases_of(kind):
    """Gives x's format and group size, and the activation."""
    own = random.Random(kind)
    cases = [(kind, None, -1, "relu"), (kind, None, -1, own.choice(list(GATES)))]
    if kind in X_FORMATS:
        cases += [(kind, X_FORMATS[kind], size, own.choice(["relu", *GATES])) for size in (-1, 128)]
    return cases


CASES = [case for kind in KINDS for case in cases_of(kind)]


def check_case(case, library):
    kind, x_format, group_size, activation = case
    layer = Layer(kind, activation=activation, biased=group_size > 0, library=library)
    for tokens in (UNSORTED, SORTED):
        layer.check(tokens, x_format=x_format, group_size=group_size, out_dtype="fp32")


@pytest.mark.parametrize(("target", "case"), some([(target, case) for target in TARGETS for case in CASES], 2), ids=str)
def test_formats_on_the_simulators(monkeypatch, target, case):
    monkeypatch.setenv("KACHEL_TARGET", target)
    check_case(case, NUMPY)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_formats_on_the_gpu(case):
    check_case(case, libraries.load("torch-cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "tokens", "slots"), [(8, 1500, 2), (600, 700, 8), (32, 300, 4)])
def test_many_tokens_on_the_gpu(experts, tokens, slots):
    layer = Layer(experts=experts, activation="swiglu", biased=True, library=libraries.load("torch-cuda"))
    layer.check(tokens, slots)
    layer.check(tokens, slots, ids=np.minimum(routing(tokens, slots, 8 * experts)[0], experts - 1))


@pytest.mark.parametrize("gate", GATES)
def test_linear_has_each_gate(gate):
    weight, x = formats.of_kind("gated"), integers((5, 256)) / BF16.type(16)
    sums = np.split(x.astype(np.float64) @ weight.values.T, 2, axis=-1)
    assert all(part.min() < -7 and part.max() > 7 for part in sums)
    result = kachel.linear(x, weight.pack(), activation=gate, out_dtype="fp32")
    np.testing.assert_allclose(result, GATES[gate](*sums), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("tokens", [UNSORTED, SORTED])
def test_an_id_out_of_range_adds_nothing(library, tokens):
    layer = Layer(activation="swiglu", biased=True, library=library)
    x, (ids, weights) = integers((tokens, 256)), routing(tokens, 2, 4)
    alone = layer.run(x, ids[:, :1], weights[:, :1])
    ids[:, 1], weights[:, 1] = np.resize([4, -1, 129, 2**31 - 1, -(2**31)], tokens), np.nan
    np.testing.assert_array_equal(layer.run(x, ids, weights), alone)
    assert alone.any()
    assert not layer.run(np.full_like(x, np.nan), ids[:, 1:], weights[:, 1:]).any()


def test_a_router_row_of_nan_spoils_only_its_token(library):
    layer, logits = Layer(activation="swiglu", biased=True, library=library), integers((3, 4), FP32)
    logits[1] = np.nan
    weights, ids = map(library.read, kachel.topk_softmax(library.make(logits), 2))
    x = integers((3, 256))
    assert_rows(layer.run(x, ids, weights)[::2], layer.expected(x, ids, weights)[::2], 6e-3)


@pytest.mark.skipif(not ALL, reason="it compiles a dozen kernels")
def test_warm_up_covers_every_number_of_tokens():
    layer = Layer(activation="swiglu", biased=True)
    calls = [(integers((tokens, 256)), *layer.packed, *routing(tokens, 2, 4)) for tokens in (1, 7, 90, 3000)]
    assert len({kachel.warm_up(kachel.moe, *call) for call in calls}) == 1


@pytest.mark.gpu
def test_a_batch_invariant_token_has_the_same_bits_among_any_others():
    layer = Layer(experts=8, width=2048, activation="swiglu", library=libraries.load("torch-cuda"))
    x, (ids, weights) = np.random.default_rng(0).standard_normal((700, 2048)).astype(BF16), routing(700, 2, 8)
    whole, *parts = (layer.run(x[:m], ids[:m], weights[:m], config={"batch_invariant": True}) for m in (700, 1, 3, 50))
    for part in parts:
        np.testing.assert_array_equal(part, whole[: len(part)])


@pytest.mark.gpu
def test_weights_past_2_to_31_elements():
    torch = libraries.load("torch-cuda").torch
    plain = torch.zeros(130, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    plain[-1] = torch.eye(4096) * 7
    w = kachel.pack(plain, "int4")
    for tokens in (UNSORTED, 2 * SORTED):
        x, ids = torch.randint(0, 5, (tokens, 4096)).to(plain), torch.full((tokens, 1), 129).int().cuda()
        assert torch.equal(kachel.moe(x, w, w, ids, torch.ones_like(ids).float(), activation=None), 49 * x)


def test_bad_calls_name_their_argument():
    layer = Layer()
    x, (w1, w2), (ids, weights) = integers((3, 256)), layer.packed, routing(3, 2, 4)
    good = {"x": x, "w1": w1, "w2": w2, "ids": ids, "weights": weights, "activation": "relu"}
    for change, message in [
        ({"activation": "swiglu"}, "no gated weight"),
        ({"w1": formats.make("int4").pack()}, "w1 has shape .* no experts"),
        ({"w2": w1}, r"w2 has shape .* \(4, N, 64\)"),
        ({"ids": ids[:2]}, r"ids has shape \(2, 2\)"),
        ({"ids": ids.astype(np.int64)}, "ids .*int64"),
        ({"weights": weights[:, :1]}, r"weights has shape \(3, 1\)"),
        ({"bias2": integers(64)}, "bias2 has shape"),
        ({"x": x.astype(FP16), "w2": formats.make("bf16", w2.shape).pack()}, "format bf16"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            kachel.moe(**good | change)


@pytest.mark.parametrize("x_format", [None, "fp8"] if ALL else [[None, "fp8"][SEED % 2]])
def test_each_expert_has_its_own_order_of_columns(library, x_format):
    layer = Layer(library=library)
    experts = [formats.make("int4", (64, 256), act_order=True, seed=seed) for seed in range(4)]
    layer.first = dataclasses.replace(layer.first, values=np.stack([each.values for each in experts]))
    layer.packed = kachel.stack([each.pack(library) for each in experts]), layer.packed[1]
    layer.check(3, x_format=x_format, ids=np.array([[3, 0], [-1, 2], [3, 4]], INT32))
