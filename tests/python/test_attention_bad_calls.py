"""attention refuses a bad call, and names the argument."""

import math

import pytest

import kachel

torch = pytest.importorskip("torch")

FP8 = torch.float8_e4m3fn


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def indices(*shape):
    return zeros(*shape, dtype=torch.int32)


def floats(*shape):
    return zeros(*shape, dtype=torch.float32)


IN_FP8 = {name: zeros(2, 7, 2, 16, dtype=FP8) for name in "kv"} | {"seqlens_k": indices(2)}
IN_PAGES = {"block_table": indices(2, 3), "seqlens_k": indices(2)}
AS_PACKED = {"q": zeros(9, 4, 16), "k": zeros(9, 2, 16), "v": zeros(9, 2, 16), "cu_seqlens_q": indices(3)}
BAD_CALLS = [
    ("q", {"q": zeros(2, 5, 4, 16, dtype=torch.float32)}),
    ("q", {"q": zeros(5, 16)}),
    ("q|cu_seqlens_q", {"q": zeros(9, 4, 16)}),
    ("q|k", {"q": zeros(2, 5, 3, 16)}),
    ("q|k", {"q": zeros(2, 5, 4, 257), "k": zeros(2, 7, 2, 257)}),
    ("k", {"k": zeros(2, 7, 2, 16, dtype=torch.float16)}),
    ("k", {"k": zeros(2, 7, 2, 8)}),
    ("k", {"k": zeros(3, 7, 2, 16), "v": zeros(3, 7, 2, 16)}),
    ("k", {"k": zeros(2, 7, 0, 16), "v": zeros(2, 7, 0, 16)}),
    ("v", {"v": zeros(2, 6, 2, 16)}),
    ("v", {"v": zeros(2, 7, 1, 16)}),
    ("v", {"v": zeros(2, 7, 2, 257)}),
    ("v", {"v": zeros(2, 7, 2, 16, dtype=torch.float16)}),
    ("scale", {"scale": math.nan}),
    ("softcap", {"softcap": -1.0}),
    ("softcap", {"softcap": math.inf}),
    ("window", {"window": (1, 2, 3)}),
    ("window_left", {"window": (1.5, None)}),
    ("align", {"align": "left"}),
    ("bias", {"bias": zeros(2, 4, 5, 6)}),
    ("bias", {"bias": zeros(3, 1, 1, 7)}),
    ("bias", {"bias": zeros(1, 2, 4, 5, 7)}),
    ("bias", {"bias": indices(5, 7)}),
    ("alibi_slopes", {"alibi_slopes": floats(2)}),
    ("alibi_slopes", {"alibi_slopes": floats(3, 4)}),
    ("alibi_slopes", {"alibi_slopes": zeros(4)}),
    ("sinks", {"sinks": floats(2)}),
    ("sinks", {"sinks": indices(4)}),
    ("cu_seqlens_q|q", {"cu_seqlens_q": indices(3)}),
    ("cu_seqlens_q", AS_PACKED | {"cu_seqlens_q": zeros(3, dtype=torch.int64), "cu_seqlens_k": indices(3)}),
    ("cu_seqlens_q", AS_PACKED | {"cu_seqlens_q": indices(0), "cu_seqlens_k": indices(0)}),
    ("cu_seqlens_k|k", AS_PACKED),
    ("cu_seqlens_k", AS_PACKED | {"cu_seqlens_k": indices(4)}),
    ("seqlens_k", {"seqlens_k": indices(3)}),
    ("seqlens_k", {"seqlens_k": floats(2)}),
    ("block_table", IN_PAGES | {"block_table": indices(3, 3)}),
    ("block_table", IN_PAGES | {"block_table": indices(2)}),
    ("block_table", IN_PAGES | {"block_table": zeros(2, 3, dtype=torch.int64)}),
    ("k_scale", {"k_scale": floats(2)}),
    ("k_scale", IN_FP8 | {"k_scale": floats(4)}),
    ("v_scale", IN_FP8 | {"v_scale": zeros(2)}),
    ("out", {"out": zeros(2, 5, 4, 8)}),
    ("out", {"out": zeros(2, 5, 4, 16, dtype=torch.float16)}),
    ("out", {"out": zeros(1, 5, 4, 16).expand(2, -1, -1, -1)}),
    ("config", {"config": {"speed": 11}}),
]


@pytest.mark.parametrize(("name", "changes"), BAD_CALLS, ids=[name for name, _ in BAD_CALLS])
def test_a_bad_call_names_its_argument(name, changes):
    good = {"q": zeros(2, 5, 4, 16), "k": zeros(2, 7, 2, 16), "v": zeros(2, 7, 2, 16)}
    with pytest.raises((ValueError, TypeError), match=rf"\b({name})\b"):
        kachel.attention(**good | changes)
