"""config, and warm_up."""

import numpy as np
import pytest

import kachel
import reference
from kachel._config import config_text
from reference import BF16, FP16, FP32, WEIGHT, K, assert_rounded, integers

CONFIG = {"async": False, "stages": 3, "tile": (16, 128, 256), "unstable.loop": "warp"}


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (CONFIG, "async=0,stages=3,tile=16x128x256,unstable.loop=warp"),
        ({"async": np.True_, "tile.m": np.int64(16), "tile": [16, 64, 64]}, "async=1,tile.m=16,tile=16x64x64"),
        ({}, ""),
    ],
)
def test_text(config, text):
    assert config_text(config) == text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("async=0", "config is 'async=0': pass a dict"),
        ({"async=0,stages": 3}, "key 'async=0,stages'"),
        ({"stages,": 3}, "key 'stages,'"),
        ({"stages\0": 3}, "key 'stages"),
        ({3: 3}, "key 3"),
        ({"stages": "3,async"}, "is '3,async'"),
        ({"stages": "a=3"}, "is 'a=3'"),
        ({"stages": 3.0}, r"is 3\.0"),
        ({"stages": None}, "is None"),
        ({"tile": (16, "128,async=0")}, r"config\['tile'\] is \(16, "),
        ({"stages": 1000}, r"stages.*1000"),
        ({"unstable.loop": '"; <x>'}, '"; <x>'),
    ],
)
def test_refusals(config, message):
    with pytest.raises(ValueError, match=message):
        kachel.linear(integers((6, K)), kachel.pack(WEIGHT, "bf16"), config=config)


def test_a_constrained_plan_gives_the_same_result():
    x, (codes, scales, values) = integers((6, K)), reference.codes_and_scales()
    y = kachel.linear(x, kachel.pack(codes, "int4", scales=scales), config=CONFIG)
    assert_rounded(y, reference.linear(x, values))


def test_nothing_compiles_after_warm_up(tmp_path, monkeypatch):
    # No other test has these constraints, so their kernels are not in memory yet.
    config = {"stages": 2, "tile": (32, 64, 64), "unstable.loop": "warp"}
    w = kachel.pack(WEIGHT, "bf16")
    monkeypatch.setenv("KACHEL_CACHE_DIR", str(tmp_path))
    count = kachel.warm_up(w, BF16, activation="relu", config=config)
    entries = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert 1 <= count <= len(entries)
    for m in (1, 32, 70):
        x = integers((m, K))
        y = kachel.linear(x, w, activation="relu", config=config)
        assert_rounded(y, np.maximum(reference.linear(x, WEIGHT), 0))
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == entries


def test_warm_up_compiles_any_operator_and_runs_nothing(tmp_path, monkeypatch):
    x, out = integers((3, 40), FP16), np.full((3, 40), 7, FP32)  # no other test has this kernel
    monkeypatch.setenv("KACHEL_CACHE_DIR", str(tmp_path))
    assert kachel.warm_up(kachel.layer_norm, x, bias=x[0], out=out) == 1
    entries = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert entries
    assert (out == 7).all()
    kachel.layer_norm(integers((50, 40), FP16), bias=x[0], out_dtype="fp32")
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == entries
    with pytest.raises(TypeError, match=r"pass a packed weight, or an operator"):
        kachel.warm_up(print, x)
