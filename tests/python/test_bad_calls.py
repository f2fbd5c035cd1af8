"""A bad call names the argument and its value, and leaves out untouched."""

import numpy as np
import pytest

import kachel
import libraries
from reference import BF16, BIAS, FP16, FP32, WEIGHT, K, N, assert_rounded, codes_and_scales, integers

X = integers((2, 3, K))
CODES, SCALES, _ = codes_and_scales()


def unaligned(values):
    buffer = np.zeros(values.nbytes + 1, np.uint8)
    return buffer[1:].view(values.dtype).reshape(values.shape)


BAD_LINEAR_CALLS = {
    "x is a list": ({"x": X.tolist()}, TypeError, "x is of type list"),
    "x is masked": ({"x": np.ma.zeros(X.shape, FP16)}, TypeError, "x is a masked array"),
    "x has no dimension": ({"x": np.zeros((), BF16)}, ValueError, r"x has shape \(\)"),
    "x is too narrow": ({"x": X[..., 1:]}, ValueError, r"x has shape \(2, 3, 255\).* must be 256"),
    "x has 2^31 rows": ({"x": np.broadcast_to(X[0, :2], (2**30, 2, K))}, ValueError, r"x has shape .* 2\^31 rows"),
    "x is float64": ({"x": X.astype(np.float64)}, ValueError, "x has dtype float64: convert it to bfloat16"),
    "x is float32": ({"x": X.astype(FP32)}, ValueError, r"x.*fp32"),
    "x is not of the weight's type": ({"x": X.astype(FP16)}, ValueError, r"x.*fp16"),
    "x is byte-swapped": ({"x": X.astype(FP16.newbyteorder())}, ValueError, "x has the byte order"),
    "x is unaligned": ({"x": unaligned(X)}, ValueError, "x has elements that are not aligned"),
    "w is an array": ({"w": WEIGHT}, TypeError, r"w is of type ndarray.*kachel\.pack"),
    "bias is a number": ({"bias": 1.0}, TypeError, "bias is of type float"),
    "bias is a matrix": ({"bias": BIAS[None]}, ValueError, r"bias has shape \(1, 48\)"),
    "bias is too short": ({"bias": BIAS[1:]}, ValueError, r"bias.*47"),
    "bias is float64": ({"bias": np.zeros(N)}, ValueError, "bias has dtype float64"),
    "activation is unknown": ({"activation": "none"}, ValueError, "activation is 'none': use one of 'relu', .* None"),
    "out is a list": ({"out": []}, TypeError, "out is of type list"),
    "out is flattened": ({"out": np.zeros((6, N), BF16)}, ValueError, r"out has shape \(6, 48\).*\(2, 3, 48\)"),
    "out is read-only": ({"out": np.broadcast_to(np.zeros((2, 3, N), BF16), (2, 3, N))}, ValueError, "read-only"),
    "out is byte-swapped": ({"out": np.zeros((2, 3, N), FP32.newbyteorder())}, ValueError, "out has the byte order"),
    "out is uint8": ({"out": np.zeros((2, 3, N), np.uint8)}, ValueError, r"out.*uint8"),
    "out_dtype is float64": ({"out_dtype": np.float64}, ValueError, r"out_dtype is .*float64"),
    "out_dtype is a list": ({"out_dtype": ["fp32"]}, ValueError, r"out_dtype is \['fp32'\]"),
    "out_dtype contradicts out": ({"out_dtype": "fp32"}, ValueError, "out_dtype is fp32 and out has type bf16"),
    "config has an unknown field": ({"config": {"stage": 3}}, ValueError, r"\bstage\b"),
}


@pytest.mark.parametrize("rows", [slice(3), slice(None, None, 2)], ids=["out copied", "out as it is"])
@pytest.mark.parametrize("name", BAD_LINEAR_CALLS)
def test_linear_refuses(name, rows):
    change, error, message = BAD_LINEAR_CALLS[name]
    buffer = np.full((2, 6, N), 7, BF16)
    with pytest.raises(error, match=message):
        kachel.linear(**{"x": X, "w": kachel.pack(WEIGHT, "bf16"), "out": buffer[:, rows]} | change)
    assert_rounded(buffer, np.full((2, 6, N), 7))


BAD_PACK_CALLS = {
    "weight is a list": ({"weight": [[1.0]]}, TypeError, "weight is of type list"),
    "weight is a vector": ({"weight": WEIGHT[0]}, ValueError, r"weight has shape \(256,\)"),
    "weight has four dimensions": ({"weight": WEIGHT[None, None]}, ValueError, r"weight has shape \(1, 1, 48, 256\)"),
    "weight is float64": ({"weight": np.zeros((N, K))}, ValueError, "weight has dtype float64"),
    "weight holds NaN": ({"weight": np.full((N, K), np.nan, BF16)}, ValueError, r"weight.*(NaN|nan|finite)"),
    "codes are int64": ({"weight": CODES.astype(np.int64), "scales": SCALES}, ValueError, r"int64.*uint8"),
    "codes lack scales": ({"weight": CODES}, ValueError, "scales"),
    "format is unknown": ({"format": "int3"}, ValueError, "format is 'int3': use one of 'bf16', 'fp16', 'int4'"),
    "format is a dtype": ({"format": FP16}, ValueError, "format is dtype"),
    "group_size is odd": ({"group_size": 17}, ValueError, r"group_size.*17"),
    "group_size is a float": ({"group_size": 128.0}, ValueError, r"group_size is 128\.0"),
    "group_size is huge": ({"group_size": 2**70}, ValueError, f"group_size is {2**70}"),
    "group_size without scales": ({"format": "bf16", "group_size": 128}, ValueError, "group_size"),
    "scales are a number": ({"weight": CODES, "scales": 1.0}, TypeError, "scales is of type float"),
    "scales are flattened": ({"weight": CODES, "scales": SCALES.ravel()}, ValueError, r"scales has shape \(96,\)"),
    "scales are too few": ({"weight": CODES, "scales": SCALES[1:]}, ValueError, r"scales.*47"),
}


@pytest.mark.parametrize("name", BAD_PACK_CALLS)
def test_pack_refuses(name):
    change, error, message = BAD_PACK_CALLS[name]
    with pytest.raises(error, match=message):
        kachel.pack(**{"weight": WEIGHT, "format": "int4"} | change)


def test_a_weight_is_not_packed_twice():
    w = kachel.pack(WEIGHT, "bf16")
    with pytest.raises(TypeError, match=r"already packed.*unpack"):
        kachel.pack(w, "int4")
    with pytest.raises(TypeError, match=r"already packed.*unpack"):
        w.update(w)


def test_warm_up_refuses():
    w = kachel.pack(WEIGHT, "bf16")
    with pytest.raises(TypeError, match="w is of type ndarray"):
        kachel.warm_up(WEIGHT, BF16)
    with pytest.raises(ValueError, match="dtype is 'double'"):
        kachel.warm_up(w, "double")
    with pytest.raises(ValueError, match="fp16"):
        kachel.warm_up(w, FP16)
    with pytest.raises(ValueError, match="activation is 'tanh'"):
        kachel.warm_up(w, BF16, activation="tanh")
    with pytest.raises(ValueError, match="uint8"):
        kachel.warm_up(w, BF16, out_dtype=np.uint8)
    with pytest.raises(ValueError, match=r"\bstage\b"):
        kachel.warm_up(w, BF16, config={"stage": 3})


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:0 ", "cuda:99999999999", 0, None])
def test_to_refuses_what_is_not_a_device(device):
    with pytest.raises(ValueError, match=f"device is {device!r}"):
        kachel.pack(WEIGHT, "bf16").to(device)


def test_a_missing_gpu_is_a_runtime_error():
    with pytest.raises(RuntimeError, match=r"GPU|driver"):
        kachel.pack(WEIGHT, "bf16").to("cuda:999")


def test_one_call_takes_one_framework():
    make = libraries.load("torch-cpu").make
    w = kachel.pack(WEIGHT, "bf16")
    with pytest.raises(ValueError, match="bias is an array of NumPy and x of PyTorch"):
        kachel.linear(make(X), w, BIAS)
    with pytest.raises(ValueError, match="out is an array of PyTorch and x of NumPy"):
        kachel.linear(X, w, out=make(np.zeros((2, 3, N), BF16)))
    with pytest.raises(ValueError, match="scales is an array of NumPy and weight of PyTorch"):
        kachel.pack(make(CODES), "int4", scales=SCALES)
