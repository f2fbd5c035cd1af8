"""Kachel's own files."""

import copy
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import formats
import kachel
import reference
from reference import FP32, K, N, assert_rounded, integers

# Written once by the first release that had `save`. They must never be written again.
VERSION_1 = Path(__file__).parent / "data" / "version1.safetensors"
VERSION_1_VALUES = VERSION_1.with_name("version1-values.safetensors")


def properties(w):
    return w.shape, w.format, w.group_size, w.sparse, w.gated, w.device


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "weights.safetensors"
    kachel.save(path, {"layer": formats.of_kind("int4 with zeros").pack()})
    return path


@pytest.mark.parametrize("shape", [(N, K), (2, N, K)], ids=["plain", "experts"])
def test_every_kind_comes_back(library, tmp_path, shape):
    weights = {kind: formats.of_kind(kind, shape) for kind in formats.KINDS}
    packed = {kind: weight.pack(library) for kind, weight in weights.items()}
    kachel.save(tmp_path / "all.safetensors", packed)
    loaded = kachel.load(tmp_path, library.device)
    assert loaded.keys() == packed.keys()
    for kind, w in loaded.items():
        assert properties(w) == properties(packed[kind])
        assert_rounded(w.unpack(), weights[kind].values, FP32)
    if len(shape) == 2:
        x, kind = integers((6, K)), "int4 in act-order"
        y = kachel.linear(library.make(x), loaded[kind])
        assert_rounded(library.read(y), reference.linear(x, weights[kind].values))


@pytest.mark.parametrize("format", formats.DEFAULT_GROUPS)
def test_what_pack_quantised_comes_back(tmp_path, format):
    w = kachel.pack(reference.normal((5, 133)), format)
    kachel.save(tmp_path / "w", {"w": w})
    assert_rounded(kachel.load(tmp_path / "w")["w"].unpack(), w.unpack(), FP32)


@pytest.mark.parametrize("name", ["w.bin", "w.PT", "w.pkl", "w.json", "model.safetensors.index.json", "w"])
def test_the_ending_does_not_matter(tmp_path, name):
    weight = formats.make("int4")
    kachel.save(tmp_path / name, {"w": weight.pack()})
    (tmp_path / "notes.txt").write_text("This is no checkpoint.")
    for path in (tmp_path / name, tmp_path):
        assert_rounded(kachel.load(path)["w"].unpack(), weight.values, FP32)


def test_odd_names_and_empty_things(tmp_path):
    names = ["a", "a.codes", "a.kachel", '"; <b>\n', "größe/../x", "__metadata__"]
    weights = {
        name: formats.make("int4", shape) for name, shape in zip(names, [(0, 5), (3, 0), *[(1, 1)] * 4], strict=True)
    }
    kachel.save(tmp_path / "odd", {name: weight.pack() for name, weight in weights.items()})
    loaded = kachel.load(tmp_path / "odd")
    assert {name: w.unpack().tolist() for name, w in loaded.items()} == {
        n: w.values.tolist() for n, w in weights.items()
    }
    kachel.save(tmp_path / "empty", {})
    assert kachel.load(tmp_path / "empty") == {}


def test_the_file_is_as_documented(tmp_path):
    codes, scales = np.array([[1, 2, 15]], np.uint8), np.array([[0.5]], reference.BF16)
    kachel.save(tmp_path / "w", {"w": kachel.pack(codes, "int4", scales=scales)})
    with safetensors.safe_open(tmp_path / "w", "numpy") as stored:
        assert stored.metadata() == {"kachel_version": "1"}
        assert sorted(stored.keys()) == ["w.codes", "w.kachel", "w.scales"]
        assert stored.get_tensor("w.codes").tolist() == [[0x21, 0x0F]]
        assert stored.get_tensor("w.scales").tolist() == [[0.5]]
        assert json.loads(stored.get_tensor("w.kachel").tobytes()) == {
            "version": 1,
            "format": "int4",
            "shape": [1, 3],
            "group_size": [1, 128],
            "sparse": False,
            "gated": False,
            "tensors": ["codes", "scales"],
        }


def test_version_1_loads_for_ever():
    loaded, values = kachel.load(VERSION_1), safetensors.numpy.load_file(VERSION_1_VALUES)
    assert loaded.keys() == values.keys()
    assert {w.format for w in loaded.values()} == {"bf16", "fp16", *formats.DEFAULT_GROUPS}
    for name, w in loaded.items():
        assert (w.sparse, w.gated) == (name == "sparse", name == "gated")
        assert_rounded(w.unpack(), values[name], FP32)


def rewrite(file, metadata=None, described=None, **changes):
    tensors = safetensors.numpy.load_file(file)
    description = json.loads(tensors["layer.kachel"].tobytes()) | (described or {})
    tensors["layer.kachel"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    tensors |= {f"layer.{part}": array for part, array in changes.items()}
    kept = {name: array for name, array in tensors.items() if array is not None}
    safetensors.numpy.save_file(kept, file, metadata or {"kachel_version": "1"})


DAMAGE = {
    "a newer file": ({"metadata": {"kachel_version": "3"}, "kachel": None}, "version 3 .* version 1 and 2: upgrade"),
    "a newer layer": ({"described": {"version": 3, "new": 1}}, "layer.kachel has version 3 .*upgrade Kachel"),
    "an unknown field": ({"described": {"rotated": True}}, "rotated"),
    "an unknown format": ({"described": {"format": "int3"}}, 'format is "int3"'),
    "an unknown tensor": ({"described": {"tensors": ["codes", "scales", "offsets"]}}, "tensors is .*offsets"),
    "another shape": ({"described": {"shape": [N, K + 2]}}, r"layer.codes has the shape \[48, 128\].*\[48, 129\]"),
    "a huge shape": ({"described": {"shape": [2**60, 2**60]}}, "layer.codes has the shape"),
    "other groups": ({"described": {"group_size": [1, 64]}}, r"layer.scales has the shape \[48, 2\].*\[48, 4\]"),
    "no groups": ({"described": {"group_size": [1, 0]}}, r"group_size is \[1, 0\]"),
    "lost zeros": ({"zeros": None}, "lacks the tensor layer.zeros"),
    "a lost description": ({"kachel": None}, "layer.codes holds codes"),
    "a broken description": ({"kachel": np.frombuffer(b"{", np.uint8)}, "layer.kachel is not valid JSON"),
    "no description": ({"kachel": np.zeros(0, np.uint8)}, "layer.kachel is not a JSON object"),
    "a long description": ({"kachel": np.full(2**16 + 1, 32, np.uint8)}, "has 65537 bytes, and the limit is 65536"),
    "a scale of NaN": (
        {"scales": np.full((N, 2), np.nan, reference.BF16)},
        r"layer layer cannot be packed as it is stored: scales\[0, 0\] is NaN or infinite$",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_load_refuses(file, name):
    changes, message = DAMAGE[name]
    rewrite(file, **changes)
    with pytest.raises(ValueError, match=f"{file.name}.*{message}"):
        kachel.load(file)


def test_concatenated_layers_must_fill_their_tensors(file):
    third = json.loads(safetensors.numpy.load_file(file)["layer.kachel"].tobytes()) | {"shape": [N // 3, K]}
    tensors = safetensors.numpy.load_file(file)
    for count in (2, 4):
        description = np.frombuffer((json.dumps(third) * count).encode(), np.uint8)
        safetensors.numpy.save_file(tensors | {"layer.kachel": description}, file)
        with pytest.raises(ValueError, match=rf"layer.codes has the shape \[{N}, .*call for \[{N // 3 * count}"):
            kachel.load(file)


@pytest.mark.parametrize("change", [{"format": "nvfp4"}, {"shape": [N // 2, K + 1]}, {"gated": True}])
def test_concatenated_layers_load_only_where_they_make_one(file, change):
    half = json.loads(safetensors.numpy.load_file(file)["layer.kachel"].tobytes()) | {"shape": [N // 2, K]}
    rewrite(file, kachel=np.frombuffer((json.dumps(half) * 2).encode(), np.uint8))
    assert_rounded(kachel.load(file)["layer"].unpack(), formats.of_kind("int4 with zeros").values, FP32)
    tensors = safetensors.numpy.load_file(file)
    tensors["layer.kachel"] = np.frombuffer((json.dumps(half) + json.dumps(half | change)).encode(), np.uint8)
    safetensors.numpy.save_file(tensors, file)
    with pytest.raises(ValueError, match="describes 2 concatenated layers, which do not make one"):
        kachel.load(file)


def test_a_config_beside_the_file_does_not_matter(file):
    file.with_name("config.json").write_text('{"quantization_config": {"quant_method": "bitsandbytes"}}')
    assert list(kachel.load(file.parent)) == ["layer"]


def test_a_failed_save_leaves_the_old_file_and_nothing_else(file, monkeypatch):
    def half_written(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    before = file.read_bytes()
    monkeypatch.setattr(safetensors.numpy, "save_file", half_written)
    with pytest.raises(OSError, match=f"{file.name} cannot be written: No space"):
        kachel.save(file, {})
    assert list(file.parent.iterdir()) == [file]
    assert file.read_bytes() == before


def test_links_and_modes_are_kept(file):
    umask = os.umask(0o022)
    try:
        kachel.save(new := file.with_name("new"), {})
    finally:
        os.umask(umask)
    assert new.stat().st_mode & 0o777 == 0o644
    file.chmod(0o640)
    (link := file.with_name("link")).symlink_to(file)
    kachel.save(link, {})
    assert link.is_symlink()
    assert (kachel.load(file), file.stat().st_mode & 0o777) == ({}, 0o640)


def test_save_refuses(tmp_path):
    w = formats.make("int4").pack()
    with pytest.raises(TypeError, match="weights is of type PackedWeight: pass a dict"):
        kachel.save(tmp_path / "w", w)
    with pytest.raises(TypeError, match=r"weights\['a'\] is of type ndarray"):
        kachel.save(tmp_path / "w", {"a": reference.WEIGHT})
    with pytest.raises(ValueError, match="weights has the key 0"):
        kachel.save(tmp_path / "w", {0: w})
    with pytest.raises(ValueError, match="is not a regular file"):
        kachel.save(tmp_path, {"a": w})
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        kachel.save(tmp_path / "missing" / "w", {"a": w})
    assert not list(tmp_path.iterdir())


def test_a_copy_of_a_weight_is_independent():
    old, new = formats.make("int4"), formats.make("int4", seed=1)
    w = old.pack()
    duplicate = copy.deepcopy(w)
    w.update(**new.arrays)
    assert_rounded(duplicate.unpack(), old.values, FP32)
