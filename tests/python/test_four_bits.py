"""4-bit weights: the scales that pack chooses, and products with 8-bit activations."""

import json

import numpy as np
import pytest

import formats
import kachel
import reference
from reference import FP32, K, N, assert_rounded, normal

FOR_INT8 = {"activations": "int8"}


def steps_of(w):
    """Each value's scale."""
    plain = w._plain()
    steps = formats.spread(plain.scales, w.shape, (1, w.group_size))
    return steps if plain.global_scale is None else steps * plain.global_scale[..., None]


def product(weight, x_format, w=None):
    codes, scales, values = formats.quantized(x_format, (6, weight.values.shape[-1]))
    y = kachel.linear(kachel.Quantized(codes, scales, x_format), w or weight.pack())
    return y, reference.linear(values, weight.values)


@pytest.mark.parametrize("options", [FOR_INT8, {"symmetric": False}, FOR_INT8 | {"symmetric": False}], ids=str)
def test_no_value_is_off_by_more_than_half_a_step(options):
    weight = normal((2, N, 300)) * np.exp2(np.arange(N) - 24)[:, None].astype(reference.BF16)
    weight[0, 0], weight[0, 1], weight[0, 2] = 0, abs(weight[0, 1]), -abs(weight[0, 2])
    weight[0, 3, :128] /= 64
    w = kachel.pack(weight, "int4", **options)
    assert (w.symmetric, w.activations) == (options.get("symmetric", True), options.get("activations"))
    assert np.all(abs(w.unpack() - weight.astype(np.float64)) <= steps_of(w) * 0.50001)
    np.testing.assert_array_equal(w.shard(0, 0, 1).unpack(), w.unpack())  # which checks that the products fit int8


def test_two_level_scales_lose_nothing_and_zero_points_gain():
    weight = normal((N, 2048))

    def error(**options):
        return reference.relative_error(kachel.pack(weight, "int4", **options).unpack(), weight.astype(np.float64))

    assert error(**FOR_INT8) < 1.01 * error()
    assert error(symmetric=False) < 0.95 * error()


def test_update_quantises_as_pack_does():
    w = kachel.pack(normal((N, K)), "int4", symmetric=False, **FOR_INT8)
    w.update(new := normal((N, K), seed=1) + 1)
    np.testing.assert_array_equal(w.unpack(), kachel.pack(new, "int4", symmetric=False, **FOR_INT8).unpack())


def test_every_shard_of_two_level_scales_takes_int8():
    weight = formats.make("int4", (N, 288), **FOR_INT8)
    part = weight.pack().shard(-1, 1, 2)  # It starts 16 columns into a group.
    weight.values = weight.values[:, 144:]
    assert_rounded(*product(weight, "int8", part))


def test_int8_sums_do_not_wrap_at_a_huge_k():
    k = 2**17 + 128
    scales = np.full((16, k // 128), 16, np.uint8)
    w = kachel.pack(np.zeros((16, k), np.uint8), "int4", scales=scales, **FOR_INT8)
    x = kachel.Quantized(np.full((1, k), -128, np.int8), np.ones((1, 1), FP32), "int8")
    assert_rounded(kachel.linear(x, w), np.full((1, 16), 128.0 * 128 * k))


@pytest.mark.parametrize("span", [14, 15])
def test_mxfp4_folds_its_scales_up_to_a_span_of_14(span):
    """Each row of x picks one group. Groups of zeros have any scale, and do not count."""
    codes = np.tile(np.arange(16, dtype=np.uint8), (N, K // 16))
    codes[:, 64:128] = 0
    exponents = np.arange(N)[:, None] * 3 + 60 + np.array([0, span, -60, 50, 1, 2, 3, 4])
    w = kachel.pack(codes, "mxfp4", scales=exponents.astype(np.uint8))
    x = np.zeros((8, K), reference.FP8)
    x[np.arange(8), np.arange(8) * 33 + 1] = 1
    quantized = kachel.Quantized(x, np.ones((8, 1), FP32), "fp8")
    values = formats.E2M1[codes] * np.repeat(2.0 ** (exponents - 127), 32, axis=1)
    assert_rounded(kachel.linear(quantized, w), reference.linear(x, values))
    early = {"unstable.scaling": "early", "unstable.loop": "specialised"}
    if span == 14:
        assert_rounded(kachel.linear(quantized, w, config=early), reference.linear(x, values))
    else:
        with pytest.raises(ValueError, match="need a later way"):
            kachel.linear(quantized, w, config=early)


def test_only_two_level_scales_take_version_2_of_the_files(tmp_path):
    from safetensors import safe_open

    weights = {"plain": formats.make("int4"), "two": formats.make("int4", (3, N, K), **FOR_INT8)}
    for names, version in ((["plain"], "1"), (["plain", "two"], "2")):
        kachel.save(path := tmp_path / f"{version}.safetensors", {name: weights[name].pack() for name in names})
        with safe_open(path, "np") as file:
            assert file.metadata() == {"kachel_version": version}
            versions = [json.loads(file.get_tensor(f"{name}.kachel").tobytes())["version"] for name in names]
        assert versions == [1, 2][: len(names)]
    loaded = kachel.load(path)["two"]
    assert loaded.activations == "int8"
    assert_rounded(loaded.unpack(), weights["two"].values, FP32)


CODES, SCALES = np.zeros((N, K), np.uint8), np.ones((N, K // 128), np.uint8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"activations": "int4"}, "activations is 'int4': use one of"),
        ({"format": "mxfp4", **FOR_INT8}, "format mxfp4 cannot multiply those. Leave it out, or use fp8"),
        ({"format": "fp8", "symmetric": False}, "format fp8 has no zero points"),
        ({"group_size": 48, **FOR_INT8}, "group_size is 48, but int8 activations need a multiple of 32"),
        ({"group_size": (16, 128), **FOR_INT8}, "a group has 16 rows"),
        ({"weight": CODES, "scales": SCALES.astype(FP32), **FOR_INT8}, "needs two-level scales"),
        ({"weight": CODES, "scales": SCALES}, "scales has type uint8"),
        ({"weight": CODES, "scales": SCALES * 17, **FOR_INT8}, r"weight\[0, 0\], .* does not fit int8"),
        ({"weight": CODES, "scales": SCALES, "global_scale": np.ones(3, FP32), **FOR_INT8}, "one for each row"),
        ({"weight": CODES, "scales": SCALES.astype(FP32), "symmetric": False}, "scales are given without zeros"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        kachel.pack(**{"weight": normal((N, K)), "format": "int4"} | arguments)


def test_plain_int4_says_how_to_take_int8():
    with pytest.raises(ValueError, match="pack the weight for int8 activations"):
        product(formats.make("int4"), "int8")


def test_convert_packs_for_int8_and_quantises_inputs_of_many_rows():
    torch = pytest.importorskip("torch")
    import kachel.nn

    dense = torch.nn.Linear(K, N, dtype=torch.bfloat16)
    layer = kachel.nn.convert(dense, "int4", symmetric=False, **FOR_INT8)
    assert (layer.activations, layer.weight.activations, layer.weight.symmetric) == ("int8", "int8", False)
    x = torch.randn(5, 13, K, dtype=torch.bfloat16, requires_grad=True)
    with torch.no_grad():
        assert torch.equal(layer(x[0]), kachel.linear(x[0], layer.weight, layer.bias))
        expected = kachel.linear(kachel.quantize(x, "int8"), layer.weight, layer.bias)
        assert torch.equal(layer(x), expected)
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), expected)
    (y := layer(x)).sum().backward()
    torch.testing.assert_close(y, expected, atol=0.02, rtol=0.01)
    torch.testing.assert_close(x.grad[0, 0], layer.weight.unpack().bfloat16().sum(0))


@pytest.mark.parametrize("activations", ["int8", "fp8"])
def test_a_saved_model_keeps_its_activations(activations, tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    def new_model():
        return torch.nn.Sequential(torch.nn.Linear(K, N, dtype=torch.bfloat16))

    state = kachel.nn.convert(new_model(), "int4", activations=activations).state_dict()
    save_file(state, tmp_path / "model.safetensors")
    assert kachel.nn.load(new_model(), tmp_path)[0].activations == activations
    (other := kachel.nn.convert(new_model(), "int4")).load_state_dict(state)
    assert other[0].activations == activations
