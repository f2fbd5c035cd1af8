"""attention against an fp64 reference, row by row. The contract suite has what holds for all operators."""

import math
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import kachel

torch = pytest.importorskip("torch")

import attention_checks  # noqa: E402
import attention_reference as reference  # noqa: E402
from attention_cases import (  # noqa: E402
    LAYOUTS,
    Case,
    arguments_of,
    bits_of,
    draw_mix,
    draw_sizes,
)
from attention_checks import (  # noqa: E402
    BIASED,
    EVERYTHING,
    PAGED,
    PLAIN,
    SEED,
    beyond_the_usual,
    check,
    check_case,
    on_kernels_of,
    on_the_gpu,
    sampled,
    targets,
)
from gpu import capture  # noqa: E402

device = attention_checks.device

OPTIONS = {
    "fp16": Case(dtype=torch.float16),
    "no lse": Case(lse=False),
    "causal": Case(causal=True),
    "window": Case(window=(1, 1)),
    "left window": Case(window=(1, None)),
    "right window": Case(window=(None, 1)),
    "causal window": Case(causal=True, window=(1, 1)),
    "softcap": Case(softcap=2.0),
    "wide softcap": Case(dtype=torch.float16, softcap=50.0),
    "bias": BIASED,
    "fp32 bias": Case(bias=torch.float32),
    "bias after the cap": Case(bias=torch.bfloat16, softcap=1.5),
    "mask": Case(bias=torch.bool),
    "alibi": Case(alibi="heads"),
    "alibi for the batch": Case(alibi="batch", causal=True),
    "sinks": Case(sinks=True, causal=True),
    "packed": Case(packed=True),
    "lengths": Case(cache="plain", causal=True),
    "pages": Case(cache="paged", causal=True),
    "packed pages": Case(packed=True, cache="paged", causal=True),
    "fp8 pages": Case(cache="paged", fp8="heads", d=128),
    "fp8 with one scale": Case(dtype=torch.float16, cache="paged", fp8="one"),
    "fp8 without scales": Case(cache="plain", fp8="none"),
    **{layout: Case(layout=layout) for layout in LAYOUTS[1:]},
    **{f"{layout} pages": Case(cache="paged", layout=layout) for layout in LAYOUTS[1:]},
    **{f"D {d}": Case(d=d, causal=d % 16 == 0) for d in (1, 2, 7, 8, 16, 32, 33, 72, 80, 96, 128, 160, 192, 255, 256)},
    **{f"D {d} and Dv {dv}": Case(d=d, dv=dv) for d, dv in ((192, 128), (64, 256), (256, 1), (3, 100))},
}


def check_sizes(case, device, draw):
    longest = [150, 700, 2500, 700] if device == "cuda" else [140] * (3 if EVERYTHING else 1)
    for most in longest:
        check_case(draw_sizes(case, draw, most), device)


@sampled("option", list(OPTIONS))
def test_each_option(device, option):
    check_sizes(OPTIONS[option], device, random.Random(f"{SEED} {option}"))


@sampled("number", list(range(48)))
def test_random_mixes(device, number):
    draw = random.Random(f"{SEED} {number}")
    check_sizes(draw_mix(draw), device, draw)


@on_the_gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(d=128, causal=True, q_lengths=(9001,), k_lengths=(9001,)),
        Case(d=128, dtype=torch.float16, q_lengths=(300,), k_lengths=(70001,)),
        Case(d=256, causal=True, window=(1000, None), q_lengths=(6000,), k_lengths=(6100,)),
        Case(d=128, cache="paged", heads=32, kv_heads=8, q_lengths=(1,), k_lengths=(131072,)),
        Case(
            d=128, cache="paged", causal=True, heads=32, kv_heads=8, q_lengths=(1,) * 40, k_lengths=range(0, 2000, 50)
        ),
        Case(packed=True, causal=True, heads=3, kv_heads=1, q_lengths=range(300), k_lengths=range(300)),
        Case(heads=24, kv_heads=6, causal=True, q_lengths=(700,) * 9, k_lengths=(700,) * 9),
    ],
    ids=["long", "many keys", "window", "long cache", "ragged cache", "many sequences", "many tiles"],
)
def test_calls_that_fill_the_gpu(device, case):
    check_case(case, device)
    arguments = arguments_of(case, device)
    first, *others = (bits_of(kachel.attention(**arguments, return_lse=True)[0]) for _ in range(10))
    assert all(torch.equal(first, other) for other in others)


@on_the_gpu
def test_one_graph_serves_every_step(device):
    case = Case(d=128, cache="paged", causal=True, heads=8, kv_heads=2, q_lengths=(1,) * 3, k_lengths=(4096,) * 3)
    arguments = arguments_of(case, device)
    check(arguments)
    graph, (out, lse) = capture(lambda: kachel.attention(**arguments, return_lse=True))
    for lengths in [(1, 0, 4096), (17, 3000, 129), (4096, 4095, 2)]:
        arguments["seqlens_k"].copy_(torch.tensor(lengths))
        arguments["block_table"].copy_(arguments["block_table"].roll(1, 0))
        graph.replay()
        expected = reference.expect(**arguments)
        reference.assert_rows(out, expected)
        reference.assert_lse(lse, expected)


on_hopper = pytest.mark.parametrize("device", targets(["sim:sm90"]), indirect=True)
BY_TMA = Case(d=32, heads=2, kv_heads=2)


@on_hopper
@pytest.mark.parametrize(
    "case",
    [
        BY_TMA.but(causal=True, q_lengths=(300,) * 2, k_lengths=(333,) * 2),
        BY_TMA.but(causal=True, q_lengths=(520,), k_lengths=(520,), heads=3, kv_heads=1),
        BY_TMA.but(packed=True, causal=True, q_lengths=(150, 0, 7, 290), k_lengths=(150, 5, 0, 300)),
        BY_TMA.but(cache="plain", window=(70, 3), q_lengths=(130,) * 2, k_lengths=(400, 50)),
        BY_TMA.but(q_lengths=(100,), k_lengths=(1100,), heads=1, kv_heads=1, sinks=True),
    ],
    ids=["causal", "an odd number of tiles", "packed", "a window in a cache", "split keys"],
)
def test_tiles_that_tma_loads(device, case):
    """Each block of the simulator takes several of these tiles, one after another."""
    check_case(case, device)


@on_hopper
def test_tma_loads_no_key_that_is_unused(device):
    arguments = arguments_of(BY_TMA.but(window=(20, 0), q_lengths=(70,), k_lengths=(300,)), device)
    for name in "kv":
        arguments[name][:, : 300 - 70 - 20] = math.nan
    check(arguments)
    arguments = arguments_of(BY_TMA.but(causal=True, align="top_left", q_lengths=(70,), k_lengths=(300,)), device)
    for name in "kv":
        arguments[name][:, 70:] = math.nan
    check(arguments)


@on_kernels_of(PAGED)
def test_a_prefetch_changes_no_bit(device):
    arguments = arguments_of(PAGED.but(q_lengths=(1, 1), k_lengths=(130, 9)), device)
    weight = kachel.pack(torch.ones(208, 200, device=device), "bf16")
    assert torch.equal(bits_of(kachel.attention(**arguments, prefetch=weight)), bits_of(kachel.attention(**arguments)))
    with pytest.raises(TypeError, match="prefetch is of type Tensor: pass a packed weight"):
        kachel.attention(**arguments, prefetch=arguments["q"])


@on_kernels_of(PAGED)
def test_with_batch_invariance_a_row_has_the_same_bits_in_any_call(device):
    length = 3000 if device == "cuda" else 200
    case = PAGED.but(q_lengths=(length, 9), k_lengths=(length, 90), window=(length * 2 // 3, None))
    arguments = arguments_of(case, device) | {"config": {"batch_invariant": True}}
    arguments["q"][::5] *= 8  # These rows outgrow their references, and their neighbours do not.
    whole = bits_of(kachel.attention(**arguments))
    for first, end in [(length - 1, length), (length // 2, length // 2 + 1), (37, length - 20)]:
        lengths = torch.tensor([end], dtype=torch.int32, device=device)
        part = {"q": arguments["q"][None, first:end], "cu_seqlens_q": None, "seqlens_k": lengths}
        part["block_table"] = arguments["block_table"][:1]
        assert torch.equal(bits_of(kachel.attention(**arguments | part))[0], whole[first:end])


@on_the_gpu
@pytest.mark.parametrize("case", [Case(d=64, heads=8, kv_heads=2), Case(d=128, cache="paged", heads=8, kv_heads=2)])
def test_after_warm_up_no_length_needs_a_new_kernel(device, case, tmp_path):
    program = f"""
import os, pathlib, torch, kachel
from attention_cases import Case, arguments_of
def arguments(queries, keys, batch=1):
    return arguments_of({case!r}.but(q_lengths=(queries,) * batch, k_lengths=(keys,) * batch), "cuda")
kachel.warm_up(kachel.attention, **arguments(5, 70))
cached = sorted(pathlib.Path(os.environ["KACHEL_CACHE_DIR"]).rglob("*"))
assert cached
for sizes in [(1, 1), (1, 30000), (1, 100, 300), (9, 9000), (30, 30), (200, 20000), (5000, 5000)]:
    kachel.attention(**arguments(*sizes))
assert cached == sorted(pathlib.Path(os.environ["KACHEL_CACHE_DIR"]).rglob("*"))
"""
    environment = os.environ | {"KACHEL_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, env=environment, check=True)


@beyond_the_usual
def test_merged_parts_of_the_keys_give_the_whole(device):
    arguments = arguments_of(PLAIN, device)
    q, k, v = (arguments[name] for name in "qkv")
    parts = [kachel.attention(q, k[:, a:b], v[:, a:b], return_lse=True) for a, b in [(0, 9), (9, 9), (9, 70)]]
    out, lse = kachel.merge_attention(*zip(*parts, strict=True))
    expected = reference.expect(**arguments)
    reference.assert_rows(out, expected)
    reference.assert_lse(lse, expected)


PYTORCHS_OPTIONS = {
    "plain": PLAIN,
    "is_causal": Case(causal=True, align="top_left"),
    "is_causal with few keys": Case(causal=True, align="top_left", k_lengths=(20, 20)),
    "attn_mask": Case(bias=torch.bool, bias_dims="bqk"),
    "attn_mask of floats": BIASED.but(bias_dims="qk"),
    "scale and enable_gqa": Case(scale=0.3, heads=6, kv_heads=2, dv=32),
}


def pytorchs_result(arguments):
    q, k, v = (arguments[name].transpose(1, 2).double() for name in "qkv")
    mask = arguments.get("bias")
    mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=arguments["causal"], scale=arguments["scale"], enable_gqa=True
    ).transpose(1, 2)


@pytest.mark.parametrize("option", PYTORCHS_OPTIONS)
def test_the_reference_agrees_with_pytorch(option):
    arguments = arguments_of(PYTORCHS_OPTIONS[option], "cpu")
    torch.testing.assert_close(reference.expect(**arguments).out, pytorchs_result(arguments), rtol=0, atol=1e-12)


@beyond_the_usual
@pytest.mark.parametrize("option", PYTORCHS_OPTIONS)
def test_it_agrees_with_pytorch_on_its_layout(device, option):
    arguments = arguments_of(PYTORCHS_OPTIONS[option].but(layout="transposed"), device)
    expected = reference.expect(**arguments)._replace(out=pytorchs_result(arguments))
    reference.assert_rows(kachel.attention(**arguments), expected)
