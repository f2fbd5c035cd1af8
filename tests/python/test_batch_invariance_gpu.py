"""Batch invariance on the tensor cores themselves, whose arithmetic the simulator only approximates."""

import functools
import os
import random

import pytest

import kachel
from gpu import NEEDS_A_GPU, torch

pytestmark = NEEDS_A_GPU

EVERYTHING = bool(os.environ.get("KACHEL_TEST_ALL"))
INVARIANT = {"batch_invariant": True}
MOST_ROWS = 4200
# The first has segments of K, and ends inside a step. The second has so many rows that it needs none.
LAYERS = [(2176, 3408), (13056, 1024)] if EVERYTHING else [(2176, 3408)]
# For each: the format and the other arguments of pack, and then the activations' format and group size.
KINDS = {
    "bf16": ("bf16", {}, None, None),
    "int4": ("int4", {}, None, None),
    "int4 with fp16 scales and zeros": ("int4", {"scales": torch.float16, "zeros": True}, None, None),
    "int4 in act-order": ("int4", {"scales": torch.bfloat16, "group_index": True}, None, None),
    "int4 with the late way": ("int4", {"scales": torch.float32}, "fp16", None),
    "int4, gated": ("int4", {"gated": True}, None, None),
    "mxfp4": ("mxfp4", {}, None, None),
    "nvfp4": ("nvfp4", {}, None, None),
    "fp8": ("fp8", {}, None, None),
    "int8": ("int8", {}, "fp16", None),
    "sparse": ("bf16", {"sparse": True}, None, None),
    "fp8 by fp8": ("fp8", {}, "fp8", None),
    "fp8 by fp8 in blocks": ("fp8", {"group_size": (128, 128)}, "fp8", 128),
    "sparse fp8 by fp8": ("fp8", {"sparse": True}, "fp8", None),
    "int8 by int8": ("int8", {}, "int8", None),
    "int8 by int8 in groups": ("int8", {"group_size": 128}, "int8", 128),
    "int4 by fp8": ("int4", {}, "fp8", None),
    "int4 by int8": ("int4", {"activations": "int8"}, "int8", None),
    "mxfp4 by fp8": ("mxfp4", {}, "fp8", None),
}
PRODUCTS = {
    "bf16": (torch.bfloat16, torch.bfloat16, False),
    "fp8": (torch.float8_e4m3fn, torch.float8_e4m3fn, False),
    "fp8, fast": (torch.float8_e4m3fn, torch.float8_e4m3fn, True),
    "bf16 by fp8": (torch.bfloat16, torch.float8_e4m3fn, False),
    "tf32": (torch.float32, torch.float32, True),
    "fp32": (torch.float32, torch.float32, False),
}

randn = functools.partial(torch.randn, device="cuda")


def packed(kind, *shape):
    format, options, *_ = KINDS[kind]
    weight, options = randn(shape, dtype=torch.bfloat16), dict(options)
    if options.get("sparse"):
        weight.view(-1, 4)[:, 1:3] = 0
    if "scales" in options:
        groups = (*shape[:-1], -(-shape[-1] // 128))
        weight = torch.randint(16, shape, dtype=torch.uint8, device="cuda")
        options["scales"] = (randn(groups).abs() + 0.1).to(options["scales"])
        if "zeros" in options:
            options["zeros"] = torch.randint(16, groups, dtype=torch.uint8, device="cuda")
        if "group_index" in options:
            options["group_index"] = (torch.randperm(shape[-1], device="cuda") // 128).int()
    return kachel.pack(weight, format, **options)


def activations(kind, x):
    _, _, format, group_size = KINDS[kind]
    return x if format is None else x.half() if format == "fp16" else kachel.quantize(x, format, group_size)


def assert_invariant(compute):
    """`compute` takes the indices of some rows, and returns their results. Each batch has rows of its own."""
    draw = random.Random(0)
    sizes = [1, 9, 33, 100, 300, 1000]
    sizes += [round(MOST_ROWS ** draw.random()) for _ in range(30 if EVERYTHING else 0)]
    whole = compute(torch.arange(MOST_ROWS, device="cuda"))
    assert whole.isfinite().all()
    assert whole.count_nonzero() > whole.numel() // 3
    for m in sizes:
        rows = torch.randperm(MOST_ROWS, device="cuda")[:m]
        assert torch.equal(compute(rows).view(torch.uint8), whole[rows].view(torch.uint8)), f"M = {m}"


@pytest.mark.parametrize(("n", "k"), LAYERS)
@pytest.mark.parametrize("kind", KINDS)
def test_linear(kind, n, k):
    """A result of 16 bits hides most differences, but only it can take the buffered epilogue."""
    x, w, bias = randn(MOST_ROWS, k, dtype=torch.bfloat16), packed(kind, n, k), randn(n)
    activation = "swiglu" if w.gated else random.Random(kind).choice([None, "gelu", "gelu_tanh", "silu"])
    for dtype in ("fp32", "bf16"):
        call = functools.partial(kachel.linear, bias=bias, activation=activation, out_dtype=dtype, config=INVARIANT)
        assert_invariant(lambda rows, call=call: call(activations(kind, x[rows]), w))


@pytest.mark.parametrize("kind", ["bf16", "int4", "fp8 by fp8 in blocks"])
def test_grouped_linear(kind):
    experts, n, k = 8, 768, 2048
    x, w = randn(MOST_ROWS, k, dtype=torch.bfloat16), packed(kind, experts, n, k)
    chosen = torch.randint(experts, (MOST_ROWS,), device="cuda")

    def compute(rows):
        order = chosen[rows].argsort()
        offsets = torch.bincount(chosen[rows], minlength=experts).cumsum(0).int()
        y = kachel.grouped_linear(activations(kind, x[rows[order]]), w, offsets, out_dtype="fp32", config=INVARIANT)
        return y[order.argsort()]

    assert_invariant(compute)


@pytest.mark.parametrize("layout", ["rc", "cr"])
@pytest.mark.parametrize("kind", PRODUCTS)
def test_matmul(kind, layout):
    """With a column-major A, M also decides the alignment, and whether A is copied."""
    a_type, b_type, fast_math = PRODUCTS[kind]
    n, k = LAYERS[0]
    a, b = randn(MOST_ROWS, k), randn(n, k).T if layout[1] == "c" else randn(k, n)
    b = b.to(b_type)

    def compute(rows):
        some = (a[rows] if layout[0] == "r" else a[rows].T.contiguous().T).to(a_type)
        return kachel.matmul(some, b, out_dtype="fp32", fast_math=fast_math, config=INVARIANT)

    assert_invariant(compute)
