"""Small files that ask for much time or memory. Without its limit, each would take minutes or gigabytes."""

import json
import os

import numpy as np
import pytest

import checkpoints
import kachel
from checkpoints import Checkpoint, named
from kachel._checkpoints import _files, _limits
from reference import FP8, FP16, FP32

HUGE = 2**30


def own(shape, group_size, format="int8", **tensors):
    description = {"version": 1, "format": format, "shape": shape, "group_size": group_size, "sparse": False}
    description |= {"gated": False, "tensors": ["codes", *tensors]}
    text = np.frombuffer(json.dumps(description).encode(), np.uint8)
    return Checkpoint(
        {}, named("w", codes=np.empty(shape, np.int8 if format == "int8" else np.uint8), kachel=text, **tensors), None
    )


def with_tensors(checkpoint, **tensors):
    return Checkpoint(checkpoint.config, named("w", **tensors), None)


COSTLY = {
    "rows": own([HUGE, 0], [-1, -1], scales=np.ones((1, 1), FP32)),
    "rows of 4-bit floats": own([HUGE, 0], [1, 32], "mxfp4", scales=np.empty((HUGE, 0), np.uint8)),
    "groups": own([0, 1], [1, 16], scales=np.empty((0, HUGE), FP32), group_index=np.zeros(1, np.int32)),
}
EMPTY = {
    "fp8": with_tensors(
        checkpoints.tensor_fp8({"quant_method": "fp8"}),
        weight=np.empty((HUGE, 0), FP8),
        weight_scale=np.ones((), FP32),
    ),
    "GPTQ": with_tensors(
        checkpoints.gptq(),
        qweight=np.empty((0, HUGE), np.int32),
        qzeros=np.empty((0, HUGE // 8), np.int32),
        scales=np.empty((0, HUGE), FP16),
    ),
    "experts": Checkpoint(
        {"quant_method": "mxfp4"},
        {"w_blocks": np.empty((2**15, 2**15, 0, 16), np.uint8), "w_scales": np.empty((2**15, 2**15, 0), np.uint8)},
        None,
    ),
    "many that are each within the limit": Checkpoint({}, {f"w{i}": np.empty((2**20, 0)) for i in range(5)}, None),
}


@pytest.mark.parametrize("name", EMPTY)
def test_huge_empty_tensors_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"model\.safetensors: w.* is empty .* may span 4194304 elements"):
        kachel.load(EMPTY[name].write(tmp_path))


@pytest.mark.parametrize("name", COSTLY)
def test_own_empty_layers_that_would_take_gigabytes_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"model\.safetensors: w is empty, and would still take 42\d{8} bytes"):
        kachel.load(COSTLY[name].write(tmp_path))


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        *((format, shape) for format in ("fp16", "int4") for shape in [(HUGE, 0), (0, HUGE), (2**14, 2**14, 0)]),
        ("int8", (0, HUGE)),
        ("int8", (2**22 + 1, 0)),
        ("nvfp4", (2**22 + 1, 0)),
    ],
)
def test_own_empty_layers_load_whatever_their_other_sides(tmp_path, format, shape):
    kachel.save(tmp_path / "w", {"w": kachel.pack(np.empty(shape, FP16), format)})
    loaded = kachel.load(tmp_path / "w")["w"]
    assert (loaded.format, loaded.shape) == (format, shape)


def test_a_model_spends_nothing_on_an_empty_layer_that_it_lacks(tmp_path):
    torch = pytest.importorskip("torch")
    kachel.save(tmp_path / "w", {"0": kachel.pack(np.empty((HUGE, 0), FP16), "fp16")})
    with pytest.raises(ValueError, match=r"0 is empty .* may span"):
        kachel.nn.load(torch.nn.Sequential(torch.nn.Linear(8, 8)), tmp_path / "w")


def test_save_writes_nothing_that_load_would_refuse(tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "UNHELD", 2**10)
    w = kachel.pack(np.empty((2**10, 0), FP16), "nvfp4")
    with pytest.raises(ValueError, match="b is empty"):
        kachel.save(tmp_path / "w", {"a": w, "b": w})
    assert not list(tmp_path.iterdir())


def test_a_shape_of_many_dimensions_is_refused(tmp_path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [0] + [2**60] * 1000, "data_offsets": [0, 0]}}).encode()
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match="w has 1001 dimensions, and the limit is 32"):
        kachel.load(tmp_path / "w")


def test_a_negative_shape_is_refused(tmp_path):
    checkpoint = checkpoints.compressed_act_order()
    checkpoint.tensors[f"{checkpoints.NAME}.weight_shape"] = np.array([48, -3])
    with pytest.raises(ValueError, match=r"weight_shape is \[48, -3\]"):
        kachel.load(checkpoint.write(tmp_path))


PATTERNS = {
    "backtracking": (["(a|aa)+b"], "is too slow"),
    "many that are each quick enough": ([f".{{58}}(a|aa)+b{i}" for i in range(1000)], "is too slow"),
    "a large count": (["a{4000000000}"], "may expand past"),
    "nested counts": (["((a{999}){999}){999}"], "may expand past"),
    "nested repeats": (["(" * 40 + "a" + ")+" * 40], "may expand past"),
    "a count in verbose mode": (["(?x)a{4 000 000 000}"], "has a flag"),
    "recursion": (["(?R)a"], "has a flag"),
    "deep nesting": (["(" * 4000 + ")" * 4000], "is not valid"),
    "a long pattern": (["a|" * 5000], "the limit is 8192"),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_costly_patterns_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(_limits, "PATTERN_SECONDS", 0.5)
    patterns, message = PATTERNS[name]
    weights = {"num_bits": 8, "strategy": "channel"}
    groups = {
        "a": {"targets": ["Linear"], "weights": weights},
        "b": {"targets": [f"re:{each}" for each in patterns], "weights": weights | {"num_bits": 4}},
    }
    config = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    tensors = named("a" * 80, weight=np.ones((8, 32), np.int8), weight_scale=np.ones((8, 1), FP32))
    with pytest.raises(ValueError, match=rf"config\.json: among the targets, the pattern .*{message}"):
        kachel.load(Checkpoint(config, tensors, None).write(tmp_path))


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_a_pipe_is_never_opened(tmp_path, name):
    os.mkfifo(tmp_path / name)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(ValueError, match=f"{name} is not a regular file"):
            kachel.load(path)


def test_a_config_that_is_one_large_hole_is_not_read(tmp_path):
    os.truncate(checkpoints.awq().write(tmp_path) / "config.json", 2**36)
    with pytest.raises(ValueError, match=r"config\.json has 68719476736 bytes, and the limit"):
        kachel.load(tmp_path)


def test_a_shard_with_many_names_is_opened_once(tmp_path, monkeypatch):
    checkpoint = checkpoints.awq()
    (checkpoint.write(tmp_path) / "here").symlink_to(".")
    homes = {name: "here/" * depth + "model.safetensors" for depth, name in enumerate(checkpoint.tensors)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    opened, open_file = [], _files._open_file
    monkeypatch.setattr(_files, "_open_file", lambda file: opened.append(file) or open_file(file))
    assert list(kachel.load(tmp_path)) == [checkpoints.NAME]
    assert opened == [tmp_path / "model.safetensors"]
