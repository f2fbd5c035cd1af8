"""kachel.load on other tools' checkpoints."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest

import checkpoints
import formats
import kachel
import libraries
import reference
from checkpoints import NAME
from reference import FP16, FP32, K, N, assert_rounded, integers

SCHEMES = {
    "GPTQ": (checkpoints.gptq, "int4"),
    "GPTQ v2": (lambda: checkpoints.gptq(version="gptq_v2"), "int4"),
    "GPTQ in act-order": (lambda: checkpoints.gptq(act_order=True), "int4"),
    "GPTQ by rows": (lambda: checkpoints.gptq(group_size=-1), "int4"),
    "GPTQ with a short group": (lambda: checkpoints.gptq(shape=(N, 200)), "int4"),
    "GPTQ of 8 bits": (lambda: checkpoints.gptq_symmetric(8, 127), "int8"),
    "AWQ": (checkpoints.awq, "int4"),
    "block fp8": (checkpoints.block_fp8, "fp8"),
    "tensor fp8": (lambda: checkpoints.tensor_fp8({"quant_method": "fp8"}), "fp8"),
    "FBGEMM": (checkpoints.fbgemm_fp8, "fp8"),
    "MXFP4": (checkpoints.mxfp4, "mxfp4"),
    "ModelOpt NVFP4": (checkpoints.modelopt_nvfp4, "nvfp4"),
    "ModelOpt fp8": (lambda: checkpoints.tensor_fp8({"quant_algo": "FP8"}), "fp8"),
    "compressed-tensors in act-order": (checkpoints.compressed_act_order, "int4"),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return libraries.load("numpy-cpu" if request.param == "cpu" else "torch-cuda")


def assert_loads(path, checkpoint, device="cpu"):
    loaded = kachel.load(path, device)
    assert list(loaded) == [NAME]
    assert_rounded(loaded[NAME].unpack(), checkpoint.values, FP32)
    return loaded[NAME]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_values_are_exactly_the_stored_ones(tmp_path, place, scheme, shards):
    make, format = SCHEMES[scheme]
    checkpoint = make()
    checkpoint.tensors["norm.weight"] = np.ones(K, FP16)
    w = assert_loads(checkpoint.write(tmp_path, shards), checkpoint, place.device)
    assert (w.format, w.device) == (format, place.device)


def test_act_order_multiplies_rightly(tmp_path, place):
    checkpoint, x = checkpoints.gptq(act_order=True), integers((6, K), FP16)
    y = kachel.linear(place.make(x), kachel.load(checkpoint.write(tmp_path), place.device)[NAME])
    assert_rounded(place.read(y), reference.linear(x, checkpoint.values), FP16)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("bits", "stored"), [(4, 7), (4, 8), (4, 0), (8, 127), (8, 128)])
def test_a_symmetric_gptq_layer_has_its_zero_in_the_middle(tmp_path, version, bits, stored):
    checkpoint = checkpoints.gptq_symmetric(bits, stored, sym=True, checkpoint_format=version)
    assert_loads(checkpoint.write(tmp_path), checkpoint)


def test_gptq_zeros_borrow_within_a_word_and_not_beyond(tmp_path):
    checkpoint = checkpoints.gptq_symmetric(4, 7, sym=False)
    # The zero points are 0, 0, 0, 15, 8, 8, 8, 0, and the last one's borrow is lost.
    checkpoint.tensors[f"{NAME}.qzeros"][:, 0] = np.uint32(0xF777DEEF).view(np.int32)
    scales = np.repeat(checkpoint.tensors[f"{NAME}.scales"].T.astype(float), 128, axis=1)
    checkpoint.values[:8] += np.array([8, 8, 8, -7, 0, 0, 0, 8])[:, None] * scales[:8]
    assert_loads(checkpoint.write(tmp_path), checkpoint)


def test_sym_never_overrides_zero_points_that_differ(tmp_path):
    checkpoint = checkpoints.gptq()
    checkpoint.config["sym"] = True
    with pytest.raises(ValueError, match="qzeros has zero points that differ, but its config says sym"):
        kachel.load(checkpoint.write(tmp_path))
    checkpoint.config["dynamic"] = {"+:.*proj": {"sym": False}}
    assert_loads(checkpoint.write(tmp_path), checkpoint)


@pytest.mark.parametrize(("main", "own"), [({"sym": False}, {"sym": True}), ({}, {"format": "gptq_v2"})])
def test_two_configs_may_not_differ_on_the_zero_points(tmp_path, main, own):
    checkpoint = checkpoints.gptq()
    checkpoint.config |= main
    (tmp_path / "quantize_config.json").write_text(json.dumps(own))
    with pytest.raises(ValueError, match="the tensors do not show which is right"):
        kachel.load(checkpoint.write(tmp_path))


def test_each_layer_has_the_dynamic_settings_that_its_shapes_show(tmp_path):
    layers = {f"g{size}": checkpoints.gptq(f"g{size}", group_size=size) for size in (128, 32, -1)}
    layers[NAME] = checkpoints.gptq_symmetric(8, 127)
    dynamic = {"+:a": {"group_size": 32}, "-:b": {}, "c": {"group_size": -1}, "d": {"bits": 8}, "e": {"bits": 16}}
    tensors = {name: array for each in layers.values() for name, array in each.tensors.items()}
    loaded = kachel.load(
        checkpoints.Checkpoint(layers["g128"].config | {"dynamic": dynamic}, tensors, None).write(tmp_path)
    )
    for name, layer in layers.items():
        assert_rounded(loaded[name].unpack(), layer.values, FP32)


def test_group_sizes_that_the_shapes_cannot_tell_apart_are_refused(tmp_path):
    checkpoint = checkpoints.awq()
    checkpoint.config["dynamic"] = {"a": {"group_size": 144}}
    with pytest.raises(ValueError, match="fit several of the config's widths or group sizes"):
        kachel.load(checkpoint.write(tmp_path))


def test_symmetric_awq_needs_no_zero_points(tmp_path):
    checkpoint, weight = checkpoints.awq(), formats.make("int4", group_size=128)
    words = checkpoints.words(weight.arrays["weight"].T, order=(0, 2, 4, 6, 1, 3, 5, 7))
    tensors = checkpoints.named(NAME, qweight=words, scales=weight.arrays["scales"].T)
    checkpoint = checkpoints.Checkpoint(checkpoint.config | {"zero_point": False}, tensors, weight.values)
    assert_loads(checkpoint.write(tmp_path), checkpoint)


def test_a_refusal_never_suggests_other_values(tmp_path):
    """With groups of 32, which pack would suggest, these tensors would still fit, and be another weight."""
    checkpoint = checkpoints.gptq(shape=(N, 48), group_size=24)
    with pytest.raises(ValueError, match=r"cannot be packed as it is stored: group_size is 24$"):
        kachel.load(checkpoint.write(tmp_path))


def test_a_file_or_an_index_may_be_named(tmp_path):
    checkpoint = checkpoints.awq()
    checkpoint.write(tmp_path)
    other = (tmp_path / "model.safetensors").rename(tmp_path / "awq [4 bit] größe.safetensors")
    assert_loads(str(other), checkpoint)
    assert_loads(tmp_path, checkpoint)
    assert_loads(checkpoint.write(tmp_path, 2) / "model.safetensors.index.json", checkpoint)


@pytest.mark.parametrize(
    ("make", "file", "settings"),
    [
        (checkpoints.gptq, "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}),
        (checkpoints.awq, "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
        (checkpoints.modelopt_nvfp4, "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_older_files_of_settings(tmp_path, make, file, settings):
    checkpoint = make()
    (checkpoint.write(tmp_path) / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / file).write_text(json.dumps(settings))
    assert_loads(tmp_path, checkpoint)


def test_a_gptq_version_is_found_in_either_file_and_may_not_differ(tmp_path):
    checkpoint = checkpoints.gptq(version="gptq_v2")
    (tmp_path / "quantize_config.json").write_text(json.dumps(checkpoint.config))
    del checkpoint.config["checkpoint_format"]
    assert_loads(checkpoint.write(tmp_path), checkpoint)
    checkpoint.config["checkpoint_format"] = "gptq"
    with pytest.raises(ValueError, match=r'checkpoint_format is "gptq".*quantize_config\.json says "gptq_v2"'):
        kachel.load(checkpoint.write(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    checkpoint = checkpoints.gptq(version="gptq_v2")
    checkpoint.config |= {"quant_method": "GPTQ", "checkpoint_format": "GPTQ_V2", "group_size": 128.0}
    for file in checkpoint.write(tmp_path, 2).glob("*.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert_loads(tmp_path, checkpoint)


GROUP = checkpoints.compressed_act_order().config["config_groups"]["group_0"]
UNSUPPORTED = {
    "method": ("GPTQ", {"quant_method": "bitsandbytes"}, 'quant_method is "bitsandbytes". Kachel supports "gptq"'),
    "no method": ("GPTQ", {"quant_method": None}, "quant_method is missing"),
    "3 bits": ("GPTQ", {"bits": 3}, "bits is 3"),
    "Marlin": ("GPTQ", {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
    "a quoted number": ("GPTQ", {"group_size": "128"}, 'group_size is "128"'),
    "a huge group": ("GPTQ", {"group_size": 2**70}, "group_size is 1180591620717411303424"),
    "a huge block": ("block fp8", {"weight_block_size": [2**70, 128]}, "weight_block_size is"),
    "AWQ's GEMV": ("AWQ", {"version": "GEMV"}, 'version is "GEMV"'),
    "a flat block": ("block fp8", {"weight_block_size": 128}, "weight_block_size is 128"),
    "a low-rank part": ("ModelOpt NVFP4", {"quant_algo": "NVFP4_SVD"}, 'quant_algo is "NVFP4_SVD"'),
    "3 bits for some layers": ("GPTQ", {"dynamic": {"+:.*down": {"bits": 3}}}, "bits is 3"),
    "endless variants": ("GPTQ", {"dynamic": {str(i): {"group_size": i} for i in range(1, 999)}}, "more than 256"),
    "unknown zero points": ("GPTQ", {"quant_method": "auto-round"}, "packing_format is missing"),
    "auto-round's rotations": ("GPTQ", {"quant_method": "auto-round", "rotation_config": {"a": 1}}, "rotated"),
    "Quark's rotations": ("tensor fp8", {"quant_method": "quark", "algo_config": [{"r4": True}]}, "rotated"),
    "bitmasks": ("compressed-tensors in act-order", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "bitmask"),
    "rotations": ("compressed-tensors in act-order", {"transform_config": {"config_groups": {}}}, "transform_config"),
    "a bad pattern": (
        "compressed-tensors in act-order",
        {"config_groups": {"a": GROUP | {"targets": ["re:("]}}},
        "targets.*not valid",
    ),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_settings_are_named(tmp_path, name):
    scheme, change, message = UNSUPPORTED[name]
    checkpoint = SCHEMES[scheme][0]()
    checkpoint.config |= change
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        kachel.load(checkpoint.write(tmp_path))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_missing_tensor_is_named(tmp_path, scheme):
    optional = ("input_scale", *(() if "act-order" in scheme else ["g_idx"]))
    for name in (name for name in SCHEMES[scheme][0]().tensors if not name.endswith(optional)):
        checkpoint = SCHEMES[scheme][0]()
        del checkpoint.tensors[name]
        with pytest.raises(
            ValueError, match=rf"model\.safetensors: .*(lacks the tensor {name}\.|scales .* are missing)"
        ):
            kachel.load(checkpoint.write(tmp_path))


WRONG_TENSORS = {
    "other groups": ("GPTQ", "scales", np.ones((4, N), FP16), r"has the shape \[4, 48\].*\[2, 48\]"),
    "other words": ("GPTQ", "qweight", np.ones((64, N), np.int16), "has the dtype int16"),
    "groups never filled in": ("GPTQ", "g_idx", np.zeros(K, np.int32), "must name each of the groups from 0 to 1"),
    "a negative group": ("GPTQ", "g_idx", np.arange(K, dtype=np.int32) // 128 - 1, "from -1 to 0"),
    "asymmetric bytes": ("GPTQ of 8 bits", "qzeros", np.zeros((2, N // 4), np.int32), "only where symmetric"),
    "smoothing": ("ModelOpt NVFP4", "pre_quant_scale", np.ones(K, FP16), "pre_quant_scale"),
}


@pytest.mark.parametrize("name", WRONG_TENSORS)
def test_wrong_tensors_are_named(tmp_path, name):
    scheme, part, array, message = WRONG_TENSORS[name]
    checkpoint = SCHEMES[scheme][0]()
    checkpoint.tensors[f"{NAME}.{part}"] = array
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{NAME}.*{message}"):
        kachel.load(checkpoint.write(tmp_path))


def test_a_config_of_the_wrong_method_does_not_load(tmp_path):
    for tensors, config in [(checkpoints.gptq, checkpoints.awq), (checkpoints.awq, checkpoints.block_fp8)]:
        checkpoint = tensors()
        checkpoint.config = config().config
        with pytest.raises(ValueError, match=rf"model\.safetensors: {NAME}"):
            kachel.load(checkpoint.write(tmp_path))


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(tmp_path, length):
    shard = checkpoints.gptq().write(tmp_path, 2) / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        kachel.load(tmp_path)


def test_faults_of_a_folder_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        kachel.load(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="has no safetensors file"):
        kachel.load(tmp_path)
    index = checkpoints.gptq().write(tmp_path, 2) / "model.safetensors.index.json"
    first, second = sorted(tmp_path.glob("*.safetensors"))
    with pytest.raises(ValueError, match=rf"{first.name}: layer .* lacks .* give the folder"):
        kachel.load(first)
    for weight_map, error, message in [
        ({"a": "gone.safetensors"}, FileNotFoundError, r"gone\.safetensors is missing"),
        ({"a": second.name}, ValueError, f"{second.name} lacks the tensor a,"),
        ({"a": f"../{second.name}"}, ValueError, "outside its folder"),
        ([], ValueError, "has no weight_map"),
    ]:
        index.write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(error, match=message):
            kachel.load(tmp_path)
    index.unlink()
    with pytest.raises(ValueError, match=rf"{second.name} and no model\.safetensors\.index\.json"):
        kachel.load(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"quantization_config": {', "is not valid JSON"), ("[]", "holds a list"), ("{}", "with a quantization_config")],
)
def test_faults_of_a_config_are_named(tmp_path, text, message):
    (checkpoints.gptq().write(tmp_path) / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json {message}"):
        kachel.load(tmp_path)


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    file = tmp_path / "pytorch_model.bin"
    file.write_bytes(pickle.dumps(LeavesAMark(tmp_path / "mark")))
    for path in (file, tmp_path):
        with pytest.raises(ValueError, match=r"pytorch_model\.bin .*never unpickles"):
            kachel.load(path)
    with pytest.raises(ValueError, match="not in the safetensors format"):
        kachel.load(file.rename(tmp_path / "model.safetensors"))
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("make", [checkpoints.gptq, checkpoints.awq, checkpoints.block_fp8])
def test_memory_stays_under_twice_the_largest_layer_beside_the_result(tmp_path, make):
    layers = [make(f"layer{seed}", (1024, 2048), seed=seed) for seed in range(3)]
    largest = sum(array.nbytes for array in layers[0].tensors.values())
    tensors = {name: array for layer in layers for name, array in layer.tensors.items()}
    checkpoints.Checkpoint(layers[0].config, tensors, None).write(tmp_path)
    tracemalloc.start()
    try:
        loaded = kachel.load(tmp_path)
        result, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.9 * 3 * largest < result < peak < result + 2 * largest
    assert_rounded(loaded["layer2"].unpack(), layers[2].values, FP32)
