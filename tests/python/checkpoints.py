"""Writes small checkpoints in other tools' formats, word by word from their descriptions."""

import dataclasses
import json

import numpy as np
from safetensors.numpy import save_file

import formats
from reference import FP16, FP32, K, N

NAME = "layers.0.proj"


@dataclasses.dataclass
class Checkpoint:
    config: dict
    tensors: dict
    values: np.ndarray

    def write(self, folder, shards=1):
        (folder / "config.json").write_text(json.dumps({"quantization_config": self.config}, indent=2))
        files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        homes = {name: files[i % shards] for i, name in enumerate(self.tensors)}
        for file in files:
            own = {name: np.array(array, order="C") for name, array in self.tensors.items() if homes[name] == file}
            save_file(own, folder / file)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
        return folder


def words(codes, bits=4, order=None):
    """Neighbours along the last axis, in int32. Field i holds neighbour order[i]."""
    order = order or range(32 // bits)
    neighbours = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, len(order))
    return sum(neighbours[..., source] << np.uint32(bits * i) for i, source in enumerate(order)).view(np.int32)


def pairs(codes):
    return codes[..., 0::2] + 16 * codes[..., 1::2]


def named(name, separator=".", **tensors):
    return {f"{name}{separator}{part}": array for part, array in tensors.items()}


def _int4(shape, group_size, act_order=False, seed=0, order=None):
    """The codes, the zeros, the scales and each column's group, and the values."""
    arrays = formats.make("int4", shape, group_size=group_size, zeros=True, act_order=act_order, seed=seed).arrays
    codes, zeros, scales = arrays["weight"], arrays["zeros"] % 16, arrays["scales"].astype(FP16)
    groups = arrays.get(
        "group_index", np.arange(shape[1], dtype=np.int32) // (shape[1] if group_size == -1 else group_size)
    )
    if order is not None:
        groups = np.random.default_rng(order).permutation(np.sort(groups))
    return codes, zeros, scales, groups, (codes - zeros[:, groups].astype(float)) * scales[:, groups]


def gptq(name=NAME, shape=(N, K), *, version="gptq", group_size=128, act_order=False, seed=0, order=None):
    codes, zeros, scales, groups, values = _int4(shape, group_size, act_order, seed, order)
    qzeros = words(zeros.T) - np.int32(0x11111111 if version == "gptq" else 0)
    config = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "desc_act": act_order}
    tensors = named(name, qweight=words(codes).T, qzeros=qzeros, scales=scales.T, g_idx=groups)
    return Checkpoint(config | {"checkpoint_format": version}, tensors, values)


def gptq_symmetric(bits, stored_zero, **settings):
    weight = formats.make(f"int{bits}", group_size=128)
    codes, scales = weight.arrays["weight"].astype(int) + (128 if bits == 8 else 0), weight.arrays["scales"].T
    qzeros = words(np.broadcast_to(stored_zero, scales.shape), bits)
    tensors = named(NAME, qweight=words(codes, bits).T, qzeros=qzeros, scales=scales)
    return Checkpoint({"quant_method": "gptq", "bits": bits, "group_size": 128} | settings, tensors, weight.values)


def awq(name=NAME, shape=(N, K), seed=0, group_size=128):
    codes, zeros, scales, _, values = _int4(shape, group_size, seed=seed)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    tensors = named(name, qweight=words(codes.T, order=order), qzeros=words(zeros.T, order=order), scales=scales.T)
    return Checkpoint(config, tensors, values)


def block_fp8(name=NAME, shape=(136, 272), seed=0):
    weight = formats.make("fp8", shape, group_size=(128, 128), seed=seed)
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    tensors = named(name, weight=weight.arrays["weight"], weight_scale_inv=weight.arrays["scales"])
    return Checkpoint(config, tensors, weight.values)


def tensor_fp8(config):
    weight = formats.make("fp8", group_size=(-1, -1))
    scale = weight.arrays["scales"].reshape(())
    return Checkpoint(
        config, named(NAME, weight=weight.arrays["weight"], weight_scale=scale, input_scale=scale), weight.values
    )


def fbgemm_fp8():
    weight = formats.make("fp8")
    tensors = named(NAME, weight=weight.arrays["weight"], weight_scale=weight.arrays["scales"])
    return Checkpoint({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, tensors, weight.values)


def mxfp4(name=NAME, shape=(2, N, K), seed=0):
    weight = formats.make("mxfp4", tuple(shape), seed=seed)
    blocks = pairs(weight.arrays["weight"]).reshape(*shape[:-1], -1, 16)
    tensors = named(name, "_", blocks=blocks, scales=weight.arrays["scales"])
    return Checkpoint({"quant_method": "mxfp4"}, tensors, weight.values)


def modelopt_nvfp4(name=NAME, shape=(N, K), seed=0):
    weight, more = formats.make("nvfp4", shape, seed=seed), FP32.type(1 + seed % 3 / 4)
    codes, scales, factor = weight.arrays.values()
    tensors = named(name, weight=pairs(codes), weight_scale=scales, weight_scale_2=(more * factor).reshape(()))
    tensors[f"{name}.input_scale"] = np.array(3, FP32)
    return Checkpoint({"quant_method": "modelopt", "quant_algo": "NVFP4"}, tensors, more * weight.values)


def compressed_act_order(name=NAME, shape=(N, K), group_size=128, seed=0, order=None):
    """Recent releases of compressed-tensors no longer write this, but such checkpoints are about."""
    codes, zeros, scales, groups, values = _int4(shape, group_size, True, seed, order)
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group_size, "symmetric": False}
    group = {"targets": ["Linear"], "weights": weights | {"actorder": "group"}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}
    parts = {"packed": words(codes), "scale": scales, "zero_point": words(zeros.T).T, "g_idx": groups}
    return Checkpoint(config, named(f"{name}.weight", "_", **parts, shape=np.array(shape)), values)
