"""What the tests of attention share: their kernels, their targets and their checks.

Each kernel costs a simulator a run of the compiler. So in the usual run the tests share a few, on one simulator each,
and the seed samples the others. A GPU and KACHEL_TEST_ALL take everything.
"""

import os
import random

import pytest
import torch

import attention_reference as reference
import kachel
from attention_cases import Case, arguments_of, assert_only_elements_written, placed, poisoned

EVERYTHING = os.environ.get("KACHEL_TEST_ALL") == "1"
SEED = int(os.environ.get("KACHEL_TEST_SEED") or 0)
SIMULATORS = ["sim:sm90", "sim:sm80", "sim:gfx942", "sim:gfx950", "sim:gfx1201"]
LARGEST_INDEX = 2**31 - 1

PLAIN = Case()
BIASED = Case(bias=torch.bfloat16)
PACKED = Case(dtype=torch.float16, d=40, packed=True, causal=True, heads=2, kv_heads=2)
PAGED = Case(packed=True, cache="paged", causal=True, window=(40, None), heads=4, kv_heads=2)
FP8_CACHE = Case(cache="plain", fp8="heads", heads=4, kv_heads=2, q_lengths=(1, 1))
SHARED = [PLAIN, BIASED, PACKED, PAGED, FP8_CACHE]


@pytest.fixture
def device(request, monkeypatch):
    if request.param != "cuda":
        monkeypatch.setenv("KACHEL_TARGET", request.param)
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return "cuda"


def targets(simulators, *values):
    return [pytest.param(each, *values) for each in simulators] + [pytest.param("cuda", *values, marks=pytest.mark.gpu)]


def on_kernels_of(shared):
    """The test runs on the GPU, and on the simulator that has the turn for those kernels."""
    turn = SIMULATORS[(SEED + SHARED.index(shared)) % len(SIMULATORS)]
    return pytest.mark.parametrize("device", targets(SIMULATORS if EVERYTHING else [turn]), indirect=True)


def sampled(name, values):
    """In the usual run each simulator takes one of the values."""
    chosen = dict(zip(random.Random(SEED).sample(values, len(SIMULATORS)), SIMULATORS, strict=True))
    simulators = {each: SIMULATORS if EVERYTHING else [chosen[each]] if each in chosen else [] for each in values}
    cases = [case for each in values for case in targets(simulators[each], each)]
    return pytest.mark.parametrize(("device", name), cases, indirect=["device"])


beyond_the_usual = pytest.mark.parametrize("device", targets(SIMULATORS if EVERYTHING else []), indirect=True)
on_the_gpu = pytest.mark.parametrize("device", targets([]), indirect=True)


def check(arguments, *, lse=True, layout=None, rows=True, only=None, counts=False):
    """Runs the call and checks it. With a layout, the result goes into such an array of the caller's."""
    expected = reference.expect(**arguments, only=only)
    q = arguments["q"]
    given = layout and placed(poisoned(expected.out.shape, q.dtype, q.device), layout, random.Random(SEED))
    results = kachel.attention(**arguments, return_lse=lse, out=given)
    out = results[0] if lse else results
    assert out.dtype == q.dtype
    assert given is None or out is given
    allowed = 2 * reference.last_place(expected.out, q.dtype) if counts else None
    reference.assert_rows(out, expected, rows, allowed)
    if lse:
        reference.assert_lse(results[1], expected, rows, is_capped=bool(arguments.get("softcap")))
    kept = out.clone()
    if given is not None:
        assert_only_elements_written(given)
    return kept


def check_case(case, device):
    """Random values hide one key too many in a long row. So a second call, with equal scores, counts the keys."""
    try:
        check(arguments_of(case, device), lse=case.lse, layout=case.layout if case.seed % 2 else None)
        if case.bias in (None, torch.bool) and not (case.alibi or case.sinks or case.dropout):
            check(arguments_of(case, device, flat=True), lse=case.lse, layout=case.layout, counts=True)
    except Exception as error:
        error.add_note(repr(case))
        raise
