"""Attention's gradients and its dropout."""

import random

import numpy as np
import pytest

import kachel

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

import attention_checks  # noqa: E402
from attention_cases import Case, arguments_of, bits_of, draw_mix, draw_sizes, placed  # noqa: E402
from attention_checks import BIASED, EVERYTHING, PLAIN, SEED, check, on_kernels_of, on_the_gpu, sampled  # noqa: E402
from attention_gradient_reference import assert_gradients  # noqa: E402
from attention_reference import dropout_words  # noqa: E402

device = attention_checks.device

DROPPING = Case(dropout=0.25)


def upstream(like, seed=0):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like)


def check_gradients(arguments, layout="dense", with_dlse=False):
    check(arguments)
    y, lse = kachel.attention(**arguments, return_lse=True)
    given = [upstream(y), y, lse, *([upstream(lse, 1)] if with_dlse else [])]
    dy, y, lse, *dlse = (placed(each, layout, random.Random(0)) for each in given)
    options = {name: each for name, each in arguments.items() if name not in "qkv"}
    has_floats = "bias" in options and options["bias"].is_floating_point()
    options |= {"dlse": dlse[0] if dlse else None, "bias_gradient": has_floats}
    results = kachel.attention_backward(dy, *(arguments[name] for name in "qkv"), y, lse, **options)
    found = {name[1:]: each for name, each in results._asdict().items() if each is not None}
    assert set(found) == {*"qkv", *(["bias"] if has_floats else []), *({"sinks"} & set(arguments))}
    assert_gradients(found, arguments, y, dy, *dlse)
    return found


def check_case(case, device):
    try:
        return check_gradients(arguments_of(case, device), case.layout, with_dlse=case.seed % 3 == 1)
    except Exception as error:
        error.add_note(repr(case))
        raise


def through_autograd(arguments, attend=kachel.attention):
    names = [name for name in ("q", "k", "v", "bias", "sinks") if name in arguments]
    leaves = {name: arguments[name].detach().requires_grad_() for name in names}
    y = attend(**arguments | leaves)
    return y, dict(zip(names, torch.autograd.grad(y, list(leaves.values()), upstream(y)), strict=True))


def checkpointed(q, **others):
    """PyTorch restores the generator of a device only if a positional argument lies there."""
    return checkpoint(kachel.attention, q, use_reentrant=False, **others)


def assert_same_bits(first, second):
    for name in first:
        assert torch.equal(bits_of(first[name]), bits_of(second[name])), name


@sampled("mix", list(range(24)))
def test_random_mixes_agree_with_autograd_in_fp64(device, mix):
    draw = random.Random(f"gradients {SEED} {mix}")
    case = draw_mix(draw)
    if case.cache == "paged":
        case = case.but(cache="plain", packed=False)
    for _ in range(6 if device == "cuda" else 3 if EVERYTHING else 1):
        check_case(draw_sizes(case, draw, 1200 if device == "cuda" else 200), device)


@on_kernels_of(PLAIN)
@pytest.mark.parametrize(
    "changes",
    [
        {"packed": True, "q_lengths": (0, 130, 5, 0, 20), "k_lengths": (9, 140, 0, 0, 3), "causal": True},
        {"q_lengths": (150,), "k_lengths": (20,), "causal": True, "sinks": True},
        {"q_lengths": (260,), "k_lengths": (260,), "causal": True, "heads": 6, "kv_heads": 2},
        {"q_lengths": (70, 70), "k_lengths": (0, 200), "cache": "plain", "window": (20, 3)},
        {"q_lengths": (0,), "k_lengths": (9,), "sinks": True},
        {"q_lengths": (9,), "k_lengths": (0,), "sinks": True},
    ],
    ids=["empty sequences", "rows without keys", "groups", "unused slots", "no queries", "no keys"],
)
def test_edges(device, changes):
    check_case(PLAIN.but(**changes), device)


@on_kernels_of(PLAIN)
def test_rows_that_nothing_sees_get_zero_whatever_they_hold(device):
    arguments = arguments_of(PLAIN.but(q_lengths=(30,), k_lengths=(200,), window=(10, 0)), device)
    for name in "kv":
        arguments[name][:, :160] = torch.nan
    found = check_gradients(arguments)
    assert not found["k"][:, :160].any()
    assert not found["v"][:, :160].any()


@on_kernels_of(BIASED)
def test_a_finite_mask_that_hides_a_whole_row_weighs_its_keys_alike(device):
    """The log-sum-exp of such a row is the mask's value, in which the number of keys has drowned."""
    arguments = arguments_of(BIASED, device)
    arguments["bias"].zero_()[..., 3, :] = torch.finfo(torch.bfloat16).min
    y, lse = kachel.attention(**arguments, return_lse=True)
    dy = torch.zeros_like(y)
    dy[:, 3, 0] = 1
    dv = kachel.attention_backward(
        dy, *(arguments[name] for name in "qkv"), y, lse, bias=arguments["bias"], bias_gradient=True
    ).dv
    torch.testing.assert_close(dv.float(), torch.full_like(dv, 1 / 70).float(), rtol=2**-7, atol=0)


@on_kernels_of(BIASED)
def test_autograd_reaches_every_input_also_when_compiled_or_checkpointed(device):
    arguments = arguments_of(BIASED.but(sinks=True, causal=True), device)
    y, found = through_autograd(arguments)
    assert_gradients(found, arguments, y, upstream(y))
    compiled = torch.compile(kachel.attention, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_same_bits(found, through_autograd(arguments, compiled)[1])
    again = through_autograd(arguments, checkpointed)
    assert_same_bits(found, again[1])


@on_kernels_of(PLAIN)
def test_one_tensor_may_be_both_k_and_v_when_compiled(device):
    arguments = arguments_of(PLAIN, device)
    leaves = [arguments[name].detach().requires_grad_() for name in "qk"]

    def shared(q, kv):
        return kachel.attention(q, kv, kv)

    ways = shared, torch.compile(shared, fullgraph=True, backend="aot_eager")
    eager, compiled = (torch.autograd.grad(way(*leaves).sum(), leaves) for way in ways)
    assert all(map(torch.equal, eager, compiled))


@on_kernels_of(PLAIN)
def test_gradients_with_strides_of_zero_reach_both_results(device):
    arguments = arguments_of(PLAIN, device)
    leaves = {name: arguments[name].detach().requires_grad_() for name in "qkv"}
    y, lse = kachel.attention(**leaves, return_lse=True)
    (y.sum() + lse.sum()).backward()
    found = {name: each.grad for name, each in leaves.items()}
    assert_gradients(found, arguments, y, torch.ones_like(y), torch.ones_like(lse))


@on_kernels_of(PLAIN)
def test_both_passes_drop_the_weights_that_the_seed_names(device):
    arguments = arguments_of(DROPPING.but(q_lengths=(140, 140), k_lengths=(150, 150), causal=True), device)
    found = check_gradients(arguments)
    on_device = torch.tensor(np.uint64(arguments["seed"]).astype(np.int64), device=device)
    assert_same_bits(found, through_autograd(arguments | {"seed": on_device})[1])
    y, nothing = through_autograd(arguments | {"dropout": 1.0})
    assert not any(each.any() for each in (y, *nothing.values()))


@on_kernels_of(PLAIN)
def test_the_default_seed_follows_the_generator_of_pytorch(device):
    arguments = arguments_of(DROPPING, device) | {"seed": None}
    runs = []
    for attend in (kachel.attention, checkpointed):
        torch.manual_seed(5)
        runs.append(through_autograd(arguments, attend))
    assert_same_bits(runs[0][1], runs[1][1])
    assert not torch.equal(runs[0][0], kachel.attention(**arguments))
    compiled = torch.compile(kachel.attention, fullgraph=True, backend="aot_eager")
    torch.manual_seed(5)
    assert_same_bits(runs[0][1], through_autograd(arguments, compiled)[1])


def test_the_masks_of_neighbours_are_independent():
    """The kernels' words equal these. Each bound is six standard deviations."""
    kept = np.stack([dropout_words(SEED + s, b, range(2), range(256), range(256)) for s in (0, 1) for b in (0, 1)])
    signs = np.where(kept >= 2**31, 1.0, -1.0)
    assert abs((kept < 2**32 // 10).mean() - 0.1) < 6 * 0.3 / kept.size**0.5
    for axis, distance in [(0, 1), (0, 2), (1, 1), *((axis, 2**power) for axis in (2, 3) for power in range(8))]:
        assert abs((signs * np.roll(signs, distance, axis)).mean()) < 6 / (kept.size / 2) ** 0.5, (axis, distance)


@on_the_gpu
def test_each_replay_of_a_graph_drops_other_weights(device):
    arguments = arguments_of(DROPPING, device) | {"seed": None}
    kachel.attention(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kachel.attention(**arguments)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(first, y)


@on_the_gpu
@pytest.mark.parametrize("d", [64, 128, 256])
def test_a_thousand_repeats_give_the_same_bits(device, d):
    case = Case(d=d, q_lengths=(1100,) * 2, k_lengths=(1100,) * 2, heads=16, kv_heads=4, causal=True, sinks=True)
    arguments = arguments_of(case, device)
    y, lse = kachel.attention(**arguments, return_lse=True)
    given = [upstream(y), *(arguments.pop(name) for name in "qkv"), y, lse]
    first = kachel.attention_backward(*given, **arguments)
    for _ in range(1000):
        again = kachel.attention_backward(*given, **arguments)
        assert all(torch.equal(a, b) for a, b in zip(first, again, strict=True) if a is not None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropout": 1.5, "seed": 1}, "probability from 0 to 1"),
        ({"dropout": 0.5}, "dropout needs a seed"),
        ({"dropout": 0.5, "seed": torch.zeros(2, dtype=torch.int64)}, "device_seed has shape"),
        ({"dropout": 0.5, "seed": 1.5}, "seed is of type float"),
        ({"bias_gradient": True}, "only a bias of floats"),
        ({"dlse": torch.zeros(2, 37, 2)}, "dlse has shape"),
        ({"dy": torch.zeros(2, 37, 2, 64)}, "dy has type fp32"),
        ({"config": {"batch_invariant": True}}, "batch_invariant"),
    ],
)
def test_bad_calls_are_refused(changes, message):
    arguments = arguments_of(PLAIN, "cpu")
    results = {"dy": arguments["q"], "y": arguments["q"], "lse": torch.zeros(2, 2, 37)}
    with pytest.raises((TypeError, ValueError), match=message):
        kachel.attention_backward(**arguments | results | changes)


def test_inputs_that_would_lose_their_gradient_are_refused():
    paged = arguments_of(Case(cache="paged"), "cpu")
    with pytest.raises(ValueError, match="a paged cache has no gradients"):
        through_autograd(paged)
    sloped = arguments_of(Case(alibi="heads"), "cpu")
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        through_autograd(sloped | {"alibi_slopes": sloped["alibi_slopes"].clone().requires_grad_()})
    plain = arguments_of(PLAIN, "cpu")
    with pytest.raises(ValueError, match="autograd cannot follow"):
        through_autograd(plain | {"out": torch.empty_like(plain["q"])})


@on_kernels_of(PLAIN)
def test_gradients_of_gradients_are_refused(device):
    arguments = arguments_of(PLAIN, device)
    q = arguments["q"].detach().requires_grad_()
    with pytest.raises(RuntimeError, match="no gradients of its gradients"):
        torch.autograd.grad(kachel.attention(**arguments | {"q": q}).sum(), q, create_graph=True)
