"""What only joined weights have: a global scale of nvfp4 for each row, and a group_index for each expert."""

import json
import pickle

import numpy as np
import pytest
from safetensors import safe_open

import formats
import kachel
import libraries
from reference import BF16, FP32, INT32, K, N, assert_rounded, integers, linear

OFFSETS = np.array([3, 3, 21, 24], INT32)


@pytest.fixture(params=["numpy-cpu", pytest.param("torch-cuda", marks=pytest.mark.gpu)])
def library(request):
    return libraries.load(request.param)


def joined_nvfp4(library=None, experts=()):
    gate, up = (formats.make("nvfp4", (*experts, N // 2, K), seed=seed) for seed in range(2))
    up.arrays["global_scale"] *= 4
    joined = kachel.concat([gate.pack(library), up.pack(library)], gated=True)
    return joined, np.concatenate([gate.values, 4 * up.values], -2)


def act_order_experts(library=None):
    """The last one's groups simply follow each other."""
    experts = [formats.make("int4", zeros=True, act_order=seed < 3, seed=seed) for seed in range(formats.EXPERTS)]
    return kachel.stack([each.pack(library) for each in experts]), np.stack([each.values for each in experts])


FORMS = {"nvfp4": joined_nvfp4, "nvfp4 experts": lambda: joined_nvfp4(experts=(3,)), "act-order": act_order_experts}


def test_joined_nvfp4_weights_each_keep_their_global_scale(library):
    (w, values), x = joined_nvfp4(library), integers((6, K))
    assert_rounded(library.read(w.unpack()), values, FP32)
    assert_rounded(library.read(kachel.linear(library.make(x), w)), linear(x, values))
    stacked = kachel.stack([w, formats.make("nvfp4", gated=True).pack(library)])
    assert_rounded(library.read(stacked.unpack())[0], values, FP32)


@pytest.mark.parametrize("first_column", [0, 1], ids=["aligned", "unaligned"])
def test_each_expert_gathers_in_its_own_order(library, first_column):
    """Two kernels gather, by the alignment of x. The rows past the last offset are not read."""
    (w, values), wide = act_order_experts(library), integers((27, K + 8))
    wide[OFFSETS[-1] :] = np.nan
    columns = slice(first_column, first_column + K)
    y = library.read(kachel.grouped_linear(library.make(wide)[:, columns], w, library.make(OFFSETS)))
    assert_rounded(y[: OFFSETS[-1]], formats.grouped_linear(wide[:, columns], values, OFFSETS))
    assert not y[OFFSETS[-1] :].any()


def test_a_shard_whose_experts_have_groups_of_other_sizes(library):
    (w, values), x = act_order_experts(library), integers((24, K // 2))
    y = kachel.grouped_linear(library.make(x), w.shard(2, 1, 2), library.make(OFFSETS))
    assert_rounded(library.read(y), formats.grouped_linear(x, values[..., K // 2 :], OFFSETS))


def test_pack_takes_both_forms_and_quantises_in_each_experts_groups():
    index = np.stack([np.random.default_rng(seed).permutation(K) // 128 for seed in range(2)]).astype(INT32)
    values = np.where(index == 0, 7, 7 * 64)[:, None] * np.random.default_rng(0).choice([-1, 1], (2, N, K))
    assert_rounded(kachel.pack(values.astype(BF16), "int4", group_index=index).unpack(), values, FP32)
    with pytest.raises(ValueError, match="group_index"):
        kachel.pack(np.ones((3, N, K), BF16), "int4", group_index=index)

    weight, factors = formats.make("nvfp4"), (2.0 ** (np.arange(N) % 3)).astype(FP32)
    w = kachel.pack(format="nvfp4", **weight.arrays | {"global_scale": factors / 2})
    assert_rounded(w.unpack(), weight.values * factors[:, None], FP32)
    w.update(weight.arrays["weight"], weight.arrays["scales"])
    assert_rounded(w.to("cpu").unpack(), weight.values * factors[:, None], FP32)


@pytest.mark.parametrize("form", FORMS)
def test_they_are_saved_in_version_2_and_can_be_cut(tmp_path, form):
    w, values = FORMS[form]()
    kachel.save(tmp_path / "file", {"w": w})
    with safe_open(tmp_path / "file", "numpy") as file:
        assert file.metadata()["kachel_version"] == "2"
        assert json.loads(file.get_tensor("w.kachel").tobytes())["version"] == 2
    for again in (kachel.load(tmp_path / "file")["w"], pickle.loads(pickle.dumps(w))):
        assert_rounded(again.unpack(), values, FP32)
    assert_rounded(w.shard(-1, 1, 3).unpack(), np.array_split(values, 3, -1)[1], FP32)
    halves = np.split(values, 2 if w.gated else 1, -2)
    assert_rounded(w.shard(-2, 1, 2).unpack(), np.concatenate([np.split(h, 2, -2)[1] for h in halves], -2), FP32)
    if values.ndim == 3:
        assert_rounded(w.shard(0, 0, 2).unpack(), values[:2], FP32)


def test_equal_parts_stay_in_version_1(tmp_path):
    parts = [formats.make("nvfp4").pack()] * 2, [formats.of_kind("int4 in act-order").pack()] * 2
    kachel.save(tmp_path / "file", {"a": kachel.concat(parts[0]), "b": kachel.stack(parts[1])})
    with safe_open(tmp_path / "file", "numpy") as file:
        assert file.metadata()["kachel_version"] == "1"
